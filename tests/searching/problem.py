"""A small search, with all that differs between its configs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from tests.fuzz.packs import poisoned
from tests.training.problems import DATA

X, Y = DATA = tuple(map(np.asarray, DATA))
ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
CONFIGS = [
    {"width": 4, "activation": "tanh", "learning_rate": 0.05, "noise": 0.1, "batch_size": 6},
    {"width": 7, "activation": "relu", "learning_rate": 0.15, "noise": 0.3, "batch_size": 4},
    {"width": 4, "activation": "tanh", "learning_rate": 0.2, "noise": 0.1},
]


def make(key, *, width, activation="tanh"):
    w, v = jnp.split(jax.random.normal(key, (4, width)), [3])
    return {"w": w, "v": v[0], "activation": activation}


def predict(member, batch):
    return ACTIVATIONS[member["activation"]](batch[0] @ member["w"]) @ member["v"]


def loss(member, batch, key, *, noise=0.0):
    x, y = batch
    return jnp.mean((predict(member, (x + noise * jax.random.normal(key, x.shape),)) - y) ** 2)


def error(outputs, data):
    return np.mean((outputs - data[1]) ** 2)


BY_ERROR = {"predict": predict, "metrics": {"error": error}, "monitor": "error"}


def search(configs=CONFIGS, make=make, loss=loss, optimizer=optax.adam, data=DATA, **options):
    with poisoned():
        return ab.search(make, loss, optimizer, data, configs, **{"progress": False, **options})


@functools.cache
def found():
    return search(epochs=2, folds=2, seeds=2, **BY_ERROR)


def line(starts, rates=None, **options):
    """Each member is a number that SGD moves towards 0, by its rate's share at each epoch."""
    rates = rates or [0.5] * len(starts)
    pairs = zip(starts, rates, strict=True)
    return search(
        [{"start": start, "learning_rate": rate} for start, rate in pairs],
        lambda key, *, start: {"w": np.float32(start)},
        lambda member, batch, key: jnp.mean((member["w"] - batch) ** 2) / 2,
        optax.sgd,
        np.zeros(4, np.float32),
        **({"folds": 2} if "validation" not in options else {}),
        **options,
    )
