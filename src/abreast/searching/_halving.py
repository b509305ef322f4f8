"""Which configs go on, and how they rank.

All of it follows from the history, so a search that resumes from a checkpoint decides the same.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from abreast.training import Epoch
from abreast.training.state import Goal


class Standings(NamedTuple):
    """For each config, whether a member of it has failed, and the cuts that it has not passed."""

    has_failed: np.ndarray
    cuts: np.ndarray


@dataclasses.dataclass(frozen=True)
class Referee:
    """Compares configs, each of which has equally many members in a row."""

    configs: int
    goal: Goal
    epochs: int
    halving: int | None

    @property
    def rungs(self) -> list[int]:
        """The numbers of epochs after which configs are cut."""
        if self.halving is None:
            return []
        rungs = {math.ceil(self.epochs / self.halving**power) for power in (2, 1)}
        return sorted(rungs - {self.epochs})

    @property
    def share_run(self) -> float:
        """That of the epochs which a config runs, on average."""
        stages = np.diff([0, *self.rungs, self.epochs])
        return (
            float(stages @ (self.halving or 1.0) ** -np.arange(len(stages), dtype=float))
            / self.epochs
        )

    def stop_losers(self, epoch: Epoch, members_a_config: int) -> None:
        """Stops the configs that are cut, and the other members of one that has failed."""
        is_out = np.zeros(self.configs, bool)
        is_out[np.array(epoch.failed, int) // members_a_config] = True
        if epoch.number + 1 in self.rungs:  # only a cut needs the history, which is costly to read
            is_out |= self.standings(epoch.history, epoch.failed).cuts > 0
        if is_out.any():
            epoch.stop(np.repeat(is_out, members_a_config))

    def standings(self, history: Mapping[str, np.ndarray], failed: Sequence[int]) -> Standings:
        """After all epochs of `history`. `failed` lists members."""
        has_run = ~np.isnan(history["loss"])
        has_failed = ~has_run & np.isin(np.arange(has_run.shape[1]), failed)
        is_failed = has_failed.reshape(len(has_run), self.configs, -1).any(2)
        cuts, going = np.zeros(self.configs, int), np.arange(self.configs)
        for rung in self.rungs:
            if not has_run[rung - 1 : rung].any():
                break
            assert self.halving is not None
            badness = self._badness(history, rung, is_failed[rung - 1])
            order = np.argsort(badness[going], stable=True)
            going = np.sort(going[order[: math.ceil(len(going) / self.halving)]])
            cuts[np.setdiff1d(np.arange(self.configs), going)] += 1
        return Standings(is_failed[-1], cuts)

    def ranking(self, scores: np.ndarray, cuts: np.ndarray) -> list[int]:
        """The configs, from the best. Those with no score come last."""
        return list(map(int, np.lexsort([self.goal.sign * scores, cuts, np.isnan(scores)])))

    def _badness(
        self, history: Mapping[str, np.ndarray], epochs: int, is_failed: np.ndarray
    ) -> np.ndarray:
        """Each config's score after that many epochs, with the sign that makes lower better."""
        assert self.goal.monitor is not None
        values = history[self.goal.monitor][:epochs] * self.goal.sign
        if self.goal.patience is not None:
            scores = np.fmin.reduce(values)
        else:
            last = (~np.isnan(history["loss"][:epochs])).cumsum(0).argmax(0)
            scores = values[last, np.arange(len(last))]
        means = scores.reshape(self.configs, -1).mean(1)
        return np.asarray(np.where(is_failed | ~np.isfinite(means), np.nan, means))
