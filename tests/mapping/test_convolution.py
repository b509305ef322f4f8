import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import abreast as ab
from tests.helpers import assert_close, loop, normal


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2, 2, 3]))

    def each_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    space = "DHW"[-rank:]
    layouts = ["".join(draw(st.permutations(axes + space))) for axes in ("NC", "IO", "NC")]
    feature_groups, batch_groups = draw(st.sampled_from([(1, 1), (1, 1), (3, 1), (1, 2)]))
    features, outputs = draw(st.sampled_from([(1, 1), (2, 3), (16, 2)]))
    sizes = dict(zip(space, each_axis(1, 10 if rank < 3 else 4), strict=True))
    taps = dict(zip(space, each_axis(1, 3), strict=True))
    sizes |= {"N": 2, "C": features * feature_groups}
    taps |= {"I": features, "O": outputs * feature_groups * batch_groups}
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=each_axis(1, 2),
        padding=tuple(zip(each_axis(0, 2), each_axis(-1, 2), strict=True)),
        lhs_dilation=each_axis(1, 2),
        rhs_dilation=each_axis(1, 2),
        dimension_numbers=tuple(layouts),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    return convolve, [sizes[a] for a in layouts[0]], [taps[a] for a in layouts[1]]


@settings(max_examples=40)
@given(convolutions(), st.sampled_from([(0, 0), (None, 0), (0, None)]), st.sampled_from([1, 3]))
def test_any_convolution_equals_the_loop(case, in_axes, chunk):
    convolve, *shapes = case
    assume(jax.eval_shape(convolve, *(jnp.zeros(shape) for shape in shapes)).size)
    args = [
        normal(i, *([] if axis is None else [3]), *shape) / 4
        for i, (axis, shape) in enumerate(zip(in_axes, shapes, strict=True))
    ]

    def looped(*args):
        rows = ([x] * 3 if axis is None else x for x, axis in zip(args, in_axes, strict=True))
        return loop(convolve, *rows)

    def evaluate(fn):
        y, pull_back = jax.vjp(fn, *args)
        return y, pull_back(jnp.cos(y))

    ours = jax.jit(lambda: evaluate(ab.vmap(convolve, in_axes, chunk=chunk)))()
    assert_close(ours, jax.jit(lambda: evaluate(looped))(), 1e-4)


@pytest.mark.parametrize(
    ("features", "dilation", "taps"),
    [(4, 2, (3, 3)), (4, 1, (3, 3)), (16, 2, (3, 3)), (5, 1, (2, 5))],
)
def test_batches_large_enough_for_blocks_and_moved_operands(features, dilation, taps):
    def energy(kernel, x):
        y = lax.conv_general_dilated(x, kernel, (1, 1), ((1, 2), (2, 0)), (dilation, dilation))
        return jnp.sin(y).mean()

    args = normal(0, 2, 3, features, *taps) / 9, normal(1, 2, 36, features, 17, 16)
    ours, theirs = (
        jax.jit(jax.grad(lambda *a, mapper=mapper: 100 * mapper(energy, *a).sum(), (0, 1)))(*args)
        for mapper in (ab.map, loop)
    )
    assert_close(ours, theirs, 1e-4)


def same(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME")


def test_second_derivatives_and_inner_transforms():
    x, kernels = normal(0, 2, 16, 9, 9) / 9, normal(1, 3, 16, 16, 3, 3) / 9

    def member(kernel):
        def loss(kernel):
            y, _ = lax.scan(lambda y, _: (jnp.tanh(jax.jit(same)(y, kernel)), None), x, length=2)
            return (y**2).sum()

        return (jax.grad(loss)(kernel) ** 2).sum()

    ours, theirs = (
        jax.jit(jax.grad(lambda k, mapper=mapper: mapper(member, k).sum()))(kernels)
        for mapper in (ab.map, loop)
    )
    scale = abs(theirs).max()  # entries are sums of large terms that cancel
    assert_close(ours / scale, theirs / scale, 2e-6)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.bfloat16, jnp.complex64])
def test_other_dtypes(dtype):
    xs, kernels = (normal(i, 2, 2, 2, 3, 3).round().astype(dtype) for i in range(2))
    assert_close(ab.map(same, xs, kernels), loop(same, xs, kernels))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has the slow forms")
@pytest.mark.parametrize("strategy", ["auto", "vmap", "scan"])
def test_only_the_tuned_form_reaches_the_compiler(strategy):
    def total(kernels, xs):
        return (ab.map(same, xs, kernels, strategy=strategy) ** 2).sum()

    args = normal(0, 12, 16, 16, 3, 3), normal(1, 12, 16, 16, 9, 9)
    text = jax.jit(jax.grad(total, (0, 1))).lower(*args).compile().as_text()
    lines = [line for line in text.splitlines() if " convolution(" in line]
    assert lines
    assert all("b01f_01io->b01f" in line and "group_count" not in line for line in lines)
