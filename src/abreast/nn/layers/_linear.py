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

from abreast.nn.core import Initializer, Layer, Scope
from abreast.programs import hardware_of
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
    """A fully connected layer, which computes `x @ w + b`.

    Args:
        width: the features of the output. Those of the input are found by `init`.
        use_bias: whether to add `b`.
        kernel_init: makes `w`; by default, LeCun normal.
        bias_init: makes `b`.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `(..., features)`.

    Output:
        `(..., width)`.

    Weights:
        w: `(features, width)`.
        b: `(width,)`, with `use_bias`.

    >>> model = Dense(3).init(jnp.ones((8, 5)))
    >>> model.weights["w"].shape, model(jnp.ones((8, 5))).shape
    ((5, 3), (8, 3))
    """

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
        return x @ w + along(x, b)


class Embedding(Weighted):
    """Looks up integer ids, from `(...)` to `(..., width)`. An id out of range gives NaN.

    Args:
        vocabulary: the number of ids. They count from 0, so a negative one is out of range.
        width: the features of each.
        kernel_init: makes `w`; by default, normal with variance `1 / width`.
        dtype: of the output; by default, that of `w`.
        weight_dtype: in which `w` is stored.

    Input:
        Integers of any shape, `(...)`.

    Output:
        `(..., width)`.

    Weights:
        w: `(vocabulary, width)`.

    >>> Embedding(100, 4).output_signature(jnp.array([[7, 0, 99]])).shape
    (1, 3, 4)
    """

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

    Args:
        width: the features of the output.
        kernel_size: the window's size on each axis of space. A single number means that the input
            has one batch axis, and that all axes between it and the features are space.
        strides: the step between windows: one number, or one for each axis of space.
        padding: `"SAME"`, `"VALID"`, a number for both ends of every axis of space, or a pair
            `(before, after)` for each.
        dilation: the step between the entries of a window, given as `strides` is.
        groups: how many separate convolutions share out the features. It must divide those of the
            input, and `width`.
        use_bias: whether to add `b`.
        kernel_init: makes `w`; by default, LeCun normal.
        bias_init: makes `b`.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `(..., *space, features)`.

    Output:
        `(..., *new_space, width)`. With `"SAME"`, `new_space` is `space / strides`, rounded up.

    Weights:
        w: `(*kernel_size, features // groups, width)`.
        b: `(width,)`, with `use_bias`.

    >>> Conv(16, 3, strides=2).output_signature(jnp.ones((1, 28, 28, 3))).shape
    (1, 14, 14, 16)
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
        return self._convolve(x, w) + along(x, b)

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
        if hardware_of([x, w]).is_cpu:  # it may stand in a loop, where XLA's own form is slow
            convolve = functools.partial(run_with_fast_convolutions, convolve)
        batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
        y = convolve(x.reshape(math.prod(batch), *example), w)
        return y.reshape(*batch, *y.shape[1:])


def along(x: jax.Array, features: jax.Array) -> jax.Array:
    """`features` with leading axes to match those of `x`, as users may forbid rank promotion."""
    return lax.broadcast_to_rank(features, x.ndim)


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
