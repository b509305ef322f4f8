"""The public names and signatures.

docs/api.md is the pin. After adding to the API, rewrite it with `python -m tests.test_package`; a
line that changes or goes is a broken promise.
"""

import dataclasses
import importlib.metadata
import inspect
from pathlib import Path

import abreast as ab
from abreast.interop import haiku

ROOT = Path(__file__).parent.parent
SOURCE, REFERENCE = ROOT / "src" / "abreast", ROOT / "docs" / "api.md"
RESULTS = ab.Plan, ab.Run, ab.Epoch, ab.Search, ab.Blend, ab.nn.Scope
WITH_MEMBERS = *RESULTS, ab.Members, ab.nn.Layer, ab.nn.Model
HANDED_OUT = *RESULTS, ab.nn.LayerError


def signature(function):
    def shown(parameter):
        parameter = parameter.replace(annotation=parameter.empty)
        if callable(parameter.default) and parameter.default is not parameter.empty:
            name = parameter.default.__name__
            return parameter.replace(default=Text("..." if name == "init" else name))
        return parameter

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([shown(p) for p in parameters if p.name != "self"]))


class Text(str):
    __repr__ = str.__str__


def entry(name, value):
    summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split())
    if isinstance(value, property) or value in HANDED_OUT:
        return f"- `{name}`: {summary}"
    return f"- `{name}{signature(value.__init__ if inspect.isclass(value) else value)}`: {summary}"


def reference():
    lines = ["# API reference", "", "Every public name. `help()` on any of them gives the details."]
    for module in (ab, ab.nn, ab.models, haiku):
        lines += ["", f"## {module.__name__}", ""]
        for name in sorted(module.__all__, key=str.lower):
            if inspect.ismodule(value := getattr(module, name)):
                continue
            lines.append(entry(name, value))
            if value not in WITH_MEMBERS:
                continue
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            if names := [f"`{field.name}`" for field in fields if field.name[0] != "_"]:
                lines.append(f"  - Attributes: {', '.join(names)}.")
            for key in dict.fromkeys(key for cls in value.__mro__[:-1] for key in vars(cls)):
                part = getattr(value, key, None)
                is_public = key == "__call__" or not key.startswith(("_", "tree_"))
                if is_public and (inspect.isroutine(part) or isinstance(part, property)):
                    lines.append("  " + entry(key, part))
    return "\n".join(lines) + "\n"


def test_public_names_and_signatures_are_pinned():
    assert reference().splitlines() == REFERENCE.read_text().splitlines()


def public_callables():
    for module in (ab, ab.nn, ab.models, haiku):
        for value in (getattr(module, name) for name in module.__all__):
            if callable(value) and value not in HANDED_OUT:
                yield value
            if value in WITH_MEMBERS:
                names = [name for name in dir(value) if not name.startswith(("_", "tree_"))]
                yield from filter(inspect.isroutine, (getattr(value, name) for name in names))


def test_every_public_argument_and_layer_shape_is_documented():
    missing = []
    for value in public_callables():
        text = inspect.getdoc(value)
        parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value)
        needed = [f"{name}:" for name in parameters.parameters if name not in ("self", "name")]
        if inspect.isclass(value) and issubclass(value, ab.nn.Layer) and value is not ab.nn.Layer:
            needed += ["Input:", "Output:"]
        missing += [(value.__qualname__, word) for word in needed if word not in text]
    assert missing == []


def test_the_version_is_the_installed_one():
    assert ab.__version__ == importlib.metadata.version("abreast")


if __name__ == "__main__":
    REFERENCE.write_text(reference())
