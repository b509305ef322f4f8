"""Trains 64 networks at once on handwritten digits: `python -m abreast.demo`."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn

RATES = np.geomspace(3e-4, 4e-2, 8)
SEEDS = 8
EPOCHS = 40
NETWORK = nn.Serial(nn.Dense(64), nn.Relu(), nn.Dense(10))


def loss(model: nn.Model, batch: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
    images, labels = batch
    losses: jax.Array = optax.softmax_cross_entropy_with_integer_labels(model(images), labels)
    return losses.mean()


def accuracy(logits: np.ndarray, data: tuple[np.ndarray, np.ndarray]) -> float:
    return float((logits.argmax(-1) == data[1]).mean())


def load_digits() -> list[np.ndarray]:
    """Training images, held-out images, training labels and held-out labels."""
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    split = model_selection.train_test_split
    return list(split(images / 16, labels, test_size=0.25, stratify=labels, random_state=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default="learning_curves.png", help="where to save")
    picture = parser.parse_args().picture
    try:
        import matplotlib  # noqa: F401  (so that its absence shows before the training, not after)

        train_x, test_x, train_y, test_y = load_digits()
    except ModuleNotFoundError as error:
        message = f'The demo needs {error.name}: install the "abreast[demo]" extra.'
        raise SystemExit(message) from None

    started = time.perf_counter()
    keys = jax.random.split(jax.random.key(0), len(RATES) * SEEDS)
    members = ab.Members.create(lambda key: NETWORK.init(train_x[:1], key), keys)
    run = ab.fit(
        members,
        loss,
        optax.adam,
        (train_x, train_y),
        epochs=EPOCHS,
        batch_size=64,
        hyper={"learning_rate": np.repeat(RATES, SEEDS)},
        validation=(test_x, test_y),
        predict=lambda model, batch: model(batch[0]),
        metrics={"accuracy": accuracy},
        monitor="accuracy",
        mode="max",
    )
    chances = np.asarray(jax.nn.softmax(run.members(test_x)))
    seconds = time.perf_counter() - started

    print(f"\nlearning rate  held-out accuracy (mean and spread of {SEEDS} seeds)")
    for rate, row in zip(RATES, run.scores.reshape(len(RATES), SEEDS), strict=True):
        print(f"{rate:13.2g}  {row.mean():.1%} +- {row.std():.1%}")
    print(f"{'ensemble':>13}  {(chances.mean(0).argmax(-1) == test_y).mean():.1%}\n")
    print(run.plan)
    run.plot(picture)
    print(f"\nTrained {len(members)} networks in {seconds:.1f} s, compilation included.")
    print(f"Learning curves: {picture}")


if __name__ == "__main__":
    main()
