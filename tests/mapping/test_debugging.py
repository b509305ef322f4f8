"""Finding out which member went wrong, and where."""

import traceback

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax.experimental import checkify

import abreast as ab
from abreast import nn
from tests.helpers import assert_close, normal

XS = jnp.array([1.0, 4.0, -1.0, 9.0])


def lines(error):
    return [frame.line for frame in traceback.extract_tb(error.tb)]


@pytest.mark.parametrize(
    "mapper",
    [
        lambda fn: ab.map(fn, XS, chunk=2),
        lambda fn: ab.vmap(fn)(XS),
        lambda fn: ab.Members(jax.tree_util.Partial(fn, x) for x in XS)(),
        lambda fn: ab.chunked_multihead_map(fn, False, True, False, True)(XS),
        lambda fn: ab.route([fn], jnp.zeros(4, int), XS),
    ],
)
def test_without_jit_a_map_is_a_loop_over_values(mapper):
    seen = []

    def member(x):
        seen.append(float(x))
        return x if x > 0 else -x

    with jax.disable_jit():
        assert_close(mapper(member), abs(XS))
    assert seen == XS.tolist()


def test_gradients_work_without_jit():
    with jax.disable_jit():
        assert_close(jax.grad(lambda xs: ab.map(jnp.square, xs, out_axes="sum"))(XS), 2 * XS)


def test_an_unmapped_result_is_checked_without_jit():
    mapped = ab.vmap(lambda x, s: (x * s, s + 1), (0, None), (0, None))
    with jax.disable_jit():
        assert_close(mapped(XS, jnp.ones(())), (XS, 2))
        assert jax.grad(lambda s: mapped(XS, s)[1])(1.0) == 1
        with pytest.raises(ValueError, match="can differ between members"):
            ab.vmap(jnp.sin, out_axes=None)(XS)


class LinenRows(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(ab.vmap(lambda row: linen.Dense(2)(row))(x))


def test_members_share_a_frameworks_layer_without_jit_too():
    x, key = normal(0, 3, 2), jax.random.key(0)
    dense = {"kernel": normal(1, 2, 2), "bias": normal(2, 2)}
    haiku = hk.transform(lambda x: hk.Linear(2)(ab.vmap(lambda row: hk.Linear(2)(row))(x)))
    calls = [
        lambda: haiku.apply(haiku.init(key, x), None, x),
        lambda: LinenRows().apply({"params": {"Dense_0": dense, "Dense_1": dense}}, x),
        lambda: nn.Experts(nn.Dense(2), 3).init(x)(x),
    ]
    expected = [call() for call in calls]
    with jax.disable_jit():
        assert_close([call() for call in calls], expected)


def test_a_shape_error_names_the_member_and_keeps_the_line():
    def member(w):
        return w @ jnp.ones(3)

    with pytest.raises(TypeError, match="in member 5") as error:
        ab.map(member, [jnp.ones(3)] * 5 + [jnp.ones(4), jnp.ones(3)])
    assert "return w @ jnp.ones(3)" in lines(error)


def test_a_nan_names_the_member_and_keeps_the_line():
    def member(x):
        return jnp.sqrt(x) + 1

    with jax.debug_nans(), pytest.raises(FloatingPointError, match="in member 2") as error:
        ab.map(member, XS)
    assert "return jnp.sqrt(x) + 1" in lines(error)


@pytest.mark.parametrize("options", [{}, {"chunk": 2}, {"memory": "1MiB"}])
def test_checkify_reports_the_failing_value(options):
    def member(x):
        checkify.check(x > 0, "got {x}", x=x)
        return x * normal(0, 3)

    checked = checkify.checkify(ab.vmap(member, **options))
    assert "got -1" in checked(XS)[0].get()
    assert checked(abs(XS))[0].get() is None
