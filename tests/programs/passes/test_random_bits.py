"""The written-out generator gives exactly what `jax.random` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import random

import abreast as ab
from abreast.programs.passes import run_with_fast_random_bits
from tests.helpers import STRATEGIES, assert_close, keys, loop, normal

WORDS = st.integers(0, 2**32 - 1)
SHAPES = st.lists(st.integers(0, 5), max_size=3).map(tuple)


def assert_identical(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = random.key_data(a), random.key_data(b)
        np.testing.assert_array_equal(a, b, strict=True)


def fast(fn):
    return jax.jit(lambda *arrays: run_with_fast_random_bits(fn, *arrays))


def has_loop(jitted, *args):
    return "stablehlo.while" in jitted.lower(*args).as_text()


def draws(key):
    first, second = random.split(random.fold_in(key, 3))
    return random.bits(first, (3, 5)), second


@pytest.mark.slow
@settings(max_examples=5)
@given(st.tuples(WORDS, WORDS), WORDS, SHAPES, st.booleans())
@example((2**32 - 1, 2**32 - 1), 2**32 - 1, (3, 3), False)
@example((2**32 - 1, 2**32 - 1), 2**32 - 1, (3, 3), True)
@example((0, 0), 0, (2, 0), False)
@example((0, 0), 0, (2, 0), True)
def test_any_draw_equals_jax(words, number, shape, partitionable):
    def everything(key, number):
        bits = [random.bits(key, shape, f"uint{width}") for width in (8, 16, 32, 64)]
        return bits, random.split(key, shape), random.fold_in(key, number)

    args = random.wrap_key_data(np.array(words, np.uint32)), np.uint32(number)
    with jax.enable_x64(True), jax.threefry_partitionable(partitionable):
        assert_identical(fast(everything)(*args), jax.jit(everything)(*args))


def test_each_draw_keeps_the_setting_that_it_was_traced_with():
    def both(key):
        with jax.threefry_partitionable(False):
            old = draws(key)
        return old, draws(key)

    assert_identical(ab.vmap(both)(keys(3)), loop(both, keys(3)))


@pytest.mark.slow
@pytest.mark.parametrize("partitionable", [True, False])
def test_strict_settings_are_met(partitionable):
    def fn(key):
        return draws(key), random.bits(random.fold_in(key, 4), (3,), np.uint8)

    with jax.threefry_partitionable(partitionable):
        expected = loop(fn, keys(3))
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            assert_identical(ab.vmap(fn, strategy="vmap")(keys(3)), expected)
        with jax.debug_key_reuse(True):
            assert_identical(ab.vmap(fn, strategy="vmap")(keys(3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_map_draws_what_the_loop_draws(strategy):
    raw = random.key_data(keys(3))
    assert_identical(ab.vmap(draws, strategy=strategy)(keys(3)), loop(draws, keys(3)))
    assert_identical(ab.vmap(draws, strategy=strategy)(raw), loop(draws, raw))


@pytest.mark.slow
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 0)])
def test_keys_and_numbers_batch_along_any_axis(in_axes):
    def fn(keys, number):
        return jax.vmap(draws)(jax.vmap(random.fold_in, (0, None))(keys, number))

    some_keys = keys(2) if in_axes[0] is None else keys(6).reshape(2, 3)
    args = some_keys, 4 if in_axes[1] is None else jnp.arange(3)
    batched = jax.jit(jax.vmap(fast(fn), in_axes))
    assert_identical(batched(*args), jax.vmap(fn, in_axes)(*args))
    assert not has_loop(batched, *args)


def noisy(x, key):
    return x * random.bernoulli(random.fold_in(key, 1), 0.5, x.shape)


with_jvp = jax.custom_jvp(noisy)
with_jvp.defjvps(lambda tangent, y, x, key: noisy(tangent, key), None)
with_vjp = jax.custom_vjp(noisy)
with_vjp.defvjp(lambda x, key: (noisy(x, key), key), lambda key, grad: (noisy(grad, key), None))
# Its rule hands the key on with a tangent that JAX does not know to be zero.
passing = jax.custom_jvp(lambda x, key: (x, key))
passing.defjvp(lambda primals, tangents: (primals, tangents))

WRAPPED = {
    "jit": jax.jit(noisy),
    "checkpoint": jax.checkpoint(noisy),
    "scan": lambda x, key: jax.lax.map(lambda k: noisy(x, k), random.split(key)).sum(0),
    "cond": lambda x, key: jax.lax.cond(x[0] > 0, noisy, lambda x, key: x, x, key),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "key_from_a_rule": lambda x, key: noisy(*passing(x, key)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPED)
def test_draws_are_reached_at_any_depth_and_keep_their_gradients(name):
    fn, x = WRAPPED[name], normal(0, 4, 9)
    text = fast(fn).lower(x[0], keys(4)[0]).as_text()
    assert text.count("stablehlo.while") == (name == "scan")

    mapped = jax.checkpoint(ab.vmap(fn, chunk=2))
    actual = jax.value_and_grad(lambda x: jnp.sum(mapped(x, keys(4)) ** 2))(x)
    alone = jax.jit(jax.value_and_grad(lambda x, key: jnp.sum(fn(x, key) ** 2)))
    values, gradients = loop(alone, x, keys(4))
    expected = values.sum(), gradients
    assert_close(actual, expected)


def test_a_map_over_devices_draws_the_same():
    mesh = jax.make_mesh((4,), ("members",))
    assert_identical(ab.vmap(draws, mesh=mesh)(keys(8)), loop(draws, keys(8)))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_keys_draw_the_same(axis_type):
    mesh, expected = jax.make_mesh((4,), ("members",), (axis_type,)), loop(draws, keys(8))
    sharded = jax.device_put(keys(8), jax.NamedSharding(mesh, jax.P("members")))
    by_device = jax.shard_map(
        jax.vmap(fast(draws)), mesh=mesh, in_specs=jax.P("members"), out_specs=jax.P("members")
    )
    assert_identical(jax.jit(by_device)(sharded), expected)
    assert_identical(fast(jax.vmap(draws))(sharded), expected)
    with jax.set_mesh(mesh):
        assert_identical(fast(jax.vmap(draws))(sharded), expected)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_are_left_alone(impl):
    key = random.key(0, impl=impl)
    assert "abreast" not in str(jax.make_jaxpr(fast(draws))(key))
    assert_identical(fast(draws)(key), draws(key))


def test_other_platforms_keep_the_lowering_of_jax():
    exported = jax.export.export(fast(draws), platforms=["cuda"])(random.key(0))
    assert "optimization_barrier" not in exported.mlir_module()


def test_the_compiler_does_not_repeat_a_cipher():
    def chain(x, key):
        for number in range(4):
            key = random.fold_in(key, number)
        return jax.grad(lambda x: jnp.sum(noisy(x @ x, key) @ x))(x)

    compiled = fast(chain).lower(normal(0, 8, 8), random.key(0)).compile()
    ciphers, rounds = 6, 20
    assert compiled.as_text().count(" shift-left(") <= ciphers * rounds
