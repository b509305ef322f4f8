"""What `fit` gives the driver: the calls that make up an epoch, and what is measured after it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Call, Driver, Ledger, Part
from abreast.training.learning._learner import Learner
from abreast.training.learning._validation import Validation
from abreast.trees import PyTree


@dataclasses.dataclass
class FitCourse:
    """The calls of one epoch of `fit`. It has a learner for each cohort."""

    learners: Sequence[Learner]
    data: Dataset
    validation: Validation | None
    steps_per_epoch: int | None
    unit: str = "epoch"
    every: int = 1

    def __post_init__(self) -> None:
        self.is_streamed = isinstance(self.data, Stream)

    def prepare(self, driver: Driver) -> None:
        first: Part = self._on_arrays
        if isinstance(self.data, Stream):
            first = functools.partial(self._on_batch, self.data.sample, self.data.examples, 0)
        driver.prepare(first, repeats=1)
        if self.validation is not None:
            self.validation.prepare(driver, [each.batch_size for each in self.learners])
        driver.begin()
        if self.validation is not None:
            self.validation.check_metrics(driver)

    @contextlib.contextmanager
    def parts(self, ledger: Ledger) -> Iterator[Iterable[Part]]:
        if isinstance(self.data, HeldArrays):
            yield [self._on_arrays]
            return
        if self.steps_per_epoch is None:
            reading = self.data.one_pass(skip=ledger.batch)
        else:
            start = _epochs_had(ledger) * self.steps_per_epoch
            reading = self.data.stretch(start + ledger.batch, start + self.steps_per_epoch)
        with reading as batches:
            yield (
                functools.partial(self._on_batch, batch, examples, index)
                for index, (examples, batch) in enumerate(batches, ledger.batch)
            )

    def measure(self, driver: Driver) -> dict[str, np.ndarray]:
        if self.validation is None:
            return {}
        return self.validation.measure(driver, driver.ledger.is_active)

    def _on_arrays(self, number: int, epoch: int) -> list[Call]:
        assert isinstance(self.data, HeldArrays)
        learner, data, position = self.learners[number], self.data.placed, _position(epoch, 0)
        if self.steps_per_epoch is not None:
            position = _position(*divmod(epoch * self.steps_per_epoch, learner.batches))
            return [Call(learner.cycled_batches, data, position, 1)]
        if learner.batches == 1:
            return [Call(learner.one_batch, data, position, learner.examples)]
        calls = [Call(learner.full_batches, data, position, learner.examples - learner.rest)]
        if learner.rest:  # a program of its own, which another core compiles meanwhile
            calls.append(Call(learner.short_batch, data, position, learner.rest))
        return calls

    def _on_batch(
        self, batch: PyTree, examples: int, index: int, number: int, epoch: int
    ) -> list[Call]:
        return [Call(self.learners[number].one_batch, batch, _position(epoch, index), examples)]


def _position(number: int, batch: int) -> np.ndarray:
    return np.array([number, batch], np.uint32)


def _epochs_had(ledger: Ledger) -> int:
    lags = np.unique(ledger.lag[ledger.is_active])
    if len(lags) > 1:
        raise ValueError(
            "These members have trained for different numbers of epochs, so they are at different "
            "places in the stream. Resume those that are level together, with `only`."
        )
    return ledger.done - int(lags[0])
