"""Shapes, init and a training step for residual MLP blocks, beside Haiku and plain JAX."""

import haiku as hk
import jax
import jax.numpy as jnp

import abreast as ab
from abreast import nn
from benchmarks.networks import random_arrays
from benchmarks.timing import check, compiled, in_subprocess, race, seconds, show

WIDTH, BLOCKS = 64, 200
SHAPE = 32, WIDTH


def ours(blocks):
    return nn.Serial(
        [nn.Residual(nn.Dense(WIDTH), nn.Relu(), nn.Dense(WIDTH)) for _ in range(blocks)]
    )


def in_haiku(x):
    for _ in range(BLOCKS):
        x = x + hk.Linear(WIDTH)(jax.nn.relu(hk.Linear(WIDTH)(x)))
    return x


def in_plain_jax(weights, x):
    for i in range(BLOCKS):
        hidden = jax.nn.relu(x @ weights[f"{i}/0/w"] + weights[f"{i}/0/b"])
        x = x + (hidden @ weights[f"{i}/2/w"] + weights[f"{i}/2/b"])
    return x


def first_call(task):
    """Seconds in a new process, building the layers included."""
    x, key = jnp.ones(SHAPE), jax.random.key(0)
    tasks = {
        "shapes": lambda: ab.fast_eval_shape(ours(BLOCKS).init, x, key),
        "Haiku shapes": lambda: hk.experimental.fast_eval_shape(
            hk.transform(in_haiku).init, key, x
        ),
        "init": lambda: ours(BLOCKS).init(x, key),
        "Haiku init": lambda: hk.transform(in_haiku).init(key, x),
        "init, 2,000 blocks": lambda: ours(10 * BLOCKS).init(x, key),
    }
    return seconds(tasks[task])


def training_step(forward):
    def step(weights, x):
        gradient = jax.grad(lambda weights: jnp.mean(forward(weights, x) ** 2))(weights)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradient)

    return step


def main():
    tasks = ["shapes", "Haiku shapes", "init", "Haiku init", "init, 2,000 blocks"]
    rounds = [[in_subprocess(__name__, "first_call", task) for task in tasks] for _ in range(5)]
    times = dict(zip(tasks, map(min, *rounds), strict=True))
    show("200 residual blocks, from cold", times)
    check("shapes, Haiku / ours", times["Haiku shapes"] / times["shapes"], at_least=10)
    check("init, Haiku / ours", times["Haiku init"] / times["init"], at_least=2)
    check("init, 2,000 blocks / 200", times["init, 2,000 blocks"] / times["init"], at_most=11)

    x = random_arrays(SHAPE)
    model = jax.tree.map(lambda w: w / 4, ours(BLOCKS).init(x))
    steps = {
        "layers": compiled(training_step(nn.Model.__call__), model, x)[0],
        "plain JAX": compiled(training_step(in_plain_jax), model.weights, x)[0],
    }
    times = race(steps, rounds=40)
    show("  training step", times)
    check("layers / plain JAX", times["layers"] / times["plain JAX"], at_most=1.05)
