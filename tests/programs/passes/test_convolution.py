import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import abreast as ab
from abreast.programs.passes import run_with_fast_convolutions
from tests.hardware import only_on_a_cpu
from tests.helpers import assert_close, devices, few_examples, loop, normal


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


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(
    convolutions(),
    st.sampled_from([(0, 0), (None, 0), (0, None)]),
    st.sampled_from([1, 3]),
    st.sampled_from(["fitted", "fitted", "kernel", "patches"]),
)
def test_any_convolution_equals_the_loop(case, in_axes, chunk, form):
    convolve, *shapes = case
    assume(jax.eval_shape(convolve, *(np.zeros(shape, "f4") for shape in shapes)).size)
    args = [
        np.asarray(normal(i, *([] if axis is None else [3]), *shape)) / 4
        for i, (axis, shape) in enumerate(zip(in_axes, shapes, strict=True))
    ]

    in_form = functools.partial(run_with_fast_convolutions, convolve, form=form)
    ours = jax.jit(functools.partial(value_and_gradients, ab.vmap(in_form, in_axes, chunk=chunk)))
    alone = jax.jit(functools.partial(value_and_gradients, convolve))
    rows = ([x] * 3 if axis is None else x for x, axis in zip(args, in_axes, strict=True))
    y, gradients = loop(alone, *rows)
    summed = (g.sum(0) if axis is None else g for g, axis in zip(gradients, in_axes, strict=True))
    assert_close(ours(*args), (y, tuple(summed)), 1e-4)


@pytest.mark.slow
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


@st.composite
def narrow_convolutions(draw):
    """Of images, with no strides, and large enough to be computed from strips."""
    layouts = ["".join(draw(st.permutations(axes + "HW"))) for axes in ("NC", "IO", "NC")]
    features, outputs = draw(st.sampled_from([(4, 7), (16, 5), (8, 8)]))
    sizes = {"N": 12, "C": features, "H": 13, "W": 11}
    taps = {"I": features, "O": outputs, "H": draw(st.integers(2, 4)), "W": draw(st.integers(2, 4))}
    edges = st.tuples(st.integers(-1, 4), st.integers(-1, 4))
    shapes = [sizes[a] for a in layouts[0]], [taps[a] for a in layouts[1]]
    return tuple(layouts), draw(st.tuples(edges, edges)), shapes


def tap_by_tap(layouts, padding, x, kernel):
    """An oracle with no convolution in it, since XLA's can be wrong where padding is negative."""
    x, kernel = jnp.einsum(f"{layouts[0]}->NHWC", x), jnp.einsum(f"{layouts[1]}->HWIO", kernel)
    if layouts[1].index("W") < layouts[1].index("H"):  # JAX orders space as the kernel does
        padding = padding[::-1]
    x = lax.pad(x, 0.0, [(*edges, 0) for edges in ((0, 0), *padding, (0, 0))])
    down, across = (x.shape[i + 1] - kernel.shape[i] + 1 for i in (0, 1))
    taps = np.ndindex(kernel.shape[:2])
    y = sum(x[:, i : i + down, j : j + across] @ kernel[i, j] for i, j in taps)
    return jnp.einsum(f"NHWC->{layouts[2]}", y)


def assert_equals_tap_by_tap(layouts, padding, shapes, chunk):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layouts)

    args = [normal(i, 2, *shape) / 4 for i, shape in enumerate(shapes)]
    ours = jax.jit(ab.vmap(functools.partial(value_and_gradients, convolve), chunk=chunk))
    oracle = functools.partial(tap_by_tap, layouts, padding)
    theirs = jax.jit(functools.partial(value_and_gradients, oracle))
    assert_close(ours(*args), loop(theirs, *args), 1e-4)


@pytest.mark.slow
@few_examples
@given(narrow_convolutions(), st.sampled_from([1, 2]))
def test_narrow_convolutions_equal_the_loop(case, chunk):
    assert_equals_tap_by_tap(*case, chunk)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [((0, 0), (-1, 1)), ((-1, 1), (0, 0)), ((1, 1), (2, 0))])
