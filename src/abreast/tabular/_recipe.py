"""The one recipe for all tables: a search over networks, and a blend of their snapshots."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import abreast as ab
from abreast.tabular import _network
from abreast.tabular._encoder import Encoder, Inputs
from abreast.tabular._folds import Fold
from abreast.tabular._network import Member
from abreast.tabular._objective import Objective

# For each setting, its values in the first two configs, which suit a smooth target and a rough one;
# and the range from which the others are drawn, on a log scale.
_SPACE = {
    "frequency": ([0.3, 1.5], (0.1, 4.0)),
    "dropout": ([0.1, 0.08], (0.02, 0.3)),
    "learning_rate": ([0.014, 0.01], (0.003, 0.02)),
    "weight_decay": ([0.15, 0.1], (0.03, 0.4)),
    "sparsity": ([0.006, 0.003], (5e-4, 2e-2)),
}
_SNAPSHOTS, _PICKS = 8, 16
_FIRST_STEPS = 16  # before these, no network is worth a snapshot
_MOST_STEPS_AN_EPOCH = 64
_LEAST_GAIN = 0.004  # the share of its error by which a config must improve, to count as learning
_FLOPS = 1e11  # of a small machine. It sizes the plan for a time limit, which a clock then keeps.


class Examples(NamedTuple):
    inputs: Inputs
    targets: np.ndarray
    weights: np.ndarray


class Budget(NamedTuple):
    """What the user allows. `started` is by `time.monotonic`."""

    configs: int
    steps: int | None
    seconds: float | None
    started: float


class Trained(NamedTuple):
    """The networks of a blend, stacked, with the share of each.

    Attributes:
        error: the blend's mean error on held-out rows.
        squared_error: its mean squared error there, for a regression.
    """

    networks: dict[str, np.ndarray]
    shares: np.ndarray
    error: float
    squared_error: float
    leaderboard: dict[str, list[float]]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """An epoch is a pass over the rows, or a part of one in a large table."""

    configs: int
    batch_size: int
    steps_an_epoch: int
    epochs: int

    @classmethod
    def of(cls, folds: Sequence[Fold], matrices: int, budget: Budget) -> "Schedule":
        """`matrices` counts the numbers in a network's matrices."""
        sizes = [len(training) for training, _ in folds]
        rows = max(sizes)
        usual = 128 if rows < 2000 else 256 if rows < 10_000 else 512 if rows < 200_000 else 1024
        batch_size = min(usual, *sizes)
        each = min(rows // batch_size, _MOST_STEPS_AN_EPOCH)
        most = 4000 if len(folds) == 1 else 800 if batch_size <= 256 else 520  # it bounds the time
        usual = min(max(260, 160 + rows // 6), most)
        steps = budget.steps or max(usual, 4 * rows // batch_size)
        each, configs = min(each, steps), budget.configs
        if budget.seconds is not None:  # a few configs that get somewhere beat many that do not
            step_seconds = matrices * (6 * batch_size + 18 * _network.WIDTH) / _FLOPS
            needed = len(folds) * min(steps, max(100, 4 * each)) * step_seconds
            configs = max(1, int(min(configs, budget.seconds / needed)))
        return cls(configs, batch_size, each, steps // each)

    @property
    def snapshots(self) -> list[int]:
        """The epochs of the snapshots. They thin out, since a network changes less and less."""
        first = min(math.ceil(_FIRST_STEPS / self.steps_an_epoch), self.epochs)
        epochs = np.geomspace(first, self.epochs, _SNAPSHOTS, endpoint=False)
        return sorted({round(epoch) for epoch in epochs.tolist()})


def train(
    examples: Examples,
    encoder: Encoder,
    objective: Objective,
    folds: Sequence[Fold],
    budget: Budget,
    generator: np.random.Generator,
    progress: bool,
) -> Trained:
    # So that a held-out error is a weighted mean, even if the rows of some weights only train.
    scale = float(np.mean([examples.weights[held_out].mean() for _, held_out in folds]))

    def loss(
        member: Member,
        batch: Examples,
        key: jax.Array,
        *,
        dropout: float,
        sparsity: float,
        step: jax.Array,
    ) -> tuple[jax.Array, Member]:
        outputs = _network.forward(member["latest"], batch.inputs, key, dropout)
        losses = objective.losses(outputs, jnp.asarray(batch.targets))
        penalty = sparsity * _network.penalty(member["latest"])
        return jnp.mean(batch.weights * losses) + penalty, _network.averaged(member, step)

    def predict(member: Member, batch: Examples) -> jax.Array:
        outputs = _network.forward(member["average"], batch.inputs)
        return objective.held_out(outputs, jnp.asarray(batch.targets))

    def validation_loss(member: Member, batch: Examples, key: jax.Array) -> jax.Array:
        errors = objective.errors(predict(member, batch), jnp.asarray(batch.targets), jnp)
        return jnp.mean(batch.weights * errors) / scale

    def error(held_out: np.ndarray, data: Examples) -> float:
        return float(np.mean(data.weights * objective.errors(held_out, data.targets, np))) / scale

    def squared_error(held_out: np.ndarray, data: Examples) -> float:
        return float(np.mean(data.weights * (held_out - data.targets) ** 2)) / scale

    shapes = _network.shapes_for(encoder, len(objective.start))
    matrices = sum(math.prod(shape) for name, shape in shapes.items() if "matrix" in name)
    schedule = Schedule.of(folds, matrices, budget)
    longest = max(len(training) for training, _ in folds)
    is_cut = schedule.steps_an_epoch < longest // schedule.batch_size
    found = ab.search(
        functools.partial(_network.make, encoder=encoder, start=np.array(objective.start)),
        loss,
        _network.optimizer,
        examples,
        _drawn_configs(schedule.configs, generator),
        epochs=schedule.epochs,
        # With `steps_per_epoch`, only folds of one length share a program.
        folds=[(np.resize(rows, longest) if is_cut else rows, held) for rows, held in folds],
        batch_size=schedule.batch_size,
        drop_last=True,
        steps_per_epoch=schedule.steps_an_epoch if is_cut else None,
        rng=int(generator.integers(2**31)),
        validation_loss=validation_loss,
        validation_batch_size=1024,
        predict=predict,
        snapshots=schedule.snapshots,
        callback=_Stopping(schedule, folds, budget),
        progress=progress,
    )
    blend = found.ensemble(_PICKS, monitor=error)
    # Folds in time differ in size, and a network that has seen more rows deserves more say.
    shares = blend.weights * np.resize([len(rows) for rows, _ in folds], len(blend.weights))
    networks = jax.device_get(ab.map(lambda member: member["average"], blend.members))
    board = _leaderboard(found, blend, objective, schedule)
    is_squared = objective.name != "poisson_deviance"
    squared = blend if is_squared else found.ensemble(2, monitor=squared_error)
    return Trained(networks, shares / shares.sum(), blend.score, squared.score, board)


def _drawn_configs(count: int, generator: np.random.Generator) -> list[dict[str, float]]:
    """Two fixed configs, and then a Latin hypercube, so that even a few span each range."""
    columns = {}
    for name, (firsts, (low, high)) in _SPACE.items():
        drawn = max(count - len(firsts), 1)
        places = (generator.permutation(drawn) + generator.random(drawn)) / drawn
        columns[name] = firsts + (low * (high / low) ** places).tolist()
    return [
        {"seed": i, "value_gain": 0.0 if i % 2 else 0.5} | {n: x[i] for n, x in columns.items()}
        for i in range(count)
    ]


class _Stopping:
    """The callback that stops the configs which overfit, and all of them when time is up."""

    def __init__(self, schedule: Schedule, folds: Sequence[Fold], budget: Budget) -> None:
        self._schedule, self._folds = schedule, len(folds)
        # What picking the blend will take: each pick tries every snapshot, for three blends.
        each_try = 5e-5 * len(folds) + 5e-9 * sum(len(held_out) for _, held_out in folds)
        picking = 3 * _PICKS * schedule.configs * _SNAPSHOTS * each_try
        self._deadline = budget.started + (budget.seconds or math.inf) - picking
        self._last_time: float | None = None

    def __call__(self, epoch: ab.Epoch) -> None:
        now, done = time.monotonic(), epoch.number + 1
        if now + (now - (self._last_time or now)) > self._deadline:
            epoch.stop()
        self._last_time = now
        # A network that is past its best still adds to a blend, so it gets twice as long.
        curves = _curves(epoch.history, self._schedule.configs)
        best = (curves <= (1 + _LEAST_GAIN) * curves.min(0)).argmax(0) + 1
        is_over = (done - 2 * best) * self._schedule.steps_an_epoch >= 2 * _FIRST_STEPS
        epoch.stop(np.repeat(is_over, self._folds))


def _curves(history: dict[str, np.ndarray], configs: int) -> np.ndarray:
    """The held-out error after each epoch, by config. It is infinite once that has stopped."""
    errors = history["validation"]
    means: np.ndarray = errors.reshape(len(errors), configs, -1).mean(2)
    return np.where(np.isnan(means), np.inf, means)


def _leaderboard(
    found: ab.Search, blend: ab.Blend, objective: Objective, schedule: Schedule
) -> dict[str, list[float]]:
    curves = _curves(found.run.history, schedule.configs)
    picked = [config["seed"] for config in blend.configs]
    columns = {
        "config": np.arange(schedule.configs),
        objective.name: objective.reported(curves.min(0)),
        "steps": (curves.argmin(0) + 1) * schedule.steps_an_epoch,
        "weight": np.bincount(picked, blend.weights, schedule.configs),
        **{name: np.array([c[name] for c in found.configs]) for name in (*_SPACE, "value_gain")},
    }
    order = np.argsort(curves.min(0), stable=True)
    return {name: values[order].tolist() for name, values in columns.items()}
