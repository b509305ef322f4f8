"""A linear problem whose right answers NumPy can give."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

X, V = np.random.default_rng(1).standard_normal((2, 12, 3)).astype(np.float32)
W = np.float32([0.5, -1, 2])
Y, HELD_OUT = X @ W, (V, V @ W + np.arange(12, dtype=np.float32) / 4)
SGD, STILL = optax.sgd(0.1), optax.sgd(0.0)


def predict(member, batch):
    return batch[0] @ member["w"]


def mse(member, batch, key):
    return jnp.mean((predict(member, batch) - batch[1]) ** 2)


def error(outputs, data):
    return np.mean((outputs - data[1]) ** 2)


def after_one_step(loss, member, data, key=None):
    return jax.tree.map(lambda w, g: w - 0.1 * g, member, jax.grad(loss)(member, data, key))
