"""What `fit` gives the driver: the calls that make up an epoch, and what is measured after it."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from abreast.programs.packs import Sketch
from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Call, Cohort, Common, Driver, Ledger, Pack, Part
from abreast.training.learning._learner import Learner, batch_type, learner_of
from abreast.training.learning._validation import Validation
from abreast.trees import PyTree

_STREAMED_BATCHES = 100  # a guess at those in an epoch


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
        self._of_packs: dict[tuple[int, ...], Learner] = {}

    def prepare(self, driver: Driver, total: int) -> None:
        def prepare_validation(pack: Pack) -> None:
            if self.validation is not None:
                self.validation.prepare(driver, pack, self.learners[pack.numbers[0]].batch_size)

        driver.prepare(self._first_part(), 1, total, prepare_validation)
        driver.begin()
        if self.validation is not None:
            self.validation.check_metrics(driver)

    def likeness(self, number: int) -> Hashable:
        learner = self.learners[number]
        return learner.examples, learner.batch_size, frozenset(learner.roles.named("weight"))

    def sketches(self, cohort: Cohort, number: int) -> list[tuple[Sketch, float]]:
        learner = self.learners[number]
        batches = _STREAMED_BATCHES if self.is_streamed else learner.batches
        counts = {learner.batch_size: self.steps_per_epoch or batches}
        if learner.rest and not self._pads_short_batch(cohort, learner):
            counts[learner.rest] = 1
        found = [
            (sketch, float(count))
            for size, count in counts.items()
            for sketch in self._halves(cohort, learner, size)
        ]
        if self.validation is not None:
            common = Common(cohort.shared, *self.validation.first_call)
            found.append(
                (cohort.sketch(self.validation.examiners[number], *cohort.types, common), 1)
            )
        return found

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

    def _first_part(self) -> Part:
        if isinstance(self.data, Stream):
            return functools.partial(self._on_batch, self.data.sample, self.data.examples, 0)
        return self._on_arrays

    def _halves(self, cohort: Cohort, learner: Learner, examples: int) -> list[Sketch]:
        return learner.sketches(cohort, batch_type(self.data.sample, examples))

    def _pads_short_batch(self, cohort: Cohort, learner: Learner) -> bool:
        """Whether, in a pack, a short batch can run the program of a full one."""
        if not learner.rest or self.steps_per_epoch or learner.example_axis:
            return False
        full, short = (self._halves(cohort, learner, n) for n in (learner.batch_size, learner.rest))
        return [sketch.key for sketch in full] == [sketch.key for sketch in short]

    def _learner(self, pack: Pack) -> Learner:
        if pack.numbers not in self._of_packs:
            learners = [self.learners[number] for number in pack.numbers]
            pads = pack.is_merged and self._pads_short_batch(pack.cohorts[0], learners[0])
            self._of_packs[pack.numbers] = learner_of(pack, learners, pads)
        return self._of_packs[pack.numbers]

    def _on_arrays(self, pack: Pack, epoch: int) -> list[Call]:
        assert isinstance(self.data, HeldArrays)
        learner, data, position = self._learner(pack), self.data.placed, _position(epoch, 0)
        if self.steps_per_epoch is not None:
            position = _position(*divmod(epoch * self.steps_per_epoch, learner.batches))
            return [Call(learner.cycled_batches, data, position, 1)]
        if learner.batches == 1:
            return [Call(learner.one_batch, data, position, learner.examples)]
        if learner.pads_short_batch:
            return [Call(learner.all_batches, data, position, learner.examples)]
        calls = [Call(learner.full_batches, data, position, learner.examples - learner.rest)]
        if learner.rest:  # a program of its own, which another core compiles meanwhile
            calls.append(Call(learner.short_batch, data, position, learner.rest))
        return calls

    def _on_batch(
        self, batch: PyTree, examples: int, index: int, pack: Pack, epoch: int
    ) -> list[Call]:
        return [Call(self._learner(pack).one_batch, batch, _position(epoch, index), examples)]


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
