"""Lists of plain functions: always right, and batched only on proof."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abreast as ab
from tests.helpers import assert_close, loop, normal


def call(f, x):
    return f(x)


def check(functions, kinds):
    xs = normal(0, len(functions), 3)
    assert ab.explain(lambda: ab.map(call, functions, xs))[0].kinds == kinds
    assert_close(ab.map(call, functions, xs), loop(call, functions, xs))
    ours, theirs = (
        jax.grad(lambda xs, mapper=mapper: mapper(call, functions, xs).sum())(xs)
        for mapper in (ab.map, loop)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("convert", [jnp.asarray, np.asarray])
def test_one_function_over_different_arrays_is_batched(convert):
    bias = convert(normal(9, 3))
    weights = [convert(normal(i, 3, 3)) for i in range(5)]
    check([lambda x, w=w: jax.nn.relu(w @ x) + bias for w in weights], kinds=1)


def test_gradients_reach_what_the_closures_hold():
    def total(ws, mapper):
        return mapper(call, [lambda x, w=w: jnp.sin(w * x) for w in ws], normal(1, 4)).sum()

    assert_close(jax.grad(total)(normal(0, 4), ab.map), jax.grad(total)(normal(0, 4), loop))


def test_different_functions_keep_their_order():
    check(
        [lambda x, w=normal(i, 3), f=f: f(w * x) for i, f in enumerate([jnp.sin, jnp.cos] * 2)], 2
    )


def test_constants_hidden_in_an_inner_jit_keep_functions_apart():
    def hiding(w):
        return jax.jit(lambda x: w * x)

    functions, xs = [hiding(normal(i, 3)) for i in range(3)], normal(5, 3, 3)
    assert_close(ab.map(call, functions, xs), loop(call, functions, xs))


def with_backward_factor(factor):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return f


def with_tangent_factor(factor):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (xs[0], factor * ts[0]))
    return f


def with_static_factor(factor):
    f = jax.custom_vjp(lambda factor, x: x, nondiff_argnums=(0,))
    f.defvjp(lambda factor, x: (x, None), lambda factor, _, g: (factor * g,))
    return lambda x: f(factor, x)


@pytest.mark.parametrize("make", [with_backward_factor, with_tangent_factor, with_static_factor])
def test_derivative_rules_that_share_a_name_stay_apart(make):
    check([make(2.0), make(3.0)], kinds=2)
    for factor in (4.0, 5.0):  # nor may one call's compiled rule serve the next
        gradient = jax.grad(lambda x, f=make(factor): ab.map(f, x).sum())(jnp.ones(2))
        assert gradient.tolist() == [factor] * 2


def test_each_callback_is_called():
    logs = [[], []]

    def logging_to(log):
        return lambda x: jax.debug.callback(lambda value: log.append(int(value)), x) or x

    ab.map(call, [logging_to(log) for log in logs], jnp.array([1, 2]))
    jax.effects_barrier()
    assert logs == [[1], [2]]


@pytest.mark.parametrize("chunk", [None, 1, 2])
def test_a_rule_on_a_shared_value_sees_each_members_cotangent(chunk):
    clip = jax.custom_vjp(lambda w: w @ w)
    clip.defvjp(lambda w: (w @ w, None), lambda _, g: (jnp.clip(g, -1, 1)[None],))

    def by_members(w):
        return ab.map(lambda x: clip(w) * x, jnp.ones(4), chunk=chunk).sum()

    def by_heads(w):
        flags = (True, False), (False, True), True, False
        mapped = ab.chunked_multihead_map(lambda x, w: clip(w) * x, *flags, chunk)
        return mapped(jnp.ones(4), w[None]).sum()

    assert jax.grad(by_members)(jnp.ones(1)) == jax.grad(by_heads)(jnp.ones(1)) == 4


SCALE = 1.0


def scaled(tree):
    return jax.tree.map(lambda g: SCALE * g, tree)


def test_a_rule_sees_a_global_that_its_helper_reads(monkeypatch):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (scaled(g),))
    for scale in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert jax.grad(lambda x: ab.map(f, x).sum())(jnp.ones(1)) == scale
