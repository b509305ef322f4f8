"""Dense, embedding and convolution layers."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers
from jax.typing import DTypeLike

from abreast.mapping import current_backend
from abreast.nn.core import Initializer, Layer, Scope
from abreast.programs.passes import run_with_fast_convolutions
from abreast.support import checked_count

LECUN_NORMAL: Initializer = initializers.lecun_normal()
Shape = tuple[int, ...]
Padding = str | int | Sequence[tuple[int, int]]


class Weighted(Layer):
    """A layer with weights stored as `weight_dtype`, that computes in `dtype`.

    With no `dtype`, it computes in the type that its input and its weights promote to.
    """

    dtype: DTypeLike | None = dataclasses.field(default=None, kw_only=True)
    weight_dtype: DTypeLike = dataclasses.field(default=jnp.float32, kw_only=True)

    def _weight(self, scope: Scope, name: str, shape: Shape, init: Initializer) -> jax.Array:
        return scope.weight(name, shape, init, self.weight_dtype)

    def _cast(self, *arrays: jax.Array) -> list[jax.Array]:
        dtype = self.dtype or jnp.result_type(*arrays)
        return [jnp.asarray(array, dtype) for array in arrays]


class Dense(Weighted):
    """`x @ w + b`, from `(..., features)` to `(..., width)`."""

    width: int
    use_bias: bool = True
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = initializers.zeros

    def __post_init__(self) -> None:
        checked_count("width", self.width)
        if type(self.use_bias) is int:
            raise TypeError(
                f"`use_bias` must be True or False, not {self.use_bias}. Dense takes only the "
                "output's width; the input's comes from init."
            )

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        w = self._weight(scope, "w", (x.shape[-1], self.width), self.kernel_init)
        if not self.use_bias:
            return jnp.matmul(*self._cast(x, w))
        x, w, b = self._cast(x, w, self._weight(scope, "b", (self.width,), self.bias_init))
        return x @ w + b


class Embedding(Weighted):
    """Looks up integer ids, from `(...)` to `(..., width)`. An id out of range gives NaN."""

    vocabulary: int
    width: int
    kernel_init: Initializer = initializers.variance_scaling(1.0, "fan_in", "normal", -1, 0)

    def __post_init__(self) -> None:
        checked_count("vocabulary", self.vocabulary)
        checked_count("width", self.width)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        table = self._weight(scope, "w", (self.vocabulary, self.width), self.kernel_init)
        return self._cast(table.at[x].get(mode="fill", wrap_negative_indices=False))[0]


class Conv(Weighted):
    """A convolution, from `(..., *space, features)` to `(..., *new_space, width)`.

    `kernel_size` has one entry for each axis of space. A single number means that the input has
    one batch axis, and that all axes between it and the features are space.
    """

    width: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: Padding = "SAME"
    dilation: int | Sequence[int] = 1
    groups: int = 1
    use_bias: bool = True
    kernel_init: Initializer = LECUN_NORMAL
    bias_init: Initializer = initializers.zeros

    def __post_init__(self) -> None:
        if checked_count("width", self.width) % checked_count("groups", self.groups):
            raise ValueError(f"`groups` ({self.groups}) must divide `width` ({self.width}).")

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        window = window_shape("kernel_size", self.kernel_size, x)
        if x.shape[-1] % self.groups:
            raise ValueError(f"`groups` ({self.groups}) must divide the {x.shape[-1]} features.")
        shape = (*window, x.shape[-1] // self.groups, self.width)
        w = self._weight(scope, "w", shape, self.kernel_init)
        if not self.use_bias:
            return self._convolve(*self._cast(x, w))
        x, w, b = self._cast(x, w, self._weight(scope, "b", (self.width,), self.bias_init))
        return self._convolve(x, w) + b

    def _convolve(self, x: jax.Array, w: jax.Array) -> jax.Array:
        rank = w.ndim - 2
        x_axes, w_axes = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=each_axis("strides", self.strides, rank),
            padding=padding_pairs(self.padding, rank),
            rhs_dilation=each_axis("dilation", self.dilation, rank),
            dimension_numbers=lax.ConvDimensionNumbers(x_axes, w_axes, x_axes),
            feature_group_count=self.groups,
        )
        if current_backend() == "cpu":  # it may stand in a loop, where XLA's own form is slow
            convolve = functools.partial(run_with_fast_convolutions, convolve)
        batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
        y = convolve(x.reshape(math.prod(batch), *example), w)
        return y.reshape(*batch, *y.shape[1:])


def window_shape(argument: str, size: int | Sequence[int], x: jax.Array) -> Shape:
    rank = x.ndim - 2 if isinstance(size, int) else len(size)
    if rank < 1 or rank >= x.ndim:
        raise ValueError(
            f"`{argument}` is {size}, which needs an input of shape (batch, *space, features). "
            "For one with no batch axis, give a tuple with one size for each axis of space."
        )
    return each_axis(argument, size, rank)


def each_axis(argument: str, value: int | Sequence[int], rank: int) -> Shape:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    if len(values) != rank:
        raise ValueError(f"`{argument}` must be one number, or {rank} of them, not {value}.")
    return tuple(checked_count(argument, value) for value in values)


def padding_pairs(padding: Padding, rank: int) -> str | list[tuple[int, int]]:
    if isinstance(padding, str):
        return padding.upper()
    return [(padding, padding)] * rank if isinstance(padding, int) else list(padding)
