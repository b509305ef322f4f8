"""Small layers that the tests share."""

import jax
import jax.numpy as jnp

from abreast import nn

ONES, ZEROS = jax.nn.initializers.ones, jax.nn.initializers.zeros


class Scale(nn.Layer):
    def forward(self, scope, x):
        return scope.weight("w", (), ONES) * x


class Counter(nn.Layer):
    """Adds how often it has run before."""

    def forward(self, scope, x):
        count = scope.state("count", (), ZEROS, jnp.int32)
        scope.set_state("count", count + 1)
        return x + count


class Noise(nn.Layer):
    def forward(self, scope, x):
        return x + jax.random.normal(scope.rng(), x.shape)


class Sine(nn.Layer):
    """`sin(w * x)`, with its derivative written by hand."""

    def forward(self, scope, x):
        return jnp.sin(scope.weight("w", (), ONES) * x)

    def backward(self, scope, x, y, grad):
        w = scope.weight("w", (), ONES)
        inner = grad * jnp.cos(w * x)
        return inner * w, {"w": (inner * x).sum()}
