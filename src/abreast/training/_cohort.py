"""The members of one kind, as they train together."""

import dataclasses

import jax
import numpy as np

from abreast.mapping import Options, RepeatedMap
from abreast.training._learner import Given, Learner, Progress
from abreast.trees import Kind, PyTree, take_rows


class Cohort:
    def __init__(
        self, learner: Learner, keys: jax.Array, rows: np.ndarray | None, options: Options
    ) -> None:
        kind = learner.kind
        self.learner, self.members = learner, list(kind.members)
        self.shared = learner.pick("shared", kind.arrays)
        self.given = Given(
            learner.pick("frozen", kind.arrays),
            take_rows(keys, kind.members),
            learner.optimizers.rows(kind.members),
            None if rows is None else jax.device_put(rows[self.members]),
        )
        start = jax.jit(jax.vmap(learner.start, axis_size=len(self.members)))
        self.progress: Progress = start(
            learner.pick("weight", kind.arrays),
            learner.pick("state", kind.arrays),
            self.given.hyper,
        )
        self.epoch = RepeatedMap(learner.epoch, options)

    def train(self, data: PyTree, number: int) -> np.ndarray:
        """Runs one epoch, and returns each member's mean loss."""
        common = self.shared, data, np.uint32(number)
        self.progress, loss = self.epoch((self.progress, self.given), common)
        return np.asarray(loss)

    def trained(self) -> Kind:
        parts = self.progress.weights, self.progress.state, self.given.frozen, self.shared
        return dataclasses.replace(self.learner.kind, arrays=tuple(self.learner.ordered(*parts)))
