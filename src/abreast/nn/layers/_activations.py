"""Activation functions as layers."""

import jax

from abreast.nn.core import Layer, Scope


class Relu(Layer):
    """`max(x, 0)`."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)


class Elu(Layer):
    """`x` if positive, else `exp(x) - 1`."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.elu(x)


class Selu(Layer):
    """The scaled, self-normalizing `Elu`."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.selu(x)


class Silu(Layer):
    """`x * sigmoid(x)`, also called swish."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.tanh(x)


class Softplus(Layer):
    """`log(1 + exp(x))`."""

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.softplus(x)


class LeakyRelu(Layer):
    """`x` if positive, else `negative_slope * x`."""

    negative_slope: float = 0.01

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(x, self.negative_slope)


class Gelu(Layer):
    """`x` times the normal distribution function, or its tanh approximation."""

    approximate: bool = True

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, self.approximate)


class Softmax(Layer):
    """Probabilities along `axis`."""

    axis: int = -1

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x, self.axis)


class LogSoftmax(Layer):
    """Log-probabilities along `axis`."""

    axis: int = -1

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(x, self.axis)
