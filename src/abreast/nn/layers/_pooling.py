"""Pooling and flattening."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.nn.core import Layer, Scope
from abreast.nn.layers._linear import Padding, along, each_axis, padding_pairs, window_shape
from abreast.support import wide_dtype


class _Pool(Layer):
    window: int | Sequence[int] = 2
    strides: int | Sequence[int] | None = None
    padding: Padding = "VALID"

    def _reduce(self, x: jax.Array, start: float, operation: Callable[..., jax.Array]) -> jax.Array:
        window = window_shape("window", self.window, x)
        strides = each_axis("strides", self.strides or window, len(window))
        padding, batch_axes = padding_pairs(self.padding, len(window)), x.ndim - len(window) - 1
        if not isinstance(padding, str):
            padding = [(0, 0)] * batch_axes + padding + [(0, 0)]
        window, strides = ((1,) * batch_axes + sizes + (1,) for sizes in (window, strides))
        identity = np.array(start, x.dtype)
        return cast(jax.Array, lax.reduce_window(x, identity, operation, window, strides, padding))


class MaxPool(_Pool):
    """Max pooling: takes the maximum over each window of `(..., *space, features)`.

    Args:
        window: its size on each axis of space. A single number means that the input has one batch
            axis, and that all axes between it and the features are space.
        strides: the step between windows, for all axes of space or for each; by default, `window`.
        padding: `"SAME"`, `"VALID"`, a number for both ends of every axis of space, or a pair
            `(before, after)` for each.

    Input:
        `(..., *space, features)`.

    Output:
        `(..., *new_space, features)`, in the input's dtype.

    >>> MaxPool((2,))(jnp.array([[1], [4], [3], [2]])).tolist()
    [[4], [3]]
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        lowest = np.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, np.integer) else -np.inf
        return self._reduce(x, lowest, lax.max)


class AvgPool(_Pool):
    """Average pooling: takes the mean over each window, not counting padding.

    Args:
        window: its size on each axis of space. A single number means that the input has one batch
            axis, and that all axes between it and the features are space.
        strides: the step between windows, for all axes of space or for each; by default, `window`.
        padding: `"SAME"`, `"VALID"`, a number for both ends of every axis of space, or a pair
            `(before, after)` for each.

    Input:
        `(..., *space, features)`.

    Output:
        `(..., *new_space, features)`, in a floating dtype.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        wide = jnp.asarray(x, wide_dtype(x.dtype))
        rank = len(window_shape("window", self.window, x))
        ones = jnp.ones((1, *x.shape[-rank - 1 : -1], 1), wide.dtype)
        mean = self._reduce(wide, 0, lax.add) / along(wide, self._reduce(ones, 0, lax.add)[0])
        return mean.astype(jnp.result_type(x, float))


class Flatten(Layer):
    """Merges all axes after the first `n_axes_to_keep` into one.

    Args:
        n_axes_to_keep: how many leading axes stay as they are.

    Input:
        `(*kept, *rest)`, with at least one axis in `rest`.

    Output:
        `(*kept, prod(rest))`.

    >>> Flatten()(jnp.ones((2, 3, 4))).shape
    (2, 12)
    """

    n_axes_to_keep: int = 1

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        kept = self.n_axes_to_keep
        if kept < 0 or kept >= x.ndim:
            raise ValueError(f"`n_axes_to_keep` is {kept}, which leaves no axis to flatten.")
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))
