"""A gradient's plan is made inside a derivative rule, which must change no result."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import abreast as ab
from tests.fuzz.vocabulary import clipped_backward
from tests.hardware import FOND_OF_STEPS, pretending
from tests.helpers import assert_close, loop, normal

XS = normal(0, 2, 4, 3)
budgeted = functools.partial(ab.map, memory="1GB")


def with_a_ref(x):
    total = jax.new_ref(jnp.zeros(3))
    total[...] += x * x
    return total[...].sum()


@pytest.mark.parametrize(
    "member",
    [
        lambda x: (clipped_backward(x) ** 2).sum(),
        lambda x: jnp.sin(x - lax.pmean(x, "outer")).sum(),
        with_a_ref,
    ],
)
def test_under_an_outer_map_and_a_jit(member):
    def gradient(mapper):
        outer = jax.jit(jax.vmap(lambda xs: mapper(member, xs), axis_name="outer"))
        return jax.grad(lambda xs: outer(xs).sum())(XS)

    assert_close(gradient(budgeted), gradient(loop))


def test_a_budget_counts_the_gradient_of_a_map_that_cannot_stand_in_a_rule():
    def member(x):
        return with_a_ref(lax.scan(lambda x, _: (jnp.sin(x), None), x, length=10_000)[0])

    with pytest.raises(ValueError, match="`memory` allows 16 KiB"):
        jax.grad(lambda xs: ab.map(member, xs, memory="16KiB").sum())(XS[0, :1])


def test_a_check_inside_a_gradient():
    def member(x):
        checkify.check(x[0] > 100, "too small")
        return x.sum()

    checked = checkify.checkify(lambda xs: budgeted(member, xs).sum())
    assert "too small" in jax.grad(lambda xs: checked(xs)[::-1], has_aux=True)(XS[0])[1].get()


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # JAX's own transpose does
def test_a_context_that_has_ended_when_the_gradient_is_taken():
    def gradient(mapper):
        def total(xs):
            with jax.enable_x64():
                ys = mapper(lambda x: (x @ (jnp.outer(x, x) + 1e-3)).sum(), xs.astype("float64"))
                return ys.astype("float32").sum()

        return jax.grad(jax.jit(total))(XS[0])

    assert_close(gradient(budgeted), gradient(loop))


@pytest.mark.parametrize("options", [{}, {"memory": "1GB"}, {"strategy": "loop"}])
def test_a_callback_with_no_result_runs_under_a_gradient(options):
    calls = []

    def member(x):
        io_callback(calls.append, None, x[0] > 0)
        return jnp.sin(x).sum()

    differentiated = jax.grad(lambda xs: ab.map(member, xs, **options).sum())
    with pretending(**FOND_OF_STEPS):
        assert ab.explain(differentiated, XS[0])[0].chunk < len(XS[0])
        gradient = differentiated(XS[0])
    jax.effects_barrier()
    assert_close((gradient, len(calls)), (jnp.cos(XS[0]), 4))
