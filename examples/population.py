"""Population-based training: poor members copy good ones, and perturb their learning rates."""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import abreast as ab
from abreast import nn

MEMBERS = 16


def loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def error_rate(model, batch, key):
    return (model(batch[0]).argmax(-1) != batch[1]).mean()


def exploit_and_explore(epoch):
    if epoch.number % 4 != 2:
        return
    generator = np.random.default_rng(epoch.number)  # so that a resumed run draws the same
    ranking, rates = np.argsort(epoch.history["validation"][-1]), epoch.hyper["learning_rate"]
    for good, poor in zip(ranking[: MEMBERS // 4], ranking[::-1], strict=False):
        rate = rates[good] * generator.choice([0.5, 2])
        epoch.replace(poor, source=good, hyper={"learning_rate": rate})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=24)
    epochs = parser.parse_args().epochs
    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [1400])
    train, validation = ((images[rows] / 16, labels[rows]) for rows in parts)
    net = nn.Serial(nn.Dense(32), nn.Relu(), nn.Dense(10))
    keys = jax.random.split(jax.random.key(0), MEMBERS)
    run = ab.fit(
        ab.Members.create(lambda key: net.init(train[0], key), keys),
        loss,
        optax.adam,
        train,
        epochs=epochs,
        batch_size=100,
        hyper={"learning_rate": np.geomspace(1e-6, 1e-3, MEMBERS)},  # all too low
        validation=validation,
        validation_loss=error_rate,
        callback=exploit_and_explore,
    )
    print(run.table(5))
    print(f"median error {np.median(run.scores):.3f}")


if __name__ == "__main__":
    main()
