"""The driver: advances every member's state by a pure step, an epoch at a time."""

import collections
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import jax
import numpy as np

from abreast.mapping import BlockMap, Members, Plan, scratch_budget, summarize
from abreast.training.driver._block import Block, joined_rows
from abreast.training.driver._cohort import Call, Cohort, Measure
from abreast.training.driver._gathering import gathered_members
from abreast.training.driver._lanes import Lanes
from abreast.training.driver._ledger import Goal, Ledger
from abreast.training.driver._placement import Placement
from abreast.training.driver._roster import Roster
from abreast.training.driver._state import Common
from abreast.trees import PyTree, to_host

# A part of an epoch: the calls of a cohort, by its number, for members that have done some units.
Part = Callable[[int, int], Sequence[Call]]
_PARTS_IN_FLIGHT = 2


class Course(Protocol):
    """What a client gives the driver to run.

    Attributes:
        unit: what the run's length is counted in.
        every: the units in an epoch.
        is_streamed: whether an epoch has many parts, between which it may pause.
    """

    unit: str
    every: int
    is_streamed: bool

    def prepare(self, driver: "Driver") -> None:
        """Has the driver plan, compile and begin, and makes the checks that need that."""

    def parts(self, ledger: Ledger) -> AbstractContextManager[Iterable[Part]]:
        """What is left of the next epoch."""

    def measure(self, driver: "Driver") -> dict[str, np.ndarray]:
        """The entries of the history that are found after an epoch."""


class Started(NamedTuple):
    """Work under way on a block, for the members in the rows that `is_chosen` marks."""

    members: np.ndarray
    is_chosen: np.ndarray
    outcome: Future[PyTree]

    def result(self) -> PyTree:
        return jax.tree.map(lambda x: to_host(x)[self.is_chosen], self.outcome.result())


