"""`fit` on the deep-ensembles example beside a hand-written `jit(vmap(scan))`, from cold.

Set ABREAST_TABLE to a data file; otherwise it makes up a table the size of UCI's concrete set.
"""

import os
from pathlib import Path

import jax
import numpy as np
import optax
from jax import lax

import abreast as ab
from benchmarks.timing import check, race, show
from examples import deep_ensembles as example


def plain_network(weights):
    return lambda x: (
        jax.nn.relu(x @ weights["0/w"] + weights["0/b"]) @ weights["2/w"] + weights["2/b"]
    )


def by_hand(stacked, table, rows):
    optimizer, size = optax.adam(example.LEARNING_RATE), example.BATCH_SIZE

    def train(member, rows, key, table):
        def step(carry, batch):
            net, state = carry
            value, gradient = jax.value_and_grad(
                lambda net: example.loss({**member, "net": plain_network(net)}, table[batch], None)
            )(net)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(net, updates), state), value

        def epoch(carry, key):
            order, whole = jax.random.permutation(key, rows), len(rows) // size * size
            carry, losses = lax.scan(step, carry, order[:whole].reshape(-1, size))
            carry, last = step(carry, order[whole:])
            return carry, (losses.sum() * size + last * (len(rows) - whole)) / len(rows)

        start = member["net"].weights, optimizer.init(member["net"].weights)
        (net, _), history = lax.scan(epoch, start, jax.random.split(key, example.EPOCHS))
        return net, history

    keys = jax.random.split(jax.random.key(0), len(rows))
    return jax.jit(jax.vmap(train, (0, 0, 0, None)))(stacked, rows, keys, table)


def cold(fn, *args):
    def run():
        jax.clear_caches()
        return fn(*args)

    return run


def main():
    if path := os.environ.get("ABREAST_TABLE"):
        table = example.read_table(Path(path))
    else:
        table = np.random.default_rng(0).standard_normal((1030, 9), np.float32)
    members, rows, _ = example.set_up(table)
    contenders = {
        "fit": cold(example.train, members, table, rows, False),
        "by hand": cold(by_hand, ab.stack(members), table, rows),
    }
    times = race(contenders, rounds=5, patience=30)
    show("100 networks, 40 epochs, compilation included", times, "s")
    check("fit / by hand", times["fit"] / times["by hand"], at_most=1.2)
