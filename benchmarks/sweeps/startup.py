"""What one more config adds to a search's start, in the CPU time of the thread that runs Python."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn
from benchmarks.timing import check, in_subprocess, show

ROUNDS = 2
X = np.random.default_rng(0).standard_normal((256, 16)).astype(np.float32)
DATA, HELD_OUT = (X[:192], X[:192, 0]), (X[192:], X[192:, 0])
SETTINGS = {"epochs": 2, "batch_size": 64, "validation": HELD_OUT, "progress": False}


def layers():
    def make(key, *, width=32, dropout=0.1):
        net = nn.Serial(nn.Dense(width), nn.Relu(), nn.Dropout(dropout), nn.Dense(1))
        return net.init(X[:1], key)

    return make, lambda model, x, key, training: model.apply(x, key, training=training)[0]


def nnx():
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self, key, *, width=32, dropout=0.1):
            rngs = nnx.Rngs(key)
            self.hidden, self.last = (
                nnx.Linear(16, width, rngs=rngs),
                nnx.Linear(width, 1, rngs=rngs),
            )
            self.dropout = nnx.Dropout(dropout)

        def __call__(self, x, key, training):
            hidden = jax.nn.relu(self.hidden(x))
            return self.last(self.dropout(hidden, deterministic=not training, rngs=key))

    return Network, Network.__call__


def loss_for(apply):
    def loss(model, batch, key, training=True, *, penalty):
        outputs = apply(model, batch[0], key, training)[:, 0]
        return jnp.mean((outputs - batch[1]) ** 2) + penalty * jnp.mean(outputs**2)

    return loss


def draw_configs(count, varied):
    spread = functools.partial(np.geomspace, num=count)
    columns = {
        "learning_rate": spread(1e-4, 1e-2),
        "weight_decay": spread(1e-5, 1e-1),
        "penalty": spread(1e-4, 1e-1),
        "width": np.arange(count) + 17,
        "dropout": spread(0.05, 0.5),
    }
    usual = {"learning_rate": 1e-3, "penalty": 0.0}
    return [usual | {name: columns[name][i] for name in varied} for i in range(count)]


def search(framework, count, varied):
    """The seconds of CPU in this thread, and those that pass."""
    make, apply = globals()[framework]()
    started = np.array([time.thread_time(), time.perf_counter()])
    ab.search(make, loss_for(apply), optax.adamw, DATA, draw_configs(count, varied), **SETTINGS)
    return ([time.thread_time(), time.perf_counter()] - started).tolist()


def fit_with_hyper(count):
    (make, apply), started = layers(), time.perf_counter()
    members = ab.Members.create(make, jax.random.split(jax.random.key(0), count))
    loss = functools.partial(loss_for(apply), penalty=0.0)
    hyper = {"learning_rate": np.geomspace(1e-4, 1e-2, count)}
    ab.fit(members, loss, optax.adamw, DATA, hyper=hyper, **SETTINGS)
    return time.perf_counter() - started


def one_more(framework, varied, few, many):
    """In milliseconds."""
    run = functools.partial(in_subprocess, __name__, "search", framework)
    turns = [[run(count, varied)[0] for count in (few, many)] for _ in range(ROUNDS)]
    return 1e3 * np.diff(np.min(turns, axis=0)).item() / (many - few)


def main():
    for framework in "layers", "nnx":
        print(f"One more config, with {framework} (ms)")
        floats = one_more(framework, ["learning_rate", "weight_decay", "penalty"], 8, 1008)
        check("other floats of the loss and the optimizer", floats, at_most=5)
        check(
            "another width and dropout",
            one_more(framework, ["width", "dropout"], 8, 48),
            at_most=50,
        )
    turns = [
        (
            in_subprocess(__name__, "search", "layers", 2000, ["learning_rate"])[1],
            in_subprocess(__name__, "fit_with_hyper", 2000),
        )
        for _ in range(ROUNDS)
    ]
    ours, with_hyper = np.min(turns, axis=0)
    show("2,000 learning rates", {"search": ours, "fit with hyper": with_hyper}, "s")
    check("search / fit", ours / with_hyper, at_most=1.5)
