"""A narrow convolution of images as one wide matrix product.

A product with few output features leaves most of each vector register empty. Here the taps along
one axis are gathered into strips and contracted, while those along the other become more outputs,
which are shifted and summed. The arithmetic is the same, and patches are a fraction of the size.

Arrays are `(examples, down, across, features)`, and kernels `(down, across, features, outputs)`.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax import lax

from abreast.programs.passes._unfused import unfused

Edges = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Strips:
    """A convolution with no strides or dilation, whose strips lie along `axis`: 0 or 1."""

    axis: int
    padding: tuple[Edges, ...]
    precision: lax.PrecisionLike

    def convolve(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        axis, other = self.axis, 1 - self.axis
        strips = _strips(x, axis, kernel.shape[axis], self.padding[axis])
        matrix = kernel.transpose(axis, 2, other, 3).reshape(strips.shape[-1], -1)
        terms = lax.dot(lax.collapse(strips, 0, 3), matrix, precision=self.precision)
        total = functools.partial(_shifted_sum, other, kernel.shape[other], self.padding[other])
        return unfused(total)(terms.reshape(*strips.shape[:3], -1))

    def kernel_gradient(self, x: jax.Array, cotangent: jax.Array) -> jax.Array:
        """Its two operands are the strips that the convolution and its transpose also gather."""
        axis, other = self.axis, 1 - self.axis
        taps = [x.shape[i + 1] + sum(self.padding[i]) - cotangent.shape[i + 1] + 1 for i in (0, 1)]
        low, high = (taps[other] - 1 - edge for edge in self.padding[other])
        of_x = _strips(x, axis, taps[axis], self.padding[axis])
        of_cotangent = _strips(cotangent, other, taps[other], (low, high))
        matrices = lax.collapse(of_x, 0, 3), lax.collapse(of_cotangent, 0, 3)
        product = lax.dot_general(*matrices, (((0,), (0,)), ((), ())), self.precision)
        gradient = lax.rev(product.reshape(taps[axis], x.shape[-1], taps[other], -1), [2])
        return gradient.transpose((2, 0, 1, 3) if axis else (0, 2, 1, 3))


def _strips(x: jax.Array, axis: int, taps: int, edges: Edges) -> jax.Array:
    """For each position, the features of `taps` neighbours along `axis`."""
    padded = _padded(x, {axis + 1: edges})
    examples, down, across, features = padded.shape
    positions = (down, across - taps + 1) if axis else (down - taps + 1, across)
    lines = padded if axis else padded.swapaxes(1, 2)

    def gather(lines: jax.Array) -> jax.Array:
        # A strip is contiguous in its line, so this is a plain copy, unlike a concatenation.
        place = np.indices(positions, np.int32)
        starts = np.stack([place[1 - axis], place[axis] * features], axis=-1)
        axes = lax.GatherDimensionNumbers((0, 3), (1,), (1, 2))
        flat, sizes = lax.collapse(lines, 2, 4), (examples, 1, taps * features)
        strips = lax.gather(flat, starts, axes, sizes, mode="promise_in_bounds")
        return lax.collapse(strips, 0, 3)

    return unfused(gather)(lines).reshape(examples, *positions, -1)


def _shifted_sum(axis: int, taps: int, edges: Edges, terms: jax.Array) -> jax.Array:
    outputs, (low, high) = terms.shape[-1] // taps, edges
    shifted = []
    for before, after in enumerate(reversed(range(taps))):
        own_outputs = -before * outputs, -after * outputs
        shifted.append(_padded(terms, {axis + 1: (low - before, high - after), 3: own_outputs}))
    return functools.reduce(lax.add, shifted)


def _padded(x: jax.Array, edges: dict[int, Edges]) -> jax.Array:
    """Negative edges are cut off."""
    return lax.pad(x, np.zeros((), x.dtype), [(*edges.get(i, (0, 0)), 0) for i in range(x.ndim)])
