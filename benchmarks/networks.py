"""Plain JAX networks. Each builder gives `(shapes of one member's weights, input shape, loss)`.

A loss that takes a key also has its examples on axis 0, and so suits `fit`.
"""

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


def mlp(widths, batch, dropout=0):
    def loss(layers, x, key=None):
        for i, (w, b) in enumerate(layers[:-1]):
            x = jax.nn.relu(x @ w + b)
            if dropout:
                kept = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - dropout, x.shape)
                x = jnp.where(kept, x / (1 - dropout), 0)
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


def gru(width, batch, steps):
    def loss(weights, xs, key=None):
        from_input, from_state, bias = weights

        def step(h, x):
            (r, z, n), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h @ from_state, 3, -1)
            r, z = jax.nn.sigmoid(r + hr), jax.nn.sigmoid(z + hz)
            return z * h + (1 - z) * jnp.tanh(n + r * hn), None

        inputs = xs.swapaxes(0, 1) @ from_input + bias
        return jnp.mean(lax.scan(step, jnp.zeros((len(xs), width)), inputs)[0] ** 2)

    return [(width, 3 * width), (width, 3 * width), (3 * width,)], (batch, steps, width), loss


def transformer(width, batch, tokens, heads=4):
    def loss(weights, x, key=None):
        into_heads, out_of_heads, up, down = weights
        projected = (jax.nn.standardize(x) @ into_heads).reshape(len(x), tokens, 3 * heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(projected, 3, 2))
        x += attended.reshape(x.shape) @ out_of_heads
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return jnp.mean(x**2)

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return shapes, (batch, tokens, width), loss


def convnet(channels, batch, side):
    def loss(kernels, x):
        for kernel in kernels:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
        return jnp.mean(x**2)

    return [(3, 3, channels, channels)] * 2, (batch, side, side, channels), loss
