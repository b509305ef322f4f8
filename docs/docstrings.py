"""For `make docs`: makes our docstrings read well as Markdown."""

import re

import griffe

LONGEST_TYPE = 60
EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.M | re.S)
ARRAYS = re.compile(r"^(?:Weights|State):\n(?: {4}.*\n?)+", re.M)
ARRAY_NAME = re.compile(r"^ {4}([\w/., ]+): ", re.M)


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.is_attribute and "property" not in obj.labels:
            obj.docstring = None  # it is that of the default's type
        for parameter in obj.parameters if obj.is_function else ():
            parameter.annotation = None  # its aliases are written out, and hide the text
        if obj.is_function and len(str(obj.returns)) > LONGEST_TYPE:
            obj.returns = None
        if obj.docstring:
            text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = ARRAYS.sub(lambda m: ARRAY_NAME.sub(r"    - `\1`: ", m[0]), text)
