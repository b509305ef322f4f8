"""The members of one kind, as they train together on the devices."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import Options, RepeatedMap
from abreast.training._learner import Common, Given, Learner, Progress
from abreast.trees import (
    Kind,
    PyTree,
    from_host,
    member_devices,
    member_sharding,
    to_host,
    with_auto_axes,
)


class Rows(NamedTuple):
    """All arrays that have one row for each member. `best` is weights and state, if it is kept."""

    progress: Progress
    given: Given
    best: PyTree


def everywhere(mesh: Any) -> Any:
    return None if mesh is None else jax.NamedSharding(with_auto_axes(mesh), jax.P())


class Cohort:
    """Keeps the members that still train on the devices, and parks the others on the host."""

    def __init__(self, learner: Learner, given: Given, keeps_best: bool, options: Options) -> None:
        kind, self._mesh = learner.kind, options.mesh
        self.learner, self.members = learner, np.array(kind.members)
        self.train_map = RepeatedMap(learner.epoch, options)
        self._validate_map = RepeatedMap(learner.validate, options)
        self.shared = learner.pick("shared", kind.arrays)
        if self._mesh is not None:
            whole = everywhere(self._mesh)
            self.shared = jax.tree.map(lambda x: from_host(to_host(x), x, whole), self.shared)
        self._parked: Rows | None = None
        self._select(np.arange(len(self.members)))

        own = learner.pick("weight", kind.arrays), learner.pick("state", kind.arrays), given
        weights, state, given = own if self._mesh is None else jax.tree.map(self._spread, own)
        start = jax.vmap(learner.start, axis_size=len(self._rows))
        progress = jax.jit(start, out_shardings=self._sharding)(weights, state, given.hyper)
        self.rows = Rows(progress, given, progress[:2] if keeps_best else None)

    @property
    def running(self) -> np.ndarray:
        """The members on the devices."""
        return np.asarray(self.members[self._rows[: self._count]])

    def train(self, data: PyTree, epoch: int, first: int) -> np.ndarray:
        """Trains on `data`, and returns the mean loss of each running member."""
        progress, loss = self.train_map(self.rows[:2], self.common(data, epoch, first))
        self.rows = self.rows._replace(progress=progress)
        return to_host(loss)[: self._count]

    def validate(self, data: PyTree, epoch: int, first: int) -> np.ndarray:
        loss = self._validate_map(self.rows[:2], self.common(data, epoch, first))
        return to_host(loss)[: self._count]

    def common(self, data: PyTree, epoch: int, first: int) -> Common:
        return Common(self.shared, data, np.uint32(epoch), np.uint32(first))

    def failed(self) -> np.ndarray:
        return to_host(self.rows.progress.failed)[: self._count]

    def judge(self, is_best: np.ndarray, is_stopped: np.ndarray) -> None:
        """Keeps some members' weights as their best, and freezes others. Masks span the fit."""
        is_best, is_stopped = (
            from_host(mask[self.members[self._rows]], mask, self._sharding)
            for mask in (is_best, is_stopped)
        )
        progress, given, best = self.rows
        frozen = progress._replace(failed=progress.failed | is_stopped)
        self.rows = Rows(frozen, given, _where(is_best, progress[:2], best))

    def shed(self, is_active: np.ndarray) -> None:
        """Parks stopped members once they are half, so that few sizes are ever compiled."""
        count = is_active[self.running].sum()
        if count and 2 * self._padded(count) <= len(self._rows):
            self.load(self.to_host(), is_active)

    def to_host(self) -> Rows:
        """The rows of all members, as NumPy arrays that must not be changed in place."""
        current: Rows = jax.tree.map(lambda x: to_host(x)[: self._count], self.rows)
        if self._count == len(self.members):
            return current

        def merged(parked: np.ndarray, running: np.ndarray) -> np.ndarray:
            whole = parked.copy()
            whole[self._rows[: self._count]] = running
            return whole

        return Rows(*jax.tree.map(merged, self._parked, current))

    def load(self, rows: Rows, is_active: np.ndarray) -> None:
        """Takes the rows of all members, and puts at least the active ones on the devices."""
        active = np.flatnonzero(is_active[self.members])
        is_few = 0 < 2 * len(active) <= len(self.members)
        self._parked = rows if is_few else None
        self._select(active if is_few else np.arange(len(self.members)))
        self.rows = jax.tree.map(
            lambda x, like: from_host(x[self._rows], like, self._sharding), rows, self.rows
        )

    def as_kind(self, best: bool) -> Kind:
        rows = self.rows
        is_local = self._mesh is None or not self._mesh.is_multi_process
        arrays = (*(rows.best if best else rows.progress[:2]), rows.given.frozen)
        if not is_local or not len(self._rows) == self._count == len(self.members):
            host = self.to_host()
            values = (*(host.best if best else host.progress[:2]), host.given.frozen)
            mesh = self._mesh if is_local else None
            sharding = None if mesh is None else member_sharding(mesh, len(self.members))
            arrays = jax.tree.map(lambda x, like: from_host(x, like, sharding), values, arrays)
        shared = self.learner.pick("shared", self.learner.kind.arrays)
        ordered = tuple(self.learner.ordered(*arrays, shared))
        return dataclasses.replace(self.learner.kind, arrays=ordered)

    def _padded(self, count: int) -> int:
        return count + -count % member_devices(self._mesh)

    def _select(self, rows: np.ndarray) -> None:
        self._count = len(rows)
        self._rows = np.pad(rows, (0, self._padded(len(rows)) - len(rows)), "edge")
        self._sharding = (
            None if self._mesh is None else member_sharding(self._mesh, len(self._rows))
        )

    def _spread(self, array: Any) -> Any:
        is_placed = (
            len(array) == len(self._rows) and getattr(array, "sharding", 0) == self._sharding
        )
        return array if is_placed else from_host(to_host(array)[self._rows], array, self._sharding)


@jax.jit
def _where(mask: Any, new: PyTree, old: PyTree) -> PyTree:
    def pick(a: Any, b: Any) -> Any:
        return jnp.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(pick, new, old)
