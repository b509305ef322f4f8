"""Weight gradients keep their fast forms, and their meaning."""

import jax
import jax.numpy as jnp
import pytest

import abreast as ab
from tests.hardware import only_on_a_cpu
from tests.helpers import STRATEGIES, assert_close, loop, normal

WEIGHTS, X = normal(0, 4, 128, 10) / 9, normal(1, 32, 128)


def gradient(weights, x):
    return jax.grad(lambda weights: jnp.sin(x @ weights).mean())(weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "examples"),
    [*((strategy, (32,)) for strategy in STRATEGIES), ("vmap", (4, 8)), ("scan", (2, 3, 2))],
)
def test_the_gradient_and_its_own_derivatives_equal_the_loop(strategy, examples):
    x = normal(1, *examples, 128)

    def derivatives(fn):
        y, pull_back = jax.vjp(fn, WEIGHTS, x)
        return y, pull_back(y), jax.jvp(fn, (WEIGHTS, x), (WEIGHTS, x))

    def looped(weights, x):
        return loop(gradient, weights, [x] * len(weights))

    mapped = ab.vmap(gradient, (0, None), strategy=strategy)
    assert_close(jax.jit(lambda: derivatives(mapped))(), jax.jit(lambda: derivatives(looped))())


@pytest.mark.parametrize("x", [X, X.reshape(4, 8, 128)])
def test_members_on_devices_equal_the_loop(x):
    mapped = ab.vmap(gradient, (0, None), mesh=jax.make_mesh((4,), ("members",)))
    assert_close(mapped(WEIGHTS, x), loop(gradient, WEIGHTS, [x] * 4))


@only_on_a_cpu("only the CPU has the slow form")
def test_the_compiler_keeps_the_wide_form():
    compiled = jax.jit(ab.vmap(gradient, (0, None), chunk=1)).lower(WEIGHTS, X).compile()
    products = [line for line in compiled.as_text().splitlines() if " dot(" in line]
    assert any("= f32[10,128]{1,0}" in line for line in products)
