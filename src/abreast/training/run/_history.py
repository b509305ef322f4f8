"""The host's record of how far a run has come, and of how each member is doing."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from abreast.training.state import Goal

_SPARE_ENTRIES = 1 << 22  # 32 MB for each name in the history


@dataclasses.dataclass
class History:
    """Arrays have an entry, or a column, for each member, except `ends`.

    A run's length is counted in its own unit: epochs for `fit`, and steps for `iterate`, where an
    epoch is the steps of one report.

    Attributes:
        values: for each name, a row for each epoch, and rows of NaN for planned ones.
        ends: the units done at the end of each epoch.
        totals: for the epoch under way, a row for each reported number, summed over `weights`.
        scored: the epoch whose values describe the member's result, or -1.
        waited: epochs since its best score.
        is_best: whether its arrays are its best, and not yet copied there.
        paused: whether it sits out this part of the run.
        lag: the units that it has sat out.
        lengths: the units in the complete epochs that it has taken part in.
        since: the epoch in which it took its place, which is 0 unless it replaced another.
        changes: for each change of a member's hyperparameters, a row of `epoch` and the member.
        former_hyper: for each hyperparameter, its value before each of those changes.
        epoch: how many epochs are complete.
        batch: how many batches of a stream the next one has had.
        kept: other arrays that must outlast a resume, of any names, shapes and dtypes.
    """

    values: dict[str, np.ndarray]
    ends: np.ndarray
    totals: np.ndarray
    weights: np.ndarray
    scored: np.ndarray
    waited: np.ndarray
    lag: np.ndarray
    lengths: np.ndarray
    since: np.ndarray
    changes: np.ndarray
    is_best: np.ndarray
    failed: np.ndarray
    stopped: np.ndarray
    paused: np.ndarray
    epoch: int = 0
    batch: int = 0
    former_hyper: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    kept: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def empty(cls, members: int, reported: Sequence[str], measured: Sequence[str]) -> "History":
        """`reported` names what steps give, and `measured` what is found after an epoch."""
        return cls(
            values={name: np.zeros((0, members)) for name in (*reported, *measured)},
            ends=np.zeros(0, int),
            totals=np.zeros((len(reported), members)),
            weights=np.zeros(members),
            scored=np.full(members, -1),
            waited=np.zeros(members, int),
            lag=np.zeros(members, int),
            lengths=np.zeros(members, int),
            since=np.zeros(members, int),
            changes=np.zeros((0, 2), int),
            is_best=np.ones(members, bool),
            failed=np.zeros(members, bool),
            stopped=np.zeros(members, bool),
            paused=np.zeros(members, bool),
        )

    @property
    def is_active(self) -> np.ndarray:
        return np.asarray(~(self.failed | self.stopped | self.paused))

    @property
    def done(self) -> int:
        """The units in the complete epochs."""
        return int(self.ends[self.epoch - 1]) if self.epoch else 0

    @property
    def length(self) -> int:
        """The units in the next epoch."""
        return int(self.ends[self.epoch]) - self.done

    def plan(self, total: int, every: int) -> None:
        """Makes room for epochs of `every` units, until `total` are done.

        A very long run gets only some of its room at a time, since its members may all stop early.
        """
        stop = min(total, self.done + every * max(self._spare_epochs, self.epoch))
        ends = np.minimum(np.arange(self.done, stop, every) + every, total)
        self.ends = np.concatenate([self.ends[: self.epoch], ends])
        room = np.full((len(ends), len(self.failed)), np.nan)
        self.values = {
            name: np.concatenate([rows[: self.epoch], room]) for name, rows in self.values.items()
        }

    def finish(self, total: int, every: int) -> None:
        """Leaves a row for each planned epoch; or none beyond the last, if very many are unused."""
        is_long = total - self.done > every * self._spare_epochs
        self.plan(self.done if is_long else total, every)

    def count_lengths(self) -> None:
        """Sets `lengths` for a save that lacks them."""
        self.lengths = lengths_in(self.values, self.ends[: self.epoch], len(self.failed))

    def note_hyper(self, member: int, former: Mapping[str, np.ndarray]) -> None:
        """Records the hyperparameters that a member has had until this epoch."""
        self.changes = np.concatenate([self.changes, [[self.epoch, member]]])
        for name, value in former.items():
            earlier = self.former_hyper.get(name, value[None][:0])
            self.former_hyper[name] = np.concatenate([earlier, value[None]])

    def add(self, members: np.ndarray, totals: np.ndarray) -> None:
        """Takes a row for each of `members`: the sums of what it reports, then their weight."""
        self.totals[:, members] += totals[:, :-1].T
        self.weights[members] += totals[:, -1]

    def close_epoch(self, measured: Mapping[str, np.ndarray], goal: Goal) -> None:
        """Records the epoch, and stops the members that have run out of patience."""
        sums = self.totals / np.where(self.weights, self.weights, np.nan)
        means, is_active = dict(zip(self.values, sums, strict=False)), self.is_active
        for name, values in {**means, **measured}.items():
            self.values[name][self.epoch] = np.where(is_active, values, np.nan)
        self.lengths[is_active] += self.length
        if goal.monitor is None or goal.patience is None:
            self.scored[is_active] = self.epoch
            self.scored[self.failed] = -1
        else:
            self._judge(goal, self.values[goal.monitor][self.epoch], goal.patience)
        self.lag[self.paused] += self.length
        self.totals[:], self.weights[:] = 0, 0
        self.epoch, self.batch = self.epoch + 1, 0

    def scores(self, name: str) -> np.ndarray:
        """Each member's value in its scored epoch."""
        members, scores = np.flatnonzero(self.scored >= 0), np.full(len(self.scored), np.nan)
        scores[members] = self.values[name][self.scored[members], members]
        return scores

    def best_scores(self, goal: Goal) -> np.ndarray:
        """Each member's best so far, with the sign that makes lower better; infinity for none."""
        return np.where(self.scored < 0, np.inf, goal.sign * self.scores(str(goal.monitor)))

    def last_reports(self, name: str, preferred: str | None = None) -> np.ndarray:
        """Each scored member's last value that is not NaN, or NaN if it has none.

        Where it has one in the last epoch in which `preferred` has one, it is that.
        """
        rows, scores = self.values[name][: self.epoch], np.full(len(self.scored), np.nan)
        is_own = (np.arange(self.epoch)[:, None] >= self.since) & (self.scored >= 0)
        for each in (name, preferred or name):
            has_value = is_own & ~np.isnan(self.values[each][: self.epoch])
            if (members := np.flatnonzero(has_value.any(0))).size:
                values = rows[self.epoch - 1 - has_value[::-1, members].argmax(0), members]
                scores[members] = np.where(np.isnan(values), scores[members], values)
        return scores

    @property
    def _spare_epochs(self) -> int:
        return max(1, _SPARE_ENTRIES // len(self.failed))

    def _judge(self, goal: Goal, scores: np.ndarray, patience: int) -> None:
        best = self.best_scores(goal)
        improved, _, self.waited = goal.judge(scores, self.is_active, best, self.waited)
        self.scored[improved] = self.epoch
        # A member that has never had a finite score has no better weights than its latest.
        self.is_best |= improved | (self.scored < 0)
        self.stopped |= self.is_active & (self.waited >= patience)


def lengths_in(history: Mapping[str, np.ndarray], ends: np.ndarray, members: int) -> np.ndarray:
    """The units in the epochs for which each member has a value. Release 0.2 kept no count."""
    has_run = np.zeros((len(ends), members), bool)
    for rows in history.values():
        has_run |= ~np.isnan(rows[: len(ends)])
    return np.asarray(np.diff(ends, prepend=0) @ has_run)
