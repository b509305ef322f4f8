"""Pooling and flattening."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.nn.core import Layer, Scope
from abreast.nn.layers._linear import Padding, each_axis, padding_pairs, window_shape
from abreast.support import wide_dtype


class _Pool(Layer):
    window: int | Sequence[int] = 2
    strides: int | Sequence[int] | None = None
    padding: Padding = "VALID"

    def _reduce(self, x: Any, start: Any, operation: Any) -> Any:
        window = window_shape("window", self.window, x)
        strides = each_axis("strides", self.strides or window, len(window))
        padding, batch = padding_pairs(self.padding, len(window)), x.ndim - len(window) - 1
        if not isinstance(padding, str):
            padding = [*[(0, 0)] * batch, *padding, (0, 0)]
        ones, start = (1,) * batch, np.array(start, x.dtype)
        return lax.reduce_window(
            x, start, operation, (*ones, *window, 1), (*ones, *strides, 1), padding
        )


class MaxPool(_Pool):
    """The maximum over each window of `(..., *space, features)`. `strides` defaults to `window`."""

    def forward(self, scope: Scope, x: Any) -> Any:
        lowest = np.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, np.integer) else -np.inf
        return self._reduce(x, lowest, lax.max)


class AvgPool(_Pool):
    """The mean over each window, not counting padding. `strides` defaults to `window`."""

    def forward(self, scope: Scope, x: Any) -> Any:
        wide = jnp.asarray(x, wide_dtype(x.dtype))
        rank = len(window_shape("window", self.window, x))
        ones = jnp.ones((1, *x.shape[-rank - 1 : -1], 1), wide.dtype)
        mean = self._reduce(wide, 0, lax.add) / self._reduce(ones, 0, lax.add)[0]
        return mean.astype(jnp.result_type(x, float))


class Flatten(Layer):
    """Merges all axes after the first `n_axes_to_keep` into one."""

    n_axes_to_keep: int = 1

    def forward(self, scope: Scope, x: Any) -> Any:
        kept = self.n_axes_to_keep
        if not 0 <= kept < x.ndim:
            raise ValueError(f"`n_axes_to_keep` is {kept}, which leaves no axis to flatten.")
        return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))
