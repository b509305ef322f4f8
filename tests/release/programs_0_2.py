"""The programs whose checkpoints, blend and pickles release 0.2.0 left in `stored_0_2.zip`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn

X = np.random.default_rng(0).standard_normal((22, 3)).astype(np.float32)
Y = np.sin(X @ np.float32([1, -2, 0.5]))
CONFIGS = [
    {"width": width, "learning_rate": rate} for width in (4, 5) for rate in (0.01, 0.0300001, 0.3)
]


def make(key, *, width):
    return nn.Serial(nn.Dense(width), nn.Tanh(), nn.Dropout(0.1), nn.Dense(1)).init(X, key)


def loss(model, batch, key):
    outputs, model = model.apply(batch[0], key, training=True)
    return jnp.mean((outputs[:, 0] - batch[1]) ** 2), model


def predict(model, batch):
    return model(batch[0])[:, 0]


def error(outputs, data):
    return np.mean((outputs - data[1]) ** 2)


def search(**options):
    """Its checkpoint has done 3 epochs."""
    scoring = {"predict": predict, "metrics": {"error": error}, "monitor": "error", "mode": "min"}
    stopping = {"epochs": 8, "halving": 2, "patience": 2}
    given = {"folds": 2, "batch_size": 4, "progress": False, **scoring, **stopping, **options}
    return ab.search(make, loss, optax.adam, (X, Y), CONFIGS, **given)


def step(state, key, *, rate):
    place = state["place"] + rate * jax.random.normal(key, (2,))
    return {"place": place, "time": state["time"] + 1}, {"distance": jnp.abs(place).sum()}


def iterate(**options):
    """Its checkpoint has done 3 reports."""
    states = [{"place": np.full(2, start, np.float32), "time": np.int32(0)} for start in range(3)]
    given = {"hyper": {"rate": [0.1, 0.2, 0.3]}, "monitor": "distance", "mode": "min", **options}
    return ab.iterate(step, states, steps=20, report_every=4, progress=False, **given)


def fit(**options):
    """On a stream, with a schedule. Its checkpoint has done 3 epochs."""
    members = [make(seed, width=4) for seed in range(2)]
    optimizer = optax.adam(optax.linear_schedule(0.1, 0.01, 10))
    batches = [(X[:8], Y[:8]), (X[8:16], Y[8:16])]
    scoring = {"validation": (X[16:], Y[16:]), "predict": predict, "metrics": {"error": error}}
    given = {"epochs": 5, "monitor": "error", "mode": "min", "progress": False, **options}
    return ab.fit(members, loss, optimizer, batches, **scoring, **given)
