"""For `make docs`: makes our docstrings and signatures read well in the reference."""

import ast
import inspect
import re
import textwrap

import griffe

EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.M | re.S)
ARRAYS = re.compile(r"^(?:Weights|State):\n(?: {4}.*\n?)+", re.M)
ARRAY_NAME = re.compile(r"^ {4}([\w/., ]+): ", re.M)


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def types_as_written(node):
    """By parameter. At run time an alias such as `ArrayLike` is a long union."""
    function = inspect.unwrap(node.obj)
    file = getattr(getattr(function, "__code__", None), "co_filename", "<generated>")
    if "abreast" in file and function.__qualname__.endswith(node.name):
        tree = definition(function)
        arguments = (x for x in ast.walk(tree.args) if isinstance(x, ast.arg))
        found = {x.arg: x.annotation for x in arguments} | {"return": tree.returns}
    elif node.name == "__init__":  # a dataclass made it from the fields
        bases = [
            c for c in node.parent.obj.__mro__ if c.__module__.startswith("abreast")
        ]
        lines = [line for base in reversed(bases) for line in definition(base).body]
        found = {
            x.target.id: x.annotation for x in lines if isinstance(x, ast.AnnAssign)
        }
    else:
        found = {}
    return {name: ast.unparse(x).strip("'") for name, x in found.items() if x}


def as_list(section):
    return ARRAY_NAME.sub(r"    - `\1`: ", section[0])


class AsMarkdown(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        cls.members.pop("__new__", None)  # that of a named tuple cannot be resolved

    def on_instance(self, *, node, obj, **_):
        if obj.is_attribute and "property" not in obj.labels:
            obj.docstring = None  # it is that of the default's type
        if obj.is_function:
            types = types_as_written(node)
            obj.returns = types.get("return")
            for parameter in obj.parameters:
                parameter.annotation = types.get(parameter.name)
        if obj.docstring:
            text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = ARRAYS.sub(as_list, text)
