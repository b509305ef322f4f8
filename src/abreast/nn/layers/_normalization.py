"""Normalization over the last axis or the batch, and dropout. Statistics are float32 or wider."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import initializers

from abreast.nn.core import Layer, Scope
from abreast.nn.layers._linear import Weighted
from abreast.support import wide_dtype


class _Norm(Weighted):
    def _rescaled(self, scope: Scope, x: Any, y: Any, use_scale: bool, use_bias: bool) -> Any:
        scale = self._weight(scope, "scale", x.shape[-1:], initializers.ones) if use_scale else None
        bias = self._weight(scope, "bias", x.shape[-1:], initializers.zeros) if use_bias else None
        y = y if scale is None else y * scale
        y = y if bias is None else y + bias
        weights = (w for w in (scale, bias) if w is not None)
        return y.astype(self.dtype or jnp.result_type(x, float, *weights))


class LayerNorm(_Norm):
    """Zero mean and unit variance over the last axis, then a learned scale and bias."""

    epsilon: float = 1e-6
    use_scale: bool = True
    use_bias: bool = True

    def forward(self, scope: Scope, x: Any) -> Any:
        wide = jnp.asarray(x, wide_dtype(x.dtype))
        centered = wide - wide.mean(-1, keepdims=True)
        y = centered * lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + self.epsilon)
        return self._rescaled(scope, x, y, self.use_scale, self.use_bias)


class RMSNorm(_Norm):
    """Unit root mean square over the last axis, then a learned scale."""

    epsilon: float = 1e-6
    use_scale: bool = True

    def forward(self, scope: Scope, x: Any) -> Any:
        wide = jnp.asarray(x, wide_dtype(x.dtype))
        y = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return self._rescaled(scope, x, y, self.use_scale, use_bias=False)


class BatchNorm(_Norm):
    """Normalizes over all axes but the last: by the batch in training, by running means after.

    `momentum` is the share of the old running value that is kept. With `axis_name`, statistics are
    also averaged over that mapped axis.
    """

    momentum: float = 0.99
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True
    axis_name: Hashable | None = None

    def forward(self, scope: Scope, x: Any) -> Any:
        wide = jnp.asarray(x, wide_dtype(x.dtype))
        mean = scope.state("mean", x.shape[-1:], initializers.zeros, wide.dtype)
        variance = scope.state("variance", x.shape[-1:], initializers.ones, wide.dtype)
        if scope.is_training_for("BatchNorm"):
            running = {"mean": mean, "variance": variance}
            mean = self._batch_mean(wide)
            variance = self._batch_mean(jnp.square(wide - mean))
            for (name, old), new in zip(running.items(), (mean, variance), strict=True):
                kept = self.momentum
                scope.set_state(name, kept * old + (1 - kept) * lax.stop_gradient(new))
        y = (wide - mean) * lax.rsqrt(variance + self.epsilon)
        return self._rescaled(scope, x, y, self.use_scale, self.use_bias)

    def _batch_mean(self, x: Any) -> Any:
        mean = x.mean(range(x.ndim - 1))
        return mean if self.axis_name is None else lax.pmean(mean, self.axis_name)


class Dropout(Layer):
    """In training, zeroes a share `rate` and scales up the rest. One mask spans `shared_axes`."""

    rate: float
    shared_axes: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_rate("rate", self.rate)

    def forward(self, scope: Scope, x: Any) -> Any:
        if self.rate == 0 or not scope.is_training_for("Dropout"):
            return x
        key = scope.rng()
        if scope.shapes_only:
            return jnp.asarray(x, jnp.result_type(x, float))
        shape = list(x.shape)
        for axis in self.shared_axes:
            shape[axis] = 1
        return drop(key, self.rate, x, shape)


def check_rate(argument: str, rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"`{argument}` must be at least 0 and below 1, not {rate}.")


def drop(key: jax.Array, rate: float, x: Any, mask_shape: Sequence[int]) -> Any:
    kept = 1 - float(rate)
    return jnp.where(jax.random.bernoulli(key, kept, tuple(mask_shape)), jnp.asarray(x) / kept, 0)
