"""Today's API accepts every call that the release's did.

A line of api.txt is `module:name`, with the parameters of anything that a user may call.
"""

import dataclasses
import importlib
import inspect
import runpy
import sys
from inspect import Parameter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

import abreast as ab

LINES = (Path(__file__).parent / "api.txt").read_text().splitlines()
NAMED_DEFAULTS = {
    "float32": jnp.float32,
    "zeros": initializers.zeros,
    "lecun_normal": initializers.lecun_normal(),
    "embedding_normal": initializers.variance_scaling(1.0, "fan_in", "normal", -1, 0),
}
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
UNORDERED = Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD


def parse(text):
    return inspect.signature(eval(f"lambda {text}: None", dict(NAMED_DEFAULTS))).parameters


def parameters_of(value):
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    return {name: p for name, p in signature.parameters.items() if name != "self"}


def field_names(cls):
    return [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def is_same_default(old, new):
    if old is jnp.float32:
        return new is not None and new == np.dtype("float32")
    if callable(old):  # initializers are closures, so only their draws can be compared
        arguments = jax.random.key(0), (3, 5), jnp.float32
        return callable(new) and np.allclose(old(*arguments), new(*arguments))
    return type(old) is type(new) and old == new


def breaks(old, new):
    """Each way in which a call that suited the parameters `old` could go wrong with `new`."""
    for position, (name, was) in enumerate(old.items()):
        if name not in new:
            yield f"{name} is gone"
        elif new[name].kind != was.kind:
            yield f"{name} changed kind"
        elif was.kind not in UNORDERED and list(new).index(name) != position:
            yield f"{name} moved"
        elif was.default is not was.empty and not is_same_default(was.default, new[name].default):
            yield f"{name} changed default"
    for name, added in new.items():
        if name not in old and added.default is added.empty and added.kind not in VARIADIC:
            yield f"{name} is new and required"


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.partition("(")[0])
def test_a_released_name_takes_the_same_calls(line):
    path, has_parameters, parameters = line.removesuffix(")").partition("(")
    module_name, qualified = path.split(":")
    name, _, attribute = qualified.partition(".")
    module = importlib.import_module(module_name)
    assert name in module.__all__
    value = getattr(module, name)
    if attribute:
        assert attribute in dir(value) + field_names(value)
    if has_parameters:
        function = getattr(value, attribute) if attribute else value
        assert list(breaks(parse(parameters), parameters_of(function))) == []


@pytest.mark.parametrize(
    ("cls", "released"),
    [
        (ab.Run, ["members", "history", "failed", "stopped", "hyper", "scores", "plan"]),
        (ab.Plan, ["members", "kinds", "strategy", "chunk", "bytes", "reason"]),
    ],
    ids=["Run", "Plan"],
)
def test_released_fields_stay_first_and_in_order(cls, released):
    assert field_names(cls)[: len(released)] == released


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_demo_keeps_its_flag(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--picture", "curves.png", "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("abreast.demo", run_name="__main__")
    assert stop.value.code == 0
    assert "--picture " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("a, b=1, new=0, *, newer=0, c=zeros, **options", []),
        ("a=None, b=1, *, c=zeros", []),
        ("a, *, c=zeros", ["b is gone"]),
        ("a, *, b=1, c=zeros", ["b changed kind"]),
        ("a, new=0, b=1, *, c=zeros", ["b moved"]),
        ("a, b, *, c=zeros", ["b changed default"]),
        ("a, b=True, *, c=zeros", ["b changed default"]),
        ("a, b=1, *, c=lecun_normal", ["c changed default"]),
        ("a, b=1, *, c=zeros, new", ["new is new and required"]),
    ],
)
def test_the_comparison_tells_additions_from_breaks(later, expected):
    assert list(breaks(parse("a, b=1, *, c=zeros"), parse(later))) == expected
