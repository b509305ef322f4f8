"""One cache holds all compiled code, and `clear_caches` empties it."""

import jax.numpy as jnp
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, compilations

X, INDEX = jnp.arange(3.0), jnp.array([1, 0, 1])
EXPERTS = ab.Members([{"a": jnp.array(2.0)}, {"a": jnp.array(10.0)}])
JITTED = nn.transform(lambda scope, x: nn.jit(scope, lambda scope, x: 2 * x)(x))


@pytest.mark.parametrize(
    "double",
    [
        lambda: ab.map(lambda x: 2 * x, X),
        lambda: JITTED(X),
        lambda: ab.route(EXPERTS, INDEX, X, fn=lambda expert, x: 2 * x),
    ],
    ids=["map", "nn.jit", "route"],
)
def test_a_fresh_function_compiles_only_after_clearing(double):
    double()
    with compilations() as seen:
        double()
        assert not seen
        ab.clear_caches()
        doubled = double()
        assert seen
    assert_close(doubled, jnp.array([0, 2, 4]))
