"""Each effect happens as often as in a loop, and `checkify` reports what it would of a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import abreast as ab
from abreast.programs import is_checking_values
from tests.helpers import assert_close, scratch

XS = np.arange(5, dtype=np.float32)
EXPERTS = [{"a": np.float32(2)}, {"a": np.float32(3), "other": "kind"}, {"a": np.float32(4)}]
INDEX = np.array([0, 1, 0, 0, 1])  # the last expert gets no example
CALLS = {
    "io": lambda note, x: io_callback(note, None, lax.stop_gradient(x)),
    "ordered": lambda note, x: io_callback(note, None, lax.stop_gradient(x), ordered=True),
    "debug": lambda note, x: jax.debug.callback(note, x),
}
MAPS = {
    "chunks": lambda fn, xs: ab.map(fn, xs, chunk=2),
    "sum": lambda fn, xs: ab.map(fn, xs, out_axes="sum", strategy="scan"),
    "nested": lambda fn, xs: ab.map(lambda row: ab.map(fn, row), xs[:, None], chunk=2),
    "heads": lambda fn, xs: ab.chunked_multihead_map(fn, False, True, False, True, 2)(xs),
    "route": lambda fn, xs: ab.route(EXPERTS, INDEX, xs, fn=lambda expert, x: fn(x)),
}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *(("chunks", c) for c in CALLS),
        ("sum", "io"),
        ("nested", "ordered"),
        ("heads", "io"),
        ("route", "ordered"),
        ("route", "debug"),
    ],
)
def test_a_callback_runs_once_a_member_under_a_gradient(name, call):
    seen = []

    def member(x):
        CALLS[call](lambda x: seen.append(float(x)), x)
        return x * x

    assert_close(jax.grad(lambda xs: MAPS[name](member, xs).sum())(XS), 2 * XS)
    jax.effects_barrier()
    assert (seen if call == "ordered" else sorted(seen)) == XS.tolist()


@pytest.mark.parametrize("call", CALLS)
def test_so_does_one_of_a_shared_value(call):
    seen = []

    def total(s):
        return ab.map(lambda x: (CALLS[call](seen.append, s), s * x)[1], XS).sum()

    assert jax.grad(total)(1.0) == XS.sum()
    jax.effects_barrier()
    assert len(seen) == len(XS)


@pytest.mark.slow
def test_printing_keeps_the_bound_on_memory():
    def used(**options):
        def member(x):
            jax.debug.print("{}", x[0])
            scores = jax.nn.softmax(jnp.outer(x, x))
            return jnp.tanh(scores @ scores).sum()

        return scratch(jax.grad(lambda xs: ab.map(member, xs, **options).sum()), jnp.ones((32, 64)))

    assert used(chunk=2) < used(strategy="vmap") / 4


def test_route_with_effects_keeps_values_weights_and_missing_experts():
    seen = []

    def expert(member, x):
        jax.debug.callback(lambda a, x: seen.append((int(a), int(x))), member["a"], x)
        return member["a"] * x

    index, weights = np.array([[0, 1], [2, 2], [1, 7]]), np.float32([[1, 2], [3, 4], [5, 6]])
    found = jax.jit(lambda index: ab.route(EXPERTS, index, XS[1:4], weights, fn=expert))(index)
    np.testing.assert_array_equal(found, [8, 56, np.nan])
    jax.effects_barrier()
    assert sorted(seen) == [(2, 1), (3, 1), (3, 3), (4, 2), (4, 2)]


@pytest.mark.parametrize("name", ["chunks", "heads", pytest.param("route", marks=pytest.mark.slow)])
def test_a_failed_check_is_reported_under_a_gradient(name):
    def member(x):
        checkify.check(x != 3, "got {x}", x=x)
        return x * x

    checked = jax.jit(checkify.checkify(jax.grad(lambda xs: MAPS[name](member, xs).sum())))
    assert "got 3" in checked(XS)[0].get()
    failure, gradient = checked(XS + 4)
    assert failure.get() is None
    assert_close(gradient, 2 * (XS + 4))


@pytest.mark.parametrize("name", ["chunks", pytest.param("route", marks=pytest.mark.slow)])
def test_automatic_checks_report_only_the_members_own_faults(name):
    def member(x):
        return jnp.arange(5.0)[x.astype(int)] / (x + 1)

    checked = jax.jit(checkify.checkify(lambda xs: MAPS[name](member, xs), checkify.all_checks))
    assert checked(XS)[0].get() is None
    assert "out-of-bounds" in checked(XS + 1)[0].get()
    assert "division by zero" in checked(XS - 1)[0].get()


def test_automatic_checks_see_no_padding_and_no_branch_that_is_skipped():
    def inverses(rows):
        return ab.map(lambda x: (1 / x).sum(), rows)

    def roots(xs):
        return ab.map(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.abs, x), xs)

    rows = [jnp.ones(n) for n in (3, 4, 5)]
    assert ab.explain(inverses, rows)[0].programs == 1
    for fn, given, expected in (inverses, rows, [3, 4, 5]), (roots, jnp.array([4.0, -1]), [2, 1]):
        failure, found = checkify.checkify(fn, checkify.float_checks)(given)
        assert failure.get() is None and found.tolist() == expected


@pytest.mark.parametrize("options", [{}, {"memory": "1MiB"}])
def test_automatic_checks_hold_inside_a_gradient(options):
    checked = checkify.checkify(
        lambda xs: ab.map(jnp.log, xs, **options).sum(), checkify.nan_checks
    )
    assert "nan" in jax.grad(lambda xs: checked(xs)[::-1], has_aux=True)(XS - 2)[1].get()


def test_automatic_checks_show_on_the_call_stack():
    seen = []
    for errors in checkify.user_checks, checkify.index_checks:
        checkify.checkify(lambda: seen.append(is_checking_values()), errors)()
    assert [*seen, is_checking_values()] == [False, True, False]
