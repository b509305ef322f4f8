"""Rounds of `ab.search` on digits, driven by Optuna's ask and tell, and logged to TensorBoard.

Each round trains a batch of trials at once. Later rounds find their programs compiled. It needs
the `demo` extra, `optuna` and `tensorboardX`; see the curves with `tensorboard --logdir runs`.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import numpy as np
import optax
import optuna
from sklearn.datasets import load_digits
from tensorboardX import SummaryWriter

import abreast as ab
from abreast import nn

FOLDS = 3
SPACE = {
    "width": optuna.distributions.IntDistribution(16, 128, log=True),
    "dropout": optuna.distributions.FloatDistribution(0.02, 0.5),
    "learning_rate": optuna.distributions.FloatDistribution(3e-4, 3e-2, log=True),
    "weight_decay": optuna.distributions.FloatDistribution(1e-4, 1, log=True),
}


def make(key, *, width, dropout):
    net = nn.Serial(nn.Dense(width), nn.Relu(), nn.Dropout(dropout), nn.Dense(10))
    return net.init(np.zeros((1, 64), np.float32), key)


def loss(model, batch, key):
    logits, _ = model.apply(batch[0], key, training=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def validation_loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def log(writer, trials, epoch):
    """A curve for each trial: the mean over its folds, which are neighbours among the members."""
    for name, rows in epoch.history.items():
        for trial, value in zip(trials, rows[-1].reshape(len(trials), FOLDS).mean(1), strict=True):
            if np.isfinite(value):
                writer.add_scalar(f"{name}/trial_{trial.number}", value, epoch.number)


def count_compiles():
    """A list that gains the seconds of each compile from now on."""
    seconds = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seconds.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return seconds


def run_round(study, data, writer, count, epochs):
    trials = [study.ask(SPACE) for _ in range(count)]
    found = ab.search(
        make,
        loss,
        optax.adamw,
        data,
        [trial.params for trial in trials],
        epochs=epochs,
        folds=FOLDS,
        batch_size=64,
        validation_loss=validation_loss,
        callback=functools.partial(log, writer, trials),
        progress=False,
    )
    for index, trial in enumerate(trials):
        if index in found.failed:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            study.tell(trial, found.scores[index])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=12, help="in each round")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--logdir", type=Path, default="runs")
    given = parser.parse_args()
    if min(given.rounds, given.trials, given.epochs) < 1:
        parser.error("--rounds, --trials and --epochs must be at least 1")

    images, labels = load_digits(return_X_y=True)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # Without the liar, the trials of a round would crowd around one point.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
    compiles = count_compiles()
    with SummaryWriter(str(given.logdir)) as writer:
        for number in range(given.rounds):
            started = time.perf_counter()
            compiles.clear()
            run_round(study, (images / 16, labels), writer, given.trials, given.epochs)
            print(
                f"Round {number}: best loss {study.best_value:.4f}, {len(compiles)} compiles "
                f"({sum(compiles):.1f} s), {time.perf_counter() - started:.1f} s in all"
            )
    print(study.best_params)


if __name__ == "__main__":
    main()
