"""Plain JAX networks. Each builder gives `(shapes of one member's weights, input shape, loss)`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def random_arrays(shapes, *leading):
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda shape: jnp.asarray(0.1 * generator.standard_normal((*leading, *shape), np.float32)),
        shapes,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def mlp(widths, batch):
    def loss(layers, x):
        for w, b in layers[:-1]:
            x = jax.nn.relu(x @ w + b)
        return jnp.mean((x @ layers[-1][0] + layers[-1][1]) ** 2)

    return [[(a, b), (b,)] for a, b in itertools.pairwise(widths)], (batch, widths[0]), loss


def lstm(width, batch, steps):
    def loss(weights, xs):
        def step(carry, x):
            h, c = carry
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ weights[0] + weights[1], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((batch, width))
        return jnp.mean(lax.scan(step, (zeros, zeros), xs)[1] ** 2)

    return [(2 * width, 4 * width), (4 * width,)], (steps, batch, width), loss


def convnet(channels, batch, side):
    def loss(kernels, x):
        for kernel in kernels:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
        return jnp.mean(x**2)

    return [(3, 3, channels, channels)] * 2, (batch, side, side, channels), loss