@dataclasses.dataclass
class Driver:
    """Hands the blocks of a run to its lanes. It runs once; to go on afterwards, take a `copy`."""

    roster: Roster
    cohorts: Sequence[Cohort]
    course: Course
    ledger: Ledger
    goal: Goal
    has_trained: bool = False

    @property
    def placement(self) -> Placement:
        return self.roster.placement

    @functools.cached_property
    def lanes(self) -> Lanes:
        return Lanes(scratch_budget(self.roster.options, self.placement.backend))

    def prepare(self, first: Part, repeats: int) -> None:
        """Plans blocks for the calls of `first`, and compiles while later cohorts are traced."""
        blocks = 0
        for number, cohort in enumerate(self.cohorts):
            calls = first(number, 0)
            cohort.plan(calls[0], repeats)
            blocks += cohort.count
            # Each cohort still to come has a block at least.
            is_crowded = blocks + len(self.cohorts) - number - 1 >= max(2, self.lanes.count)
            cohort.shares_cores = cohort.layout.is_parallel and is_crowded
            for call in calls:
                self.warm(cohort.step_map(call))
            self.warm(cohort.start_map())

    def begin(self) -> None:
        for cohort in self.cohorts:
            cohort.begin()

    def warm(self, program: BlockMap) -> None:
        """Starts to compile. If that fails, so will the first call, on the caller's behalf."""
        if self.placement.is_default:
            self.lanes.start(program.compile)

    def train_epoch(self, must_pause: Callable[[], bool]) -> bool:
        """Trains to the end of the epoch, or returns False if it had to pause between parts."""
        ledger, is_active, is_complete = self.ledger, self.ledger.is_active, True
        self.has_trained = True
        flying: collections.deque[list[tuple[Started, list[int]]]] = collections.deque()
        with self.course.parts(ledger) as parts:
            for part in parts:
                flying.append(list(self._start_part(part, is_active)))
                ledger.is_best &= ~is_active
                ledger.batch += 1
                if len(flying) > _PARTS_IN_FLIGHT:
                    self._settle(flying.popleft())
                if self.course.is_streamed and must_pause():
                    is_complete = False
                    break
        while flying:
            self._settle(flying.popleft())
        return is_complete

    def start_measures(
        self, measures: Sequence[Measure], data: PyTree, batch: int, is_chosen: np.ndarray
    ) -> list[Started]:
        """Starts each cohort's measure on the chosen members."""
        started = []
        for number, done, mask in self._groups(is_chosen):
            cohort = self.cohorts[number]
            common = cohort.common(data, np.array([done, batch], np.uint32))
            program = cohort.measure_map(measures[number], common)
            for block in cohort.blocks:
                if (rows := block.among(mask)).any():
                    work = functools.partial(program, block.state, block.constants, common)
                    started.append(self._start(work, [program], block, rows))
        return started

    def tidy(self, seconds_left: float) -> None:
        """Spares the work of stopped members, if `seconds_left` of epochs repays any compiling."""
        is_active = self.ledger.is_active
        for cohort in self.cohorts:
            cohort.regroup(is_active)
            share, cost = cohort.saving_by_shrinking(is_active)
            saved = share * seconds_left * len(cohort.members) / len(self.roster)
            if share and self.placement.on_any_host(saved > cost)[0]:
                cohort.shrink(is_active)

    def members(self, is_final: bool = False) -> Members:
        """As they are now; or at the end, each at its best if that is kept."""
        keeps_best = is_final and self.goal.patience is not None
        is_current = self.ledger.is_best if keeps_best else np.ones(len(self.roster), bool)
        return gathered_members(self.roster.members, self.cohorts, is_current, is_final)

    def hyper(self) -> dict[str, np.ndarray]:
        """Each member's hyperparameters, as they are now."""
        blocks = [block for cohort in self.cohorts for block in cohort.blocks]
        return dict(joined_rows([(block.members, block.constants.hyper) for block in blocks]))

    def cohort_of(self, argument: str, index: int) -> Cohort:
        for cohort in self.cohorts:
            if operator.index(index) in cohort.members:
                return cohort
        raise IndexError(f"`{argument}` {index} is out of range for {len(self.roster)} members.")

    def mask(self, argument: str, indices: int | Iterable[int] | None) -> np.ndarray:
        """For each member, whether one index, many, a mask, or None for all selects it."""
        count = len(self.roster)
        if indices is None:
            return np.ones(count, bool)
        if isinstance(indices, Iterable) and not hasattr(indices, "__array__"):
            chosen = np.asarray(list(indices))
        else:
            chosen = np.atleast_1d(np.asarray(indices))
        if chosen.dtype == bool and chosen.shape == (count,):
            return chosen.copy()
        if chosen.size and (chosen.dtype.kind not in "iu" or chosen.ndim > 1):
            raise TypeError(
                f"`{argument}` must be indices of members, or a mask of {count}, not {indices!r}."
            )
        for index in chosen[(chosen < 0) | (chosen >= count)]:
            raise IndexError(f"`{argument}` {index} is out of range for {count} members.")
        return np.isin(np.arange(count), chosen)

    def plan(self) -> Plan | None:
        lanes = self.lanes.count if self._has_lanes else 1
        plans = [plan for cohort in self.cohorts if (plan := cohort.summary(lanes))]
        return summarize(plans) if self.has_trained else None

    def copy(self) -> "Driver":
        cohorts = [cohort.copy() for cohort in self.cohorts]
        return dataclasses.replace(self, cohorts=cohorts, ledger=copy.deepcopy(self.ledger))

    @functools.cached_property
    def _has_lanes(self) -> bool:
        is_many = sum(cohort.count for cohort in self.cohorts) > 1
        return is_many and all(cohort.layout.is_parallel for cohort in self.cohorts)

    def _groups(self, is_chosen: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """A cohort's number, a count of units, and a mask of those that have done that many."""
        lag = self.ledger.lag
        for number, cohort in enumerate(self.cohorts):
            for behind in np.unique(lag[cohort.members[is_chosen[cohort.members]]]):
                yield number, self.ledger.done - int(behind), is_chosen & (lag == behind)

    def _start_part(self, part: Part, is_active: np.ndarray) -> Iterator[tuple[Started, list[int]]]:
        for number, done, mask in self._groups(is_active):
            cohort, calls = self.cohorts[number], part(number, done)
            commons = [cohort.common(call.data, call.position) for call in calls]
            programs = list(map(cohort.step_map, calls))
            weights = [call.weight for call in calls]
            for block in cohort.blocks:
                if (rows := block.among(mask)).any():
                    flags = np.stack([rows, rows & self.ledger.is_best[block.members]], axis=1)
                    work = functools.partial(_advance, block, programs, flags, commons)
                    yield self._start(work, programs, block, rows), weights

    def _start(
        self, work: Callable[[], PyTree], programs: list[BlockMap], block: Block, rows: np.ndarray
    ) -> Started:
        if self._has_lanes and not any(program.has_effects for program in programs):
            scratch = max(program.plan.bytes for program in programs)
            outcome = block.latest = self.lanes.compute(work, scratch, block.latest)
        else:
            outcome = Future()
            outcome.set_result(work())  # JAX returns while the device still works
        return Started(block.members[rows], rows, outcome)

    def _settle(self, part: Iterable[tuple[Started, list[int]]]) -> None:
        for started, weights in part:
            for reports, weight in zip(started.result(), weights, strict=True):
                self.ledger.add(started.members, reports, weight)


def _advance(
    block: Block, programs: list[BlockMap], flags: np.ndarray, commons: Sequence[Common]
) -> list[jax.Array]:
    reports = []
    for program, common in zip(programs, commons, strict=True):
        block.state, report = program(block.state, block.constants, flags, common)
        reports.append(report)
        flags = flags & [True, False]  # the best is copied before the first step only
    return reports
