"""Successive halving: which configs go on.

All of it follows from the history, so a search that resumes from a checkpoint decides the same.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from abreast.training import Epoch, Run
from abreast.training.state import Goal


class Standings(NamedTuple):
    """For each config, whether a member of it has failed, and the cuts that it has not passed."""

    has_failed: np.ndarray
    cuts: np.ndarray


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """Compares configs, each of which has equally many members in a row.

    Attributes:
        epochs: those of a search, or the reports of a sweep.
        factor: one in that many configs passes a cut. With None, there are no cuts.
        keeps_best: whether a member's score is its best so far, and not its last.
        report_every: for a sweep, the steps in a report.
    """

    configs: int
    epochs: int
    factor: int | None
    keeps_best: bool = False
    report_every: int | None = None

    @property
    def rungs(self) -> list[int]:
        """The numbers of epochs after which configs are cut."""
        if self.factor is None:
            return []
        rungs = {math.ceil(self.epochs / self.factor**power) for power in (2, 1)}
        return sorted(rungs - {self.epochs})

    @property
    def share_run(self) -> float:
        """That of the epochs which a config runs, on average."""
        stages = np.diff([0, *self.rungs, self.epochs]).tolist()
        return float(sum(n / (self.factor or 1) ** i for i, n in enumerate(stages)) / self.epochs)

    def stop_losers(self, epoch: Epoch, members_a_config: int) -> None:
        """Stops the configs that are cut, and the other members of one that has failed."""
        is_out = np.zeros(self.configs, bool)
        is_out[np.array(epoch.failed, int) // members_a_config] = True
        if epoch.number + 1 in self.rungs:  # only a cut needs the history, which is costly to read
            is_out |= self.standings(epoch, epoch.lengths).cuts > 0
        if is_out.any():
            epoch.stop(np.repeat(is_out, members_a_config))

    def standings(self, run: Run | Epoch, lengths: np.ndarray) -> Standings:
        """After all epochs of its history."""
        history, sign = run.history, Goal(run.monitor, run.mode).sign
        badness = sign * history[str(run.monitor)]
        if self.report_every is None:
            has_run = has_value = ~np.isnan(history["loss"])
        else:
            has_run = np.arange(len(badness))[:, None] * self.report_every < lengths
            has_value = ~np.isnan(badness)
        has_failed = np.isin(np.arange(len(lengths)), run.failed)
        is_failed = (has_failed & ~has_run).reshape(len(has_run), self.configs, -1).any(2)
        cuts, going = np.zeros(self.configs, int), np.arange(self.configs)
        for rung in self.rungs:
            if not has_run[rung - 1 : rung].any():
                break
            assert self.factor is not None
            scores = self._scores(badness[:rung], has_value[:rung])
            order = np.argsort(np.where(is_failed[rung - 1], np.nan, scores)[going], stable=True)
            kept = going[order[: math.ceil(len(going) / self.factor)]]
            # One that has had nothing to report, as when no episode has ended, cannot be judged.
            is_judged = has_value[:rung].any(0).reshape(self.configs, -1).all(1)
            going = np.union1d(kept, going[~(is_judged | is_failed[rung - 1])[going]])
            cuts[np.setdiff1d(np.arange(self.configs), going)] += 1
        return Standings(has_failed.reshape(self.configs, -1).any(1), cuts)

    def _scores(self, badness: np.ndarray, has_value: np.ndarray) -> np.ndarray:
        """Each config's after those epochs, with the sign that makes lower better."""
        if self.keeps_best:
            scores = np.fmin.reduce(badness)
        else:
            scores = badness[has_value.cumsum(0).argmax(0), np.arange(badness.shape[1])]
        means = scores.reshape(self.configs, -1).mean(1)
        return np.asarray(np.where(np.isfinite(means), means, np.nan))
