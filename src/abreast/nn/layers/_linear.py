"""Dense, embedding and convolution layers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers

from abreast.mapping import current_backend
from abreast.nn.core import Initializer, Layer, Scope
from abreast.programs.passes import run_with_fast_convolutions
from abreast.support import checked_count

LECUN_NORMAL: Initializer = initializers.lecun_normal()
Padding = str | int | Sequence[tuple[int, int]]


class Weighted(Layer):
    """A layer with weights stored as `weight_dtype`, that computes in `dtype`.

    With no `dtype`, it computes in the type that its input and its weights promote to.
    """

    dtype: Any = dataclasses.field(default=None, kw_only=True)
    weight_dtype: Any = dataclasses.field(default=jnp.float32, kw_only=True)

    def _weight(self, scope: Scope, name: str, shape: Sequence[int], init: Initializer) -> Any:
        return scope.weight(name, shape, init, self.weight_dtype)

    def _cast(self, *arrays: Any) -> list[Any]:
        """None stays None."""
        dtype = self.dtype or jnp.result_type(*(x for x in arrays if x is not None))
        return [x if x is None else jnp.asarray(x, dtype) for x in arrays]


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

    def forward(self, scope: Scope, x: Any) -> Any:
        w = self._weight(scope, "w", (x.shape[-1], self.width), self.kernel_init)
        b = self._weight(scope, "b", (self.width,), self.bias_init) if self.use_bias else None
        x, w, b = self._cast(x, w, b)
        return x @ w if b is None else x @ w + b


class Embedding(Weighted):
    """Looks up integer ids, from `(...)` to `(..., width)`. An id out of range gives NaN."""

    vocabulary: int
    width: int
    kernel_init: Initializer = initializers.variance_scaling(1.0, "fan_in", "normal", -1, 0)

    def __post_init__(self) -> None:
        checked_count("vocabulary", self.vocabulary)
        checked_count("width", self.width)

    def forward(self, scope: Scope, x: Any) -> Any:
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

    def forward(self, scope: Scope, x: Any) -> Any:
        window = window_shape("kernel_size", self.kernel_size, x)
        rank = len(window)
        if x.shape[-1] % self.groups:
            raise ValueError(f"`groups` ({self.groups}) must divide the {x.shape[-1]} features.")
        shape = (*window, x.shape[-1] // self.groups, self.width)
        w = self._weight(scope, "w", shape, self.kernel_init)
        b = self._weight(scope, "b", (self.width,), self.bias_init) if self.use_bias else None
        x, w, b = self._cast(x, w, b)

        channels_last = (0, rank + 1, *range(1, rank + 1))
        layout = lax.ConvDimensionNumbers(
            channels_last, (rank + 1, rank, *range(rank)), channels_last
        )
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=each_axis("strides", self.strides, rank),
            padding=padding_pairs(self.padding, rank),
            rhs_dilation=each_axis("dilation", self.dilation, rank),
            dimension_numbers=layout,
            feature_group_count=self.groups,
        )
        if current_backend() == "cpu":  # it may stand in a loop, where XLA's own form is slow
            convolve = functools.partial(run_with_fast_convolutions, convolve)
        batch = x.shape[: -rank - 1]
        y = convolve(x.reshape(math.prod(batch), *x.shape[-rank - 1 :]), w)
        y = y.reshape(*batch, *y.shape[1:])
        return y if b is None else y + b


def window_shape(argument: str, size: int | Sequence[int], x: jax.Array) -> tuple[int, ...]:
    rank = x.ndim - 2 if isinstance(size, int) else len(size)
    if not 1 <= rank < x.ndim:
        raise ValueError(
            f"`{argument}` is {size}, which needs an input of shape (batch, *space, features). "
            "For one with no batch axis, give a tuple with one size for each axis of space."
        )
    return each_axis(argument, size, rank)


def each_axis(argument: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    if len(values) != rank:
        raise ValueError(f"`{argument}` must be one number, or {rank} of them, not {value}.")
    return tuple(checked_count(argument, value) for value in values)


def padding_pairs(padding: Padding, rank: int) -> Any:
    if isinstance(padding, str):
        return padding.upper()
    return [(padding, padding)] * rank if isinstance(padding, int) else list(padding)
