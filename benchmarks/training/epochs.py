"""`fit` and `iterate` beside hand-written `jit(vmap(scan))`; the cost of patience; peak memory."""

import functools
import statistics

import jax
import numpy as np
import optax
from jax import lax

import abreast as ab
from abreast import nn
from benchmarks.networks import gru, mlp, random_arrays, transformer
from benchmarks.timing import check, in_subprocess, peak_growth, race, resuming, seconds, show
from examples import dqn, ppo

EPOCHS, UPDATES, DQN_STEPS = 8, 20, 4000  # in one timed turn
OPTIMIZER = optax.adam(1e-3)
# Members, their network, and batches an epoch.
ROWS = {
    "100 MLPs 64-128-10": (100, mlp([64, 128, 10], 64), 21),
    "16 MLPs 64-384-384-10": (16, mlp([64, 384, 384, 10], 256), 6),
    "32 GRUs of 64": (32, gru(64, 32, steps=16), 6),
    "16 transformer blocks of 64": (16, transformer(64, 32, tokens=16), 6),
    "100 MLPs 64-128-10 with dropout": (100, mlp([64, 128, 10], 64, dropout=0.1), 21),
}


def by_hand(train, states, *shared, calls=1):
    """Advances donated states by `jit(vmap(train))`, as `resuming` advances a run."""
    train = jax.jit(jax.vmap(train, (0, *[None] * len(shared))), donate_argnums=0)

    def advance():
        nonlocal states
        for _ in range(calls):
            states, report = train(states, *shared)
        return states, report

    jax.block_until_ready(advance())
    return advance


def epoch_race(count, network, batches, patience=8):
    shapes, (batch_size, *example), loss = network
    x = 10 * random_arrays((batches * batch_size, *example))
    weights = random_arrays(shapes, count)

    def epoch(state, x):
        weights, moments, key = state

        def step(carry, inputs):
            (weights, moments), (rows, key) = carry, inputs
            value, gradient = jax.value_and_grad(loss)(weights, x[rows], key)
            updates, moments = OPTIMIZER.update(gradient, moments)
            return (optax.apply_updates(weights, updates), moments), value

        key, order_key, loss_key = jax.random.split(key, 3)
        order = jax.random.permutation(order_key, len(x)).reshape(batches, batch_size)
        inputs = order, jax.random.split(loss_key, batches)
        (weights, moments), losses = lax.scan(step, (weights, moments), inputs)
        return (weights, moments, key), losses.mean()

    members = [jax.tree.map(lambda a, i=i: a[i], weights) for i in range(count)]
    run = ab.fit(members, loss, OPTIMIZER, x, epochs=1, batch_size=batch_size, progress=False)
    states = weights, jax.vmap(OPTIMIZER.init)(weights), jax.random.split(jax.random.key(0), count)
    contenders = {"fit": resuming(run, EPOCHS), "by hand": by_hand(epoch, states, x, calls=EPOCHS)}
    return {name: time / EPOCHS for name, time in race(contenders, patience=patience).items()}


def epochs():
    gains = []
    for name, row in ROWS.items():
        times = epoch_race(*row)
        gains.append(times["by hand"] / times["fit"])
        show(f"An epoch of {name}", times)
        check("by hand / fit", gains[-1], at_least=1.2)
    check("geometric mean", statistics.geometric_mean(gains), at_least=1.6)


