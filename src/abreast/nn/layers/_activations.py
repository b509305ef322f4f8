"""Activation functions as layers."""

import jax

from abreast.nn.core import Layer, Scope


class Relu(Layer):
    """The ReLU activation, `max(x, 0)`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x)


class Elu(Layer):
    """The ELU activation: `x` if it is positive, and otherwise `exp(x) - 1`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.elu(x)


class Selu(Layer):
    """The SELU activation, a scaled ELU that keeps activations normalized.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.selu(x)


class Silu(Layer):
    """The SiLU activation, `x * sigmoid(x)`, which is also called swish.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x)


class Sigmoid(Layer):
    """The logistic activation, `1 / (1 + exp(-x))`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent activation.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.tanh(x)


class Softplus(Layer):
    """The softplus activation, `log(1 + exp(x))`.

    Input:
        An array of any shape.

    Output:
        The same shape.
    """

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        return jax.nn.softplus(x)


class LeakyRelu(Layer):
    """The leaky ReLU activation: `x` if it is positive, and otherwise `negative_slope * x`.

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
    """The GELU activation: `x` times the normal distribution function, or an approximation.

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
    """Turns logits into probabilities along `axis`.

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
    """Turns logits into log-probabilities along `axis`.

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
