"""Activation functions as layers."""

import jax

from abreast.nn.core import Layer, Scope


class Relu(Layer):
    """`max(x, 0)`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)


class Elu(Layer):
    """`x` if positive, else `exp(x) - 1`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.elu(x)


class Selu(Layer):
    """The scaled, self-normalizing `Elu`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.selu(x)


class Silu(Layer):
    """`x * sigmoid(x)`, also called swish.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.tanh(x)


class Softplus(Layer):
    """`log(1 + exp(x))`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.softplus(x)


class LeakyRelu(Layer):
    """`x` if positive, else `negative_slope * x`.

    Args:
        negative_slope: the slope below zero.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    negative_slope: float = 0.01

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(x, self.negative_slope)


class Gelu(Layer):
    """`x` times the normal distribution function, or its tanh approximation.

    Args:
        approximate: whether to use the tanh approximation.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    approximate: bool = True

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, self.approximate)


class Softmax(Layer):
    """Probabilities along `axis`.

    Args:
        axis: along which they sum to 1.

    Input:
        An array of logits.

    Output:
        The same shape.
    """

    axis: int = -1

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(x, self.axis)


class LogSoftmax(Layer):
    """Log-probabilities along `axis`.

    Args:
        axis: along which their exponentials sum to 1.

    Input:
        An array of logits.

    Output:
        The same shape.
    """

    axis: int = -1

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(x, self.axis)