def step_race(step, states, hyper, steps, every):
    def train(carry):
        state, key, rate = carry
        key, step_key = jax.random.split(key)
        own = functools.partial(step, learning_rate=rate)
        state, history = lax.scan(own, state, jax.random.split(step_key, steps))
        return (state, key, rate), history

    run = ab.iterate(step, states, steps=every, report_every=every, hyper=hyper, progress=False)
    keys = jax.random.split(jax.random.key(0), len(states))
    contenders = {
        "iterate": resuming(run, steps // every),
        "by hand": by_hand(train, (ab.stack(list(states)), keys, hyper["learning_rate"])),
    }
    return race(contenders, patience=8)


def runs_of(make, rates, seeds=4):
    """The first state of each run, and its hyperparameters."""
    states = ab.Members.create(make, jax.random.split(jax.random.key(0), len(rates) * seeds))
    return states, {"learning_rate": np.repeat(rates, seeds)}


def reinforcement():
    states, hyper = runs_of(functools.partial(ppo.make, width=64), [3e-4, 1e-3, 3e-3, 1e-2])
    times = step_race(ppo.step, states, hyper, UPDATES, every=2)
    show(f"{UPDATES} updates of {len(states)} PPO runs", times)
    check("by hand / iterate", times["by hand"] / times["iterate"], at_least=1.4)


def replay():
    ours = []
    for rows in 50_000, 500_000:
        states, hyper = runs_of(functools.partial(dqn.make, rows=rows), [1e-3, 3e-3])
        times = step_race(dqn.step, states, hyper, DQN_STEPS, dqn.TIME_LIMIT)
        show(f"{DQN_STEPS} steps of {len(states)} DQN runs, with {rows:,} rows each", times)
        check("by hand / iterate", times["by hand"] / times["iterate"], at_least=1.2)
        ours.append(times["iterate"])
    check("the larger buffer / the smaller", ours[1] / ours[0], at_most=1.2)


def sweep(patience):
    """The seconds of a first fit, and the epochs that each member trained."""
    from sklearn.datasets import load_digits

    def loss(model, batch, key):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    def fit():
        runs.append(ab.fit(members, loss, optax.adam, train, patience=patience, **settings))
        return runs[0].members

    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [21 * 64])
    train, validation = ((images[rows] / 16, labels[rows]) for rows in parts)
    net, runs = nn.Serial(nn.Dense(64), nn.Relu(), nn.Dense(10)), []
    keys = jax.random.split(jax.random.key(0), 64)
    members = jax.block_until_ready(ab.Members.create(lambda key: net.init(train[0], key), keys))
    settings = {"epochs": 30, "batch_size": 64, "validation": validation, "progress": False}
    settings["hyper"] = {"learning_rate": np.geomspace(1e-3, 1e-1, len(keys))}
    return seconds(fit), np.isfinite(runs[0].history["loss"]).sum(0).tolist()


def stopping():
    without, within = [], []
    for _ in range(3):
        without.append(in_subprocess(__name__, "sweep", None))
        within.append(in_subprocess(__name__, "sweep", 3))
    (plain, _), (patient, lengths) = min(without), min(within)
    show("A whole fit, compilation included", {"no patience": plain, "patience 3": patient}, "s")
    print(f"  members end after {len(set(lengths))} different numbers of epochs", end=", ")
    print(f"from {min(lengths)} to {max(lengths)}")
    check("with / without", patient / plain, at_most=1)


def held_by_fit():
    """The bytes of the weights, and the most that a fit of them adds to the process."""
    net, x = nn.Serial(nn.Dense(2048), nn.Relu(), nn.Dense(1024)), random_arrays((64, 1024))
    keys = jax.random.split(jax.random.key(0), 32)
    members = jax.block_until_ready(ab.Members.create(lambda key: net.init(x, key), keys))

    def loss(model, x, key):
        return (model(x) ** 2).mean()

    growth = peak_growth(
        lambda: ab.fit(members, loss, OPTIMIZER, x, epochs=3, batch_size=32, progress=False).members
    )
    return sum(leaf.nbytes for leaf in jax.tree.leaves(members)), growth


def memory():
    if jax.default_backend() != "cpu":
        print("Peak memory is measured only on a CPU, where arrays count as resident memory.")
        return
    weights, growth = in_subprocess(__name__, "held_by_fit")
    show("A fit with Adam", {"the caller's weights": weights, "peak growth": growth}, "MiB")
    check("both / the weights", (weights + growth) / weights, at_most=4.5)


def main():
    epochs()
    reinforcement()
    replay()
    stopping()
    memory()
