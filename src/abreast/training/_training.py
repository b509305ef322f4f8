"""A fit in progress: its cohorts, and the record of how each member is doing."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from abreast.training._cohort import Cohort
from abreast.training._feeds import Feed
from abreast.trees import Members, with_arrays


@dataclasses.dataclass
class Ledger:
    """All that a fit keeps on the host. Arrays have one entry, or one column, for each member.

    Attributes:
        epoch: how many epochs are complete.
        batch: how many batches of the next epoch are.
        examples: how many examples those batches held.
        total: the loss summed over those examples.
        waited: epochs since the lowest validation loss.
    """

    loss: np.ndarray
    validation: np.ndarray
    total: np.ndarray
    lowest: np.ndarray
    waited: np.ndarray
    failed: np.ndarray
    stopped: np.ndarray
    epoch: int = 0
    batch: int = 0
    examples: int = 0

    @classmethod
    def empty(cls, epochs: int, members: int) -> "Ledger":
        loss, validation = np.full((2, epochs, members), np.nan)
        failed, stopped = np.zeros((2, members), bool)
        lowest, waited = np.full(members, np.inf), np.zeros(members, int)
        return cls(loss, validation, np.zeros(members), lowest, waited, failed, stopped)

    @property
    def is_active(self) -> np.ndarray:
        return np.asarray(~(self.failed | self.stopped))


@dataclasses.dataclass
class Training:
    initial: Members
    cohorts: Sequence[Cohort]
    data: Feed
    validation: Feed | None
    patience: int | None
    ledger: Ledger

    def train_epoch(self, must_pause: Callable[[], bool]) -> bool:
        """Trains to the end of the epoch, or returns False if it had to pause between batches."""
        ledger = self.ledger
        with self.data.parts(skip=ledger.batch) as parts:
            for examples, part in parts:
                for cohort in self._busy():
                    loss = cohort.train(part, ledger.epoch, ledger.batch)
                    ledger.total[cohort.running] += examples * loss.astype(float)
                ledger.batch, ledger.examples = ledger.batch + 1, ledger.examples + examples
                if self.data.is_stream and must_pause():
                    return False
        return True

    def close_epoch(self) -> list[int]:
        """Records the epoch, stops the members that are done, and returns those newly failed."""
        ledger, was_active = self.ledger, self.ledger.is_active
        for cohort in self._busy():
            ledger.failed[cohort.running] |= cohort.failed() & was_active[cohort.running]
        ledger.loss[ledger.epoch] = np.where(
            ledger.is_active, ledger.total / ledger.examples, np.nan
        )
        if self.validation is not None:
            self._judge(np.where(ledger.is_active, self._validate(self.validation), np.nan))
        ledger.epoch, ledger.batch, ledger.examples = ledger.epoch + 1, 0, 0
        ledger.total = np.zeros_like(ledger.total)
        return [int(member) for member in np.flatnonzero(ledger.failed & was_active)]

    def members(self, best: bool) -> Members:
        return with_arrays(self.initial, [cohort.as_kind(best).arrays for cohort in self.cohorts])

    def history(self) -> dict[str, np.ndarray]:
        validation = (
            {} if self.validation is None else {"validation": self.ledger.validation.copy()}
        )
        return {"loss": self.ledger.loss.copy(), **validation}

    def hyper(self) -> dict[str, np.ndarray]:
        order = np.argsort(np.concatenate([cohort.members for cohort in self.cohorts]))
        if not self.cohorts[0].rows.given.hyper:
            return {}
        parts: list[Any] = [cohort.to_host().given.hyper for cohort in self.cohorts]
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def _busy(self) -> list[Cohort]:
        return [cohort for cohort in self.cohorts if self.ledger.is_active[cohort.running].any()]

    def _validate(self, feed: Feed) -> np.ndarray:
        total, seen = np.zeros_like(self.ledger.total), 0
        with feed.parts() as parts:
            for number, (examples, part) in enumerate(parts):
                for cohort in self._busy():
                    loss = cohort.validate(part, self.ledger.epoch, number)
                    total[cohort.running] += examples * loss.astype(float)
                seen += examples
        return np.asarray(total / seen)

    def _judge(self, losses: np.ndarray) -> None:
        ledger = self.ledger
        ledger.validation[ledger.epoch] = losses
        if self.patience is None:
            return
        improved = losses < ledger.lowest
        ledger.lowest = np.where(improved, losses, ledger.lowest)
        ledger.waited = np.where(improved, 0, ledger.waited + 1)
        # A member that has never had a finite score has no better weights than its latest.
        is_unscored = np.isposinf(ledger.lowest) & ~ledger.stopped
        ledger.stopped |= ledger.is_active & (ledger.waited >= self.patience)
        for cohort in self.cohorts:
            cohort.judge(improved | is_unscored, ledger.stopped)
