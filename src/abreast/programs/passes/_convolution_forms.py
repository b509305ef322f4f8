"""Ways to compute `conv_general_dilated` as ungrouped convolutions or as matrix products."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from abreast.programs._jax_versions import HAS_PRODUCT_LIBRARY
from abreast.programs.passes._convolution_strips import Strips
from abreast.programs.passes._unfused import unfused
from abreast.support import wide_dtype

_MOST_SLICES = 64  # more cost too much to compile
WIDE_FEATURES = 8  # with fewer, the tuned kernel spends its time gathering inputs
SMALL_PATCH_ELEMENTS = 16_384  # below this, a loop over groups is mostly overhead
_CACHED_PATCH_ELEMENTS = 1 << 18  # more than this are cut into batches of examples
# Older versions run a weight gradient, where the kernel is as large as the input, at half speed.
_HAS_SLOW_LARGE_KERNELS = not HAS_PRODUCT_LIBRARY
_LARGE_KERNEL_TERMS = 2048  # in each output; fewer do not repay a longer compile
_MOST_TERMWISE_FEATURES = 3
_STRIP_TAPS = range(2, 8)
# Newer versions are slower at the products that strips need, so they pay for fewer features.
_STRIP_FEATURES = range(4, 1 + (16 if HAS_PRODUCT_LIBRARY else 64))
_STRIP_ELEMENTS = range(1 << 14, 1 << 20)  # enough to repay the calls, and few enough to be cached

Shape = tuple[int, ...]
# "native" is JAX's own, which `vmap` makes grouped. "kernel" loops over ungrouped, channels-last
# convolutions, and "patches" is one batched product. "fitted" gives each convolution the one of
# those, or of the narrower forms below, that suits its shape on a CPU.
Form = Literal["native", "fitted", "kernel", "patches"]


def convolve_as(form: Form, lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """`conv_general_dilated`, in that form."""
    standard = primitives.conv_general_dilated_p
    result, _ = standard.abstract_eval(jax.typeof(lhs), jax.typeof(rhs), **params)
    if 0 in (*lhs.shape, *rhs.shape, *result.shape) or lhs.dtype == bool:
        return jnp.asarray(standard.bind(lhs, rhs, **params))

    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    x = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    kernel = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    window = _Window(
        form=form,
        taps=kernel.shape[:-2],
        positions=tuple(result.shape[axis] for axis in out_spec[2:]),
        strides=params["window_strides"],
        padding=params["padding"],
        input_dilation=params["lhs_dilation"],
        kernel_dilation=params["rhs_dilation"],
        precision=params["precision"],
        dtype=result.dtype,
        # Transposition swaps a kernel's two axes of features. With these choices, a convolution and
        # its two gradients gather only two sets of strips, which XLA then shares.
        strip_axis=int(rhs_spec[0] > rhs_spec[1]),
        gradient_strip_axis=int(out_spec[1] > out_spec[0]),
    )
    y = _grouped(window, x, kernel, params["feature_group_count"], params["batch_group_count"])
    return y.transpose(np.argsort([out_spec[0], *out_spec[2:], out_spec[1]]).tolist())


@dataclasses.dataclass(frozen=True)
class _Window:
    """A convolution of `(examples, *space, features)` with `(*taps, features, outputs)`."""

    form: Form
    taps: Shape
    positions: Shape
    strides: Shape
    padding: tuple[tuple[int, int], ...]
    input_dilation: Shape
    kernel_dilation: Shape
    precision: lax.PrecisionLike
    dtype: np.dtype
    strip_axis: int
    gradient_strip_axis: int

    @property
    def numerics(self) -> dict[str, Any]:
        """The keywords that make a product as exact as this convolution."""
        return {"precision": self.precision, "preferred_element_type": self.dtype}

    @property
    def can_slice(self) -> bool:
        return min(math.prod(self.taps), math.prod(self.positions)) <= _MOST_SLICES

    @property
    def has_few_outputs(self) -> bool:
        return len(self.taps) == 2 and all(
            positions > 1 and 2 * (positions - 1) <= min(taps, 12)
            for positions, taps in zip(self.positions, self.taps, strict=True)
        )

    def convolve(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        is_dense = max(self.input_dilation, default=1) == 1  # else patches are mostly zeros
        is_plain = max((*self.strides, *self.kernel_dilation), default=1) == 1
        if not is_dense and is_plain and math.prod(self.taps) > math.prod(x.shape[1:-1]):
            return self.swapped(x, kernel)
        if self.form != "fitted":
            is_product = self.form == "patches" and self.can_slice
            return self.by_product(x, kernel) if is_product else self.by_kernel(x, kernel)
        is_float32 = x.dtype == self.dtype == np.float32
        if is_float32 and is_dense and is_plain and (y := self.by_strips(x, kernel)) is not None:
            return y
        terms = math.prod(kernel.shape[:-1])
        few_terms = x.shape[-1] <= _MOST_TERMWISE_FEATURES and terms <= _MOST_SLICES
        if is_float32 and is_dense and few_terms and math.prod(self.taps) > 1:
            return unfused(self.term_by_term)(x, kernel)
        is_large = terms >= _LARGE_KERNEL_TERMS and len(x) >= 4
        if _HAS_SLOW_LARGE_KERNELS and is_large and is_plain and is_dense and self.has_few_outputs:
            return self.by_shifting_both(x, kernel)
        few_features = x.shape[-1] < WIDE_FEATURES
        is_tuned = len(self.taps) in (1, 2) and x.dtype.itemsize <= 4
        is_tuned = is_tuned and jnp.issubdtype(x.dtype, jnp.floating)
        prefers_product = math.prod(self.taps) == 1 or not is_tuned
        prefers_product |= few_features and is_dense and math.prod(self.taps) <= _MOST_SLICES
        if not (self.can_slice and prefers_product):
            return self.by_kernel(x, kernel)
        per_example = math.prod(self.positions) * terms
        if len(x) * per_example <= _CACHED_PATCH_ELEMENTS or math.prod(self.taps) == 1:
            return self.by_product(x, kernel)
        most = max(1, _CACHED_PATCH_ELEMENTS // per_example)
        examples = next(size for size in range(most, 0, -1) if len(x) % size == 0)
        batches = x.reshape(-1, examples, *x.shape[1:])
        ys: jax.Array = lax.map(lambda x: self.by_product(x, kernel), batches)
        return ys.reshape(len(x), *ys.shape[2:])

    def swapped(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Slides the input over the kernel, so that the holes of its dilation are never stored."""
        sizes, padding = x.shape[1:-1], []
        axes = zip(sizes, self.taps, self.positions, self.input_dilation, self.padding, strict=True)
        for size, taps, positions, gap, (low, _) in axes:
            padding.append((positions - 1 - low, (size - 1) * gap + 1 + low - taps))
        window = dataclasses.replace(
            self,
            taps=sizes,
            padding=tuple(padding),
            input_dilation=self.kernel_dilation,
            kernel_dilation=self.input_dilation,
        )
        y = window.convolve(jnp.moveaxis(kernel, -1, 0), jnp.moveaxis(x, 0, -1))
        return lax.rev(y, range(1, y.ndim - 1)).swapaxes(0, -1)

    def by_kernel(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        rank, padding = len(self.taps), self.padding
        dilations = self.input_dilation, self.kernel_dilation
        # XLA would swap a large kernel with its input, into a form with no tuned kernel.
        is_large = 2 * math.prod(self.taps) > math.prod(x.shape[1:-1])
        # With negative padding, the kernel of JAX 0.10 can read beyond its input.
        if is_large or any(min(edges) < 0 for edges in padding):
            x = lax.optimization_barrier(self.padded(x))
            padding, dilations = ((0, 0),) * rank, ((1,) * rank, self.kernel_dilation)
        activations = (0, rank + 1, *range(1, rank + 1))
        layout = lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)
        return lax.conv_general_dilated(
            x, kernel, self.strides, padding, *dilations, layout, **self.numerics
        )

    def by_product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """One product of the kernel with all patches, cut by tap or by position: the fewer."""
        if math.prod(self.taps) <= math.prod(self.positions):
            patches = jnp.concatenate(self.seen_by_each_tap(x), axis=-1)
        else:
            windows = self.slices(x, self.positions, self.strides, self.taps, self.kernel_dilation)
            patches = jnp.stack(windows, axis=1)
        matrix = kernel.reshape(-1, kernel.shape[-1])
        product = jnp.matmul(patches.reshape(-1, len(matrix)), matrix, **self.numerics)
        return product.reshape(len(x), *self.positions, -1)

    def by_strips(self, x: jax.Array, kernel: jax.Array) -> jax.Array | None:
        """None unless this is a narrow convolution of images, or the gradient of one's kernel."""
        if suits_strips(x.shape, self.taps, self.positions, kernel.shape[-1]):
            return Strips(self.strip_axis, self.padding, self.precision).convolve(x, kernel)
        # In a kernel's gradient, examples and features change places, as do taps and positions.
        if suits_strips(x.swapaxes(0, -1).shape, self.positions, self.taps, kernel.shape[-1]):
            strips = Strips(self.gradient_strip_axis, self.padding, self.precision)
            gradient = strips.kernel_gradient(x.swapaxes(0, -1), jnp.moveaxis(kernel, 2, 0))
            return jnp.moveaxis(gradient, 2, 0)
        return None

    def term_by_term(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """With so few terms, one pass that multiplies and adds costs less than storing patches."""
        rows = iter(kernel.reshape(-1, *(1,) * (x.ndim - 1), kernel.shape[-1]))
        terms: list[jax.Array] = [
            lax.slice_in_dim(view, feature, feature + 1, axis=-1) * next(rows)
            for view in self.seen_by_each_tap(x)
            for feature in range(x.shape[-1])
        ]
        return functools.reduce(lax.add, terms)

    def by_shifting_both(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """One product of the input, shifted across, with the kernel, shifted down."""
        (down, across), examples = self.positions, len(x)
        x, kernel = self.padded(x.transpose(3, 1, 2, 0)), kernel.transpose(2, 0, 1, 3)
        shifted_x = [x[:, :, j : j + self.taps[1]] for j in range(across)]
        shifted_kernel = [
            jnp.pad(kernel, ((0, 0), (i, down - 1 - i), (0, 0), (0, 0))) for i in range(down)
        ]
        a, b = (lax.collapse(jnp.concatenate(s, -1), 0, 3) for s in (shifted_x, shifted_kernel))
        product = jnp.matmul(a.T, b, **self.numerics)
        return product.reshape(across, examples, down, -1).transpose(1, 2, 0, 3)

    def depthwise(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        wide = wide_dtype(self.dtype)
        weights = kernel.reshape(-1, kernel.shape[-1]).astype(wide)
        terms = [view * w for view, w in zip(self.seen_by_each_tap(x), weights, strict=True)]
        return jnp.asarray(sum(terms[1:], start=terms[0])).astype(self.dtype)

    def seen_by_each_tap(self, x: jax.Array) -> list[jax.Array]:
        return self.slices(x, self.taps, self.kernel_dilation, self.positions, self.strides)

    def slices(
        self, x: jax.Array, counts: Shape, steps: Shape, lengths: Shape, gaps: Shape
    ) -> list[jax.Array]:
        """`counts` views of padded space, `steps` apart, each of `lengths` points `gaps` apart."""
        x, views = self.padded(x), []
        for index in itertools.product(*map(range, counts)):
            start = np.multiply(index, steps, dtype=int, casting="unsafe")
            limit = start + (np.array(lengths, int) - 1) * np.array(gaps, int) + 1
            corners = (0, *start.tolist(), 0), (len(x), *limit.tolist(), x.shape[-1])
            views.append(lax.slice(x, *corners, (1, *gaps, 1)))
        return views

    def padded(self, x: jax.Array) -> jax.Array:
        edges = [(*pad, d - 1) for pad, d in zip(self.padding, self.input_dilation, strict=True)]
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def suits_strips(images: Shape, taps: Shape, positions: Shape, outputs: int) -> bool:
    examples, *space, features = images
    return (
        len(taps) == 2
        and all(isinstance(size, int) for size in images)  # not symbolic, as in an export
        and all(count in _STRIP_TAPS for count in taps)
        and all(count <= min(*sizes) for count, *sizes in zip(taps, space, positions, strict=True))
        and features in _STRIP_FEATURES
        and outputs in _STRIP_FEATURES
        and examples * math.prod(space) * max(taps) * max(features, outputs) in _STRIP_ELEMENTS
    )


def _grouped(
    window: _Window, x: jax.Array, kernel: jax.Array, feature_groups: int, batch_groups: int
) -> jax.Array:
    groups = feature_groups * batch_groups
    if groups == 1:
        return window.convolve(x, kernel)
    one_to_one = kernel.shape[-2:] == (1, feature_groups) and batch_groups == 1
    few_taps = math.prod(window.taps) <= _MOST_SLICES
    if one_to_one and few_taps and jnp.issubdtype(x.dtype, jnp.floating):
        return window.depthwise(x, kernel)

    if batch_groups > 1:
        xs = x.reshape(groups, -1, *x.shape[1:])
    else:
        xs = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)
    kernels = jnp.moveaxis(kernel.reshape(*kernel.shape[:-1], groups, -1), -2, 0)
    patch_elements = xs.shape[1] * math.prod(window.positions) * math.prod(kernel.shape[:-1])
    is_pointwise = 1 in (math.prod(window.taps), math.prod(window.positions))
    suits_product = is_pointwise or patch_elements < SMALL_PATCH_ELEMENTS
    is_product = suits_product if window.form == "fitted" else window.form == "patches"
    if window.can_slice and is_product:
        ys = jax.vmap(window.by_product)(xs, kernels)
    else:
        ys = lax.map(lambda pair: window.convolve(*pair), (xs, kernels))
    return jnp.moveaxis(ys, 0, -2).reshape(*ys.shape[1:-1], -1)
