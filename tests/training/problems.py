"""A small regression problem for the training tests."""

import jax
import jax.numpy as jnp

import abreast as ab
from tests.helpers import normal

X = normal(0, 23, 3)
DATA = X, X @ normal(1, 3)


def network(seed, width=4):
    return {"w": normal(seed, 3, width), "v": normal(seed + 100, width)}


def loss(member, batch, key):
    x, y = batch
    return jnp.mean((jnp.tanh(x @ member["w"]) @ member["v"] - y) ** 2)


def noisy_loss(member, batch, key):
    x, y = batch
    return loss(member, (x + 0.1 * jax.random.normal(key, x.shape), y), key)


def fit(*args, **kwargs):
    return ab.fit(*args, **{"progress": False, **kwargs})
