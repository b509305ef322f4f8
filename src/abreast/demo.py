"""Searches 32 unlike networks on handwritten digits, and blends them: `python -m abreast.demo`."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn

CONFIGS, FOLDS, EPOCHS = 32, 3, 36
Batch = tuple[jax.Array, jax.Array]


def draw_configs() -> list[dict[str, float]]:
    generator = np.random.default_rng(0)
    return [
        {
            "width": int(generator.integers(32, 129)),
            "depth": int(generator.integers(1, 3)),
            "dropout": round(generator.uniform(0.05, 0.4), 2),
            "learning_rate": 10 ** generator.uniform(-3, -1.5),
        }
        for _ in range(CONFIGS)
    ]


def make(key: jax.Array, *, width: int, depth: int, dropout: float) -> nn.Model:
    hidden = [[nn.Dense(width), nn.Relu(), nn.Dropout(dropout)] for _ in range(depth)]
    return nn.Serial(hidden, nn.Dense(10)).init(np.zeros((1, 64), np.float32), key)


def loss(model: nn.Model, batch: Batch, key: jax.Array) -> jax.Array:
    logits, _ = model.apply(batch[0], key, training=True)
    targets = optax.smooth_labels(jax.nn.one_hot(batch[1], 10), 0.1)
    losses: jax.Array = optax.softmax_cross_entropy(logits, targets)
    return losses.mean()


def predict(model: nn.Model, batch: Batch) -> jax.Array:
    return jax.nn.softmax(model(batch[0]))


def accuracy(chances: np.ndarray, data: tuple[np.ndarray, np.ndarray]) -> float:
    return float((chances.argmax(-1) == data[1]).mean())


def load_digits() -> list[np.ndarray]:
    """Images to search on, unseen images, and the labels of each."""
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

        x, unseen_x, y, unseen_y = load_digits()
    except ModuleNotFoundError as error:
        message = f'The demo needs {error.name}: install the "abreast[demo]" extra.'
        raise SystemExit(message) from None

    print(f"Searching {CONFIGS} configs on {FOLDS} folds. Compiling comes first.", flush=True)
    started = time.perf_counter()
    found = ab.search(
        make,
        loss,
        optax.adam,
        (x, y),
        draw_configs(),
        epochs=EPOCHS,
        folds=FOLDS,
        halving=2,
        batch_size=64,
        predict=predict,
        metrics={"accuracy": accuracy},
    )
    blend, plan = found.ensemble(), found.run.plan
    score = accuracy(np.asarray(blend.predict((unseen_x, None))), (unseen_x, unseen_y))
    seconds = time.perf_counter() - started

    assert plan is not None
    print(f"\n{found.table(5)}\n")
    print(f"On {len(unseen_y)} images that the search never saw:")
    print(f"  ensemble {score:.1%}, a blend of {len(blend.members)} networks")
    print(f"Trained {plan.members} networks as {plan.programs} programs in {seconds:.1f} s in all.")
    found.run.plot(picture)
    print(f"Learning curves: {picture}")


if __name__ == "__main__":
    main()
