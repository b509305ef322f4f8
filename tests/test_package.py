"""Every public name is documented, and is in the reference."""

import importlib.metadata
import inspect
import re
from pathlib import Path

import abreast as ab
from abreast import tabular
from abreast.interop import haiku

REFERENCE = Path(__file__).parent.parent / "docs" / "reference"
MODULES = ab, ab.nn, ab.models, tabular, haiku
RESULTS = ab.Plan, ab.Run, ab.Epoch, ab.Search, ab.Blend, ab.nn.Scope
WITH_MEMBERS = *RESULTS, ab.Members, ab.nn.Layer, ab.nn.Model
HANDED_OUT = *RESULTS, ab.nn.LayerError


def test_each_public_name_is_on_one_page_of_the_reference():
    pages = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    pairs = [(module, name) for module in MODULES for name in module.__all__]
    public = [f"{m.__name__}.{name}" for m, name in pairs if not inspect.ismodule(getattr(m, name))]
    assert sorted(re.findall(r"^::: (\S+)", pages, re.M)) == sorted(public)


def public_callables():
    for module in MODULES:
        for value in (getattr(module, name) for name in module.__all__):
            if callable(value) and value not in HANDED_OUT:
                yield value
            if value in WITH_MEMBERS:
                names = [name for name in dir(value) if not name.startswith(("_", "tree_"))]
                yield from filter(inspect.isroutine, (getattr(value, name) for name in names))


def is_built_by_init(value):
    return inspect.isclass(value) and not issubclass(value, tuple)


def test_every_public_argument_and_layer_shape_is_documented():
    missing = []
    for value in public_callables():
        text = inspect.getdoc(value)
        parameters = inspect.signature(value.__init__ if is_built_by_init(value) else value)
        needed = [f"{name}:" for name in parameters.parameters if name not in ("self", "name")]
        if inspect.isclass(value) and issubclass(value, ab.nn.Layer) and value is not ab.nn.Layer:
            needed += ["Input:", "Output:"]
        missing += [(value.__qualname__, word) for word in needed if word not in text]
    assert missing == []


def test_the_version_is_the_installed_one():
    assert ab.__version__ == importlib.metadata.version("abreast")
