"""Small problems for the training tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from tests.helpers import normal

X = normal(0, 23, 3)
DATA = X, X @ normal(1, 3)
ADAM = optax.adam(0.05)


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


BATCHES = [jax.tree.map(lambda x, i=i: np.asarray(x[i : i + 10]), DATA) for i in (0, 10, 20)]
ITEMS = [network(i) for i in range(3)]


class Batches:
    def __iter__(self):
        yield from BATCHES


def walk(goals, **settings):
    """Each member walks up by 1 an epoch, and is scored by its distance from its goal."""
    return fit(
        [{"w": jnp.zeros(()), "goal": jnp.array(goal)} for goal in goals],
        lambda member, batch, key: -member["w"],
        lambda step: optax.sgd(step),
        np.zeros(1),
        hyper={"step": [1.0] * len(goals)},
        validation=np.zeros(1),
        validation_loss=lambda member, batch, key: abs(member["w"] - member["goal"]),
        **settings,
    )
