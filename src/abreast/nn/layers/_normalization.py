"""Normalization over the last axis or the batch, and dropout. Statistics are float32 or wider."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import initializers

from abreast.nn.core import Layer, Scope
from abreast.nn.layers._linear import Weighted, along
from abreast.support import wide_dtype


class _Norm(Weighted):
    use_scale = use_bias = False  # unless a subclass makes a field of it

    def _normalized(self, scope: Scope, wide: jax.Array) -> jax.Array:
        raise NotImplementedError

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        y, shape = self._normalized(scope, jnp.asarray(x, wide_dtype(x.dtype))), x.shape[-1:]
        scale = self._weight(scope, "scale", shape, initializers.ones) if self.use_scale else None
        bias = self._weight(scope, "bias", shape, initializers.zeros) if self.use_bias else None
        y = y if scale is None else y * along(y, scale)
        y = y if bias is None else y + along(y, bias)
        weights = (w for w in (scale, bias) if w is not None)
        return y.astype(self.dtype or jnp.result_type(x, float, *weights))


class LayerNorm(_Norm):
    """Layer normalization over the last axis, followed by a learned scale and bias.

    Args:
        epsilon: added to the variance, under the root.
        use_scale: whether to multiply by `scale`.
        use_bias: whether to add `bias`.
        dtype: of the output; by default, the floating type that the input and the weights promote
            to. Statistics are float32 or wider, whatever it is.
        weight_dtype: in which the weights are stored.

    Input:
        `(..., features)`.

    Output:
        The same shape.

    Weights:
        scale: `(features,)`, at first ones, with `use_scale`.
        bias: `(features,)`, at first zeros, with `use_bias`.

    >>> x = jnp.array([10.0, 30.0])
    >>> LayerNorm().init(x)(x).round().tolist()
    [-1.0, 1.0]
    """

    epsilon: float = 1e-6
    use_scale: bool = True
    use_bias: bool = True

    def _normalized(self, scope: Scope, wide: jax.Array) -> jax.Array:
        centered = wide - wide.mean(-1, keepdims=True)
        return centered * lax.rsqrt(jnp.square(centered).mean(-1, keepdims=True) + self.epsilon)


class RMSNorm(_Norm):
    """RMS normalization over the last axis, followed by a learned scale.

    Args:
        epsilon: added to the mean square, under the root.
        use_scale: whether to multiply by `scale`.
        dtype: of the output; by default, the floating type that the input and the weights promote
            to. Statistics are float32 or wider, whatever it is.
        weight_dtype: in which the weights are stored.

    Input:
        `(..., features)`.

    Output:
        The same shape.

    Weights:
        scale: `(features,)`, at first ones, with `use_scale`.
    """

    epsilon: float = 1e-6
    use_scale: bool = True

    def _normalized(self, scope: Scope, wide: jax.Array) -> jax.Array:
        return wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)


class BatchNorm(_Norm):
    """Batch normalization over all axes but the last. Inference uses running statistics.

    Args:
        momentum: the share of the old running value that each call in training keeps.
        epsilon: added to the variance, under the root.
        use_scale: whether to multiply by `scale`.
        use_bias: whether to add `bias`.
        axis_name: a mapped axis over which the statistics of a batch are averaged too.
        dtype: of the output; by default, the floating type that the input and the weights promote
            to. Statistics are float32 or wider, whatever it is.
        weight_dtype: in which the weights are stored.

    Input:
        `(..., features)`.

    Output:
        The same shape.

    Weights:
        scale: `(features,)`, at first ones, with `use_scale`.
        bias: `(features,)`, at first zeros, with `use_bias`.

    State:
        mean: `(features,)`, at first zeros.
        variance: `(features,)`, at first ones. It follows the biased variance of the batches.

    >>> x = jnp.array([[1.0], [3.0]])
    >>> _, model = BatchNorm(momentum=0.5).init(x).apply(x, training=True)
    >>> model.state["mean"].tolist()
    [1.0]
    """

    momentum: float = 0.99
    epsilon: float = 1e-5
    use_scale: bool = True
    use_bias: bool = True
    axis_name: Hashable | None = None

    def _normalized(self, scope: Scope, wide: jax.Array) -> jax.Array:
        mean = scope.state("mean", wide.shape[-1:], initializers.zeros, wide.dtype)
        variance = scope.state("variance", wide.shape[-1:], initializers.ones, wide.dtype)
        if scope.is_training_for("BatchNorm"):
            old_mean, old_variance, kept = mean, variance, self.momentum
            mean = self._batch_mean(wide)
            variance = self._batch_mean(jnp.square(wide - along(wide, mean)))
            for name, old, new in (("mean", old_mean, mean), ("variance", old_variance, variance)):
                scope.set_state(name, kept * old + (1 - kept) * lax.stop_gradient(new))
        return (wide - along(wide, mean)) * along(wide, lax.rsqrt(variance + self.epsilon))

    def _batch_mean(self, x: jax.Array) -> jax.Array:
        mean = x.mean(range(x.ndim - 1))
        return mean if self.axis_name is None else lax.pmean(mean, self.axis_name)


class Dropout(Layer):
    """Sets a random share of its input to zero in training, and scales up the rest.

    Args:
        rate: the chance that an entry is zeroed: at least 0, and below 1.
        shared_axes: along which entries are kept or zeroed together.

    Input:
        An array of any shape. In training, a `rate` above 0 needs an `rng`.

    Output:
        The same shape. What is kept is divided by `1 - rate`. Outside training, the input itself.

    >>> y = Dropout(0.5)(jnp.ones(100), rng=0, training=True)
    >>> sorted(set(y.tolist()))
    [0.0, 2.0]
    """

    rate: float
    shared_axes: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_rate("rate", self.rate)

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        if self.rate == 0 or not scope.is_training_for("Dropout"):
            return x
        key = scope.rng()
        if scope.shapes_only:
            return jnp.asarray(x, jnp.result_type(x, float))
        shape = list(x.shape)
        for axis in self.shared_axes:
            shape[axis] = 1
        return drop(key, self.rate, x, shape)


def safe_to_batch(key: jax.Array) -> jax.Array:
    """A threefry key made from `key`. Under `vmap`, other generators draw by the whole batch."""
    if key.dtype == jax.random.key_dtype("threefry2x32"):
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def check_rate(argument: str, rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"`{argument}` must be at least 0 and below 1, not {rate}.")


def drop(key: jax.Array, rate: float, x: jax.Array, mask_shape: Sequence[int]) -> jax.Array:
    kept, shape = 1 - float(rate), tuple(mask_shape)
    if jax.enable_x64.value:
        is_kept = jax.random.bernoulli(key, kept, shape)
    else:  # the same draws, from the top 23 bits, but quicker to trace and to run
        highest = np.uint32((math.ceil(float(np.float32(kept)) * 2**23) << 9) - 1)
        is_kept = jax.lax.le(jax.random.bits(key, shape, np.uint32), highest)
    return jnp.where(is_kept, jnp.asarray(x) / kept, 0)