def test_negative_padding_reads_nothing_beyond_the_input(padding):
    shapes = (2, 14, 12, 9), (2, 2, 9, 8)
    assert_equals_tap_by_tap(("NHWC", "HWIO", "NHWC"), padding, shapes, chunk=1)


def channels_last(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def value_and_gradients(convolve, x, kernel):
    y, pull_back = jax.vjp(convolve, x, kernel)
    return y, pull_back(jnp.cos(y))


@only_on_a_cpu("only the CPU has these forms")
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_narrow_convolution_and_its_gradients_share_two_sets_of_strips(channels_first):
    args = (
        normal(0, 1, 32, 8, 8, 8),
        normal(1, 1, *((8, 8, 3, 3) if channels_first else (3, 3, 8, 8))),
    )
    member = functools.partial(value_and_gradients, same if channels_first else channels_last)
    text = jax.jit(ab.vmap(member)).lower(*args).compile().as_text()
    assert " convolution(" not in text
    assert text.count(" gather(") == 2


@pytest.mark.slow
@pytest.mark.parametrize("features", [1, 3, 8])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_members_on_devices_convolve_the_same(features, axis_type):
    mesh = jax.make_mesh((4,), ("members",), (axis_type,), devices=devices(4))
    args = normal(0, 4, 16, 8, 8, features) / 4, normal(1, 4, 3, 3, features, 8) / 4
    member = functools.partial(value_and_gradients, channels_last)
    assert_close(ab.vmap(member, mesh=mesh)(*args), loop(member, *args), 1e-4)


@pytest.mark.parametrize("features", [1, 8])
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_examples_on_devices_convolve_the_same(features, axis_type):
    mesh = jax.make_mesh((4,), ("examples",), (axis_type,), devices=devices(4))
    x, kernel = normal(0, 16, 8, 8, features) / 4, normal(1, 3, 3, features, 8) / 4
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("examples")))
    with jax.set_mesh(mesh):
        y = jax.jit(functools.partial(run_with_fast_convolutions, channels_last))(sharded, kernel)
    assert_close(y, channels_last(x, kernel), 1e-4)


def test_an_export_may_leave_the_number_of_examples_open():
    fast = jax.jit(functools.partial(run_with_fast_convolutions, channels_last))
    x, kernel = normal(0, 16, 8, 8, 8) / 4, normal(1, 3, 3, 8, 8) / 4
    open_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 8"), x.dtype)
    exported = jax.export.export(fast)(open_x, kernel)
    assert_close(exported.call(x, kernel), channels_last(x, kernel), 1e-4)


def same(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME")


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(jnp.int32, marks=only_on_a_cpu("JAX has none on a GPU")),
        jnp.bfloat16,
        jnp.complex64,
    ],
)
def test_other_dtypes(dtype):
    xs, kernels = (normal(i, 2, 2, 2, 3, 3).round().astype(dtype) for i in range(2))
    assert_close(ab.map(same, xs, kernels), loop(same, xs, kernels))


@pytest.mark.slow
@only_on_a_cpu("only the CPU has the slow forms")
@pytest.mark.parametrize("strategy", ["auto", "vmap", "scan"])
def test_only_the_tuned_form_reaches_the_compiler(strategy):
    def total(kernels, xs):
        return (ab.map(same, xs, kernels, strategy=strategy) ** 2).sum()

    args = normal(0, 12, 80, 80, 3, 3), normal(1, 12, 4, 80, 9, 9)
    text = jax.jit(jax.grad(total, (0, 1))).lower(*args).compile().as_text()
    lines = [line for line in text.splitlines() if " convolution(" in line]
    assert lines or strategy == "auto"  # which may make products of them all
    assert all("b01f_01io->b01f" in line and "group_count" not in line for line in lines)
