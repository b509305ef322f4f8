"""Compiled code and kinds are shared only by what is shown to be alike, and hold nothing alive."""

import collections
import dataclasses
import gc
import threading
import types
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, compilations, loop, normal

XS = jnp.ones(3)


def reversal(strength):
    """The identity, whose gradient is scaled by what `strength()` gives then."""
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (strength() * g,))
    return fn


def gradient(fn):
    return jax.grad(lambda xs: ab.map(fn, xs).sum())(XS).tolist()


def an_attribute():
    config = types.SimpleNamespace(inner=types.SimpleNamespace(strength=1.0))
    return lambda: config.inner.strength, lambda new: setattr(config.inner, "strength", new)


def a_class_attribute():
    class Config:
        strength = 1.0

    config = Config()
    return lambda: config.strength, lambda new: setattr(Config, "strength", new)


def a_module_attribute():
    flags = types.ModuleType("flags")
    flags.strength = 1.0
    return lambda: flags.strength, lambda new: setattr(flags, "strength", new)


def a_numpy_array():
    array = np.ones((), np.float32)
    return lambda: float(array), array.fill


def hidden_state():
    local = threading.local()
    local.strength = 1.0
    return lambda: local.strength, lambda new: setattr(local, "strength", new)


@pytest.mark.parametrize(
    "setting", [an_attribute, a_class_attribute, a_module_attribute, a_numpy_array, hidden_state]
)
def test_a_rule_reads_its_settings_at_every_call(setting):
    read, write = setting()
    fn = reversal(read)
    for strength in (1.0, 5.0, 1.0):
        write(strength)
        assert gradient(fn) == [strength] * 3


def test_a_rule_that_is_unchanged_does_not_compile_again():
    fn = reversal(an_attribute()[0])
    gradient(fn)
    with compilations() as compiled:
        gradient(fn)
    assert not compiled


def test_explain_says_why_a_program_is_not_cached():
    (plan,) = ab.explain(ab.vmap(reversal(hidden_state()[0])), XS)
    assert "not merged or cached" in plan.reason and "cannot be read" in plan.reason


@dataclasses.dataclass
class Named:
    name: str = "scale"


class Subclass(Named):
    def __init__(self, k):
        super().__init__()
        self.k = k

    def __call__(self, x):
        return self.k * x


@dataclasses.dataclass(frozen=True)
class Uncompared:
    k: float = dataclasses.field(compare=False)

    def __call__(self, x):
        return self.k * x


class AlwaysEqual:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0

    def __call__(self, x):
        return self.k * x


def with_default(k):
    table = collections.defaultdict(lambda: k)
    return lambda x: table["any"] * x


@pytest.mark.parametrize("make", [Subclass, Uncompared, AlwaysEqual, with_default])
def test_objects_are_compared_by_their_whole_state(make):
    members = ab.Members({"w": jnp.ones(()), "f": make(k)} for k in (1.0, 2.0, 3.0, 1.0))
    assert repr(members) == "Members(4 of 3 kinds)"
    assert ab.map(lambda m: m["f"](m["w"]), members).tolist() == [1, 2, 3, 1]


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_numpy_array_that_changes_later_does_not_reach_other_calls(shape, wrap):
    def scaled_by(array):
        return wrap(lambda x: (x * array).mean())

    first = np.full(shape, 11, np.float32)
    ab.map(scaled_by(first), XS)
    first.fill(3)
    assert gradient(scaled_by(np.full(shape, 11, np.float32))) == pytest.approx([11] * 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda w: ab.Members([{"w": w}] * 2),
        lambda w: ab.Members([{"w": w}] * 2, shared=lambda path: True),
        lambda w: ab.Members.create(lambda _: {"w": w}, np.zeros((2, 2), np.uint32), bool),
        lambda w: ab.Members.from_stacked({"w": w}),
    ],
)
def test_members_own_their_arrays(make):
    memory = np.ones(1024, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][:64]  # which JAX would not copy
    members = make(aligned)
    memory.fill(5)
    assert (members[0]["w"] == 1).all()


@pytest.mark.parametrize(
    "holder", [lambda big: jax.jit(lambda x: (x * big).sum()), lambda big: reversal(big.sum)]
)
def test_the_cache_lets_go_of_large_arrays(holder):
    big = jnp.ones(1 << 18) + 1
    alive = weakref.ref(big)
    ab.map(holder(big), XS).block_until_ready()
    del big
    gc.collect()
    gc.collect()  # the first frees the function, whose finalizer empties our entry
    assert alive() is None


def test_our_own_models_are_traced_once_when_called_outside_jit():
    x, net = normal(0, 2, 3), nn.Serial(nn.Dense(4), nn.Gelu(), nn.Fn("Abs", jax.lax.abs))
    members = ab.Members([net.init(x, seed) for seed in range(3)])
    assert_close(members(x), loop(lambda model: model(x), members))
    doubled = jax.tree.map(lambda w: 2 * w, members)
    with mock.patch.object(nn.Dense, "forward", side_effect=AssertionError("traced again")):
        actual = doubled(-x)
    assert_close(actual, loop(lambda model: model(-x), doubled))


def test_but_one_with_any_code_of_the_users_sees_its_globals():
    class Scaled(nn.Layer):
        def forward(self, scope, x):
            return x * scales[-1]

    x, scales = jnp.ones(1), [1]
    in_a_pytree = nn.Fn("Scaled", jax.tree_util.Partial(lambda x: x * scales[-1]))
    for layer in (Scaled(), nn.Fn("Scaled", lambda x: x * scales[-1]), in_a_pytree):
        members = ab.Members([nn.Serial(layer).init(x)] * 2)
        for scale in (2, 3):
            scales.append(scale)
            assert members(x).tolist() == [[scale]] * 2
