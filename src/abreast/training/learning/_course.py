"""What `fit` gives the driver: the calls that make up an epoch, and what is measured after it."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from abreast.programs.packs import Candidate, Sketch
from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Call, Cohort, Common, Driver, Ledger, Pack, Part
from abreast.training.learning._learner import Batches, Learner, PaddedPass, batch_type
from abreast.training.learning._update import PackUpdate, Update
from abreast.training.learning._validation import Validation
from abreast.trees import PyTree

_STREAMED_BATCHES = 100  # a guess at those in an epoch


@dataclasses.dataclass
class FitCourse:
    """The calls of one epoch of `fit`. It has an update and batches for each cohort."""

    updates: Sequence[Update]
    batches: Sequence[Batches]
    data: Dataset
    validation: Validation | None
    steps_per_epoch: int | None
    example_axis: str | None
    unit: str = "epoch"
    every: int = 1

    def __post_init__(self) -> None:
        self.is_streamed = isinstance(self.data, Stream)
        self._may_pad_batches = not (self.is_streamed or self.steps_per_epoch or self.example_axis)
        self._learners: dict[tuple[int, ...], Learner | PaddedPass] = {}

    def prepare(self, driver: Driver, total: int) -> None:
        def prepare_validation(pack: Pack) -> None:
            if self.validation is not None:
                self.validation.prepare(driver, pack, self.batches[pack.numbers[0]].size)

        driver.prepare(self._first_part(), total, prepare_validation)
        driver.begin()
        if self.validation is not None:
            self.validation.check_metrics(driver)

    def likeness(self, number: int) -> Hashable:
        weights = frozenset(self.updates[number].roles.named("weight"))
        return weights, None if self._may_pad_batches else self.batches[number]

    def candidate(self, cohort: Cohort, number: int) -> Candidate:
        batches, pads = self.batches[number], self._pads_batches(cohort, number)
        steps = _STREAMED_BATCHES if self.is_streamed else batches.steps
        counts = {batches.size: self.steps_per_epoch or steps}
        if batches.rest and not pads:
            counts[batches.rest] = 1
        found = [
            (sketch, count)
            for size, count in counts.items()
            for sketch in self._halves(cohort, number, size)
        ]
        if self.validation is not None:
            common = Common(cohort.shared, *self.validation.first_call)
            found.append(
                (cohort.sketch(self.validation.examiners[number], *cohort.types, common), 1)
            )
        return cohort.candidate(found, None if pads else batches)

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

    def _halves(self, cohort: Cohort, number: int, examples: int) -> list[Sketch]:
        return self.updates[number].sketches(cohort, batch_type(self.data.sample, examples))

    def _pads_batches(self, cohort: Cohort, number: int) -> bool:
        """Whether, in a pack, all of the cohort's batches can run one program."""
        if not self._may_pad_batches:
            return False
        batches = self.batches[number]
        full, last = (self._halves(cohort, number, n) for n in (batches.size, batches.last))
        return [sketch.key for sketch in full] == [sketch.key for sketch in last]

    def _learner(self, pack: Pack) -> Learner | PaddedPass:
        if pack.numbers not in self._learners:
            self._learners[pack.numbers] = self._new_learner(pack)
        return self._learners[pack.numbers]

    def _new_learner(self, pack: Pack) -> Learner | PaddedPass:
        update = PackUpdate.of(pack, [self.updates[number] for number in pack.numbers])
        batches = [self.batches[number] for number in pack.numbers]
        differ = len(set(batches)) > 1 or batches[0].rest
        if pack.is_merged and differ and self._pads_batches(pack.cohorts[0], pack.numbers[0]):
            (size,) = pack.padded_shape([(each.size,) for each in batches])
            return PaddedPass(update, batches, size)
        return Learner(update, batches[0], self.steps_per_epoch, self.example_axis)

    def _on_arrays(self, pack: Pack, epoch: int) -> list[Call]:
        assert isinstance(self.data, HeldArrays)
        learner, data, position = self._learner(pack), self.data.placed, _position(epoch, 0)
        if isinstance(learner, PaddedPass):
            steps = {each.steps for each in learner.batches}
            return [Call(learner, data, position, 1, max(steps) if len(steps) > 1 else 1)]
        batches = learner.batches
        if self.steps_per_epoch is not None:
            position = _position(*divmod(epoch * self.steps_per_epoch, batches.steps))
            return [Call(learner.cycled_batches, data, position, 1)]
        if batches.steps == 1:
            return [Call(learner.one_batch, data, position, batches.examples)]
        calls = [Call(learner.full_batches, data, position, batches.examples - batches.rest)]
        if batches.rest:  # a program of its own, which another core compiles meanwhile
            calls.append(Call(learner.short_batch, data, position, batches.rest))
        return calls

    def _on_batch(
        self, batch: PyTree, examples: int, index: int, pack: Pack, epoch: int
    ) -> list[Call]:
        learner = self._learner(pack)
        assert isinstance(learner, Learner)
        return [Call(learner.one_batch, batch, _position(epoch, index), examples)]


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
