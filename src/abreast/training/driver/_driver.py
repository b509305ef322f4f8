"""The driver: advances every member's state by a pure step, an epoch at a time."""

import collections
import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import jax
import numpy as np

from abreast.mapping import BlockMap, Members, OverBudget, Plan, scratch_budget, summarize
from abreast.programs.packs import Candidate, SizeClass, can_pack_now, sort_into_packs
from abreast.support import collector_paused
from abreast.training.driver._block import Block, joined_rows
from abreast.training.driver._cohort import Cohort
from abreast.training.driver._gathering import gathered_members
from abreast.training.driver._lanes import Lanes
from abreast.training.driver._ledger import Goal, Ledger
from abreast.training.driver._pack import Call, Measure, Pack
from abreast.training.driver._placement import Placement
from abreast.training.driver._roster import Roster
from abreast.training.driver._seat import Seat
from abreast.training.driver._state import Common
from abreast.trees import PyTree, positions_of_equals, to_host

# A part of an epoch: the calls of a pack, for members that have done some units.
Part = Callable[[Pack, int], Sequence[Call]]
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

    def prepare(self, driver: "Driver", total: int) -> None:
        """Has the driver plan for `total` units, compile and begin; and checks what needs that."""

    def likeness(self, number: int) -> Hashable:
        """What that cohort must have in common with the others of a pack."""

    def candidate(self, cohort: Cohort, number: int) -> Candidate:
        """What a member of that cohort runs, and how often in one unit."""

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
    cohorts: list[Cohort]
    course: Course
    ledger: Ledger
    goal: Goal
    has_trained: bool = False
    packs: list[Pack] = dataclasses.field(default_factory=list)
    apart: str = ""
    on_failure: Callable[[int, Call], None] | None = (
        None  # gets a member and the call that it failed in
    )

    def __post_init__(self) -> None:
        if not self.packs:  # or else it is a copy
            self.roster.make_room([(len(cohort.members), cohort.types) for cohort in self.cohorts])

    @property
    def placement(self) -> Placement:
        return self.roster.placement

    @property
    def is_past_best(self) -> np.ndarray:
        """For each member, whether it will end with other arrays than those that it has now."""
        return np.asarray(~self.ledger.is_best & (self.goal.patience is not None))

    @functools.cached_property
    def lanes(self) -> Lanes:
        return Lanes(scratch_budget(self.roster.options, self.placement.hardware))

    @collector_paused()
    def prepare(self, first: Part, total: int, then: Callable[[Pack], None] | None = None) -> None:
        """Plans packs for the calls of `first`, and compiles while later ones are traced.

        Args:
            first: the first part.
            total: the units that the run may take.
            then: prepares a pack's other programs.
        """
        may_pack = self.roster.options.pack and can_pack_now()
        try:
            self._prepare(self._packs(total, may_pack), first, then)
        except OverBudget:
            if not may_pack or not any(pack.is_merged for pack in self.packs):
                raise
            self._prepare(self._packs(total, False), first, then)
            self.apart = "padded members would not fit `memory`"
        self.roster.sketches.clear()  # they are large, and a run may be kept for long

    def begin(self) -> None:
        for pack in self.packs:
            pack.begin()

    def warm(self, program: BlockMap) -> None:
        """Starts to compile. If that fails, so will the first call, on the caller's behalf."""
        if self.placement.is_default:
            self.lanes.start(program.compile)

    def train_epoch(self, must_pause: Callable[[], bool]) -> bool:
        """Trains to the end of the epoch, or returns False if it had to pause between parts."""
        ledger, is_active, is_complete = self.ledger, self.ledger.is_active, True
        self.has_trained = True
        flying: collections.deque[list[tuple[Started, Sequence[Call]]]] = collections.deque()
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
        self,
        measures: Sequence[Measure],
        data: PyTree,
        batch: int,
        is_chosen: np.ndarray,
        at_best: np.ndarray | None = None,
        examples: Callable[[int], np.ndarray] | None = None,
    ) -> list[Started]:
        """Starts each cohort's measure on the chosen members, of which some may be `at_best`.

        `examples(member)` gives other validation rows than its own, and as many.
        """
        started = []
        for pack, done, mask in self._groups(is_chosen):
            common = pack.common(data, np.array([done, batch], np.uint32))
            program = pack.measure_map(measures, common)
            masks = [mask] if at_best is None else [mask & ~at_best, mask & at_best]
            for block, (is_past, chosen) in itertools.product(pack.blocks, enumerate(masks)):
                if (rows := block.among(chosen)).any():
                    arrays = (
                        block.state.best if is_past else pack.for_evaluation(block).state.arrays
                    )
                    state, constants = block.state._replace(arrays=arrays), block.constants
                    if examples is not None and constants.validation_rows is not None:
                        width = constants.validation_rows.shape[1]
                        own = [np.resize(examples(max(i, 0)), width) for i in block.members]
                        constants = constants._replace(
                            validation_rows=self.placement.rows(np.stack(own))
                        )
                    work = functools.partial(program, state, constants, common)
                    started.append(self._start(work, [program], block, rows))
        return started

    def tidy(self, seconds_left: float) -> None:
        """Spares the work of stopped members, if `seconds_left` of epochs repays any compiling."""
        is_active = self.ledger.is_active
        for pack in self.packs:
            pack.regroup(is_active)
            share, cost = pack.saving_by_shrinking(is_active)
            saved = share * seconds_left * len(pack.members) / len(self.roster)
            if share and self.placement.on_any_host(saved > cost)[0]:
                pack.shrink(is_active)

    def members(self, is_final: bool = False) -> Members:
        """As they are now; or at the end, each at its best if that is kept."""
        is_current = ~(self.is_past_best & is_final)
        return gathered_members(self.roster.members, self.packs, is_current, is_final)

    def hyper(self) -> dict[str, np.ndarray]:
        """Each member's hyperparameters, as they are now."""
        blocks = [block for pack in self.packs for block in pack.blocks]
        return dict(joined_rows([(block.members, block.constants.hyper) for block in blocks]))

    def wholes(self) -> list[Block]:
        """For each cohort, a copy of its members' rows on the host, however they are packed."""
        pairs = (zip(pack.numbers, pack.wholes(), strict=True) for pack in self.packs)
        by_number = dict(itertools.chain.from_iterable(pairs))
        return [by_number[number] for number in range(len(self.cohorts))]

    def load(self, wholes: Sequence[Block]) -> None:
        """The reverse of `wholes`."""
        for pack in self.packs:
            pack.load([wholes[number] for number in pack.numbers], self.ledger.is_active)

    def seat_of(self, argument: str, index: int) -> Seat:
        for pack in self.packs:
            if operator.index(index) in pack.members:
                return Seat(pack, operator.index(index))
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
        plans = [plan for pack in self.packs if (plan := pack.summary(lanes))]
        if not self.has_trained:
            return None
        whole = summarize(plans)
        size = min(whole.bytes, self.roster.options.memory or whole.bytes)  # packs take turns
        return dataclasses.replace(whole, kinds=len(self.cohorts), bytes=size, apart=self.apart)

    def copy(self) -> "Driver":
        packs, cohorts = [pack.copy() for pack in self.packs], list(self.cohorts)
        for pack in packs:
            for number, cohort in zip(pack.numbers, pack.cohorts, strict=True):
                cohorts[number] = cohort
        ledger = copy.deepcopy(self.ledger)
        return dataclasses.replace(self, cohorts=cohorts, packs=packs, ledger=ledger)

    @functools.cached_property
    def _has_lanes(self) -> bool:
        is_many = sum(pack.count for pack in self.packs) > 1
        return is_many and all(pack.layout.is_parallel for pack in self.packs)

    def _packs(self, total: int, may_pack: bool) -> Iterator[Pack]:
        """Only cohorts that look alike are traced to see whether they are."""
        cohorts, course = self.cohorts, self.course
        keys = [(cohort.likeness, course.likeness(i)) for i, cohort in enumerate(cohorts)]
        groups = positions_of_equals(keys if may_pack else range(len(cohorts)))
        if len(groups) > 1:
            unlike = f"member {cohorts[groups[1][0]].members[0]} is unlike member 0"
            cause = "it has other arrays, or other numbers of examples"
            self.apart = f"{unlike}, since {cause}" if may_pack else "packing is off"
        for group in groups:
            packs = [SizeClass((0,), {})]
            if len(group) > 1:
                candidates = [self._candidate(number, total) for number in group]
                is_tight = self.roster.options.memory is not None
                packs, apart = sort_into_packs(candidates, self.placement.hardware, is_tight)
                self.apart = self.apart or apart
            for kinds, bounds in packs:
                numbers = [group[kind] for kind in kinds]
                yield Pack(self.roster, numbers, [cohorts[i] for i in numbers], bounds)

    def _candidate(self, number: int, total: int) -> Candidate:
        candidate = self.course.candidate(self.cohorts[number], number)
        return candidate._replace(repeats=[count * total for count in candidate.repeats])

    def _prepare(
        self, packs: Iterable[Pack], first: Part, then: Callable[[Pack], None] | None
    ) -> None:
        self.packs, blocks, to_come = [], 0, len(self.cohorts)
        for pack in packs:
            self.packs.append(pack)
            calls = first(pack, 0)
            pack.plan(calls[0])
            blocks, to_come = blocks + pack.count, to_come - len(pack.cohorts)
            is_crowded = blocks + to_come >= max(2, self.lanes.count)
            pack.shares_cores = pack.layout.is_parallel and is_crowded
            for call in calls:
                self.warm(pack.step_map(call))
            if pack.needs_start:
                self.warm(pack.start_map())
            if then is not None:
                then(pack)

    def _groups(self, is_chosen: np.ndarray) -> Iterator[tuple[Pack, int, np.ndarray]]:
        """A pack, a count of units, and a mask of those that have done that many."""
        lag = self.ledger.lag
        for pack in self.packs:
            for behind in np.unique(lag[pack.members[is_chosen[pack.members]]]):
                yield pack, self.ledger.done - int(behind), is_chosen & (lag == behind)

    def _start_part(
        self, part: Part, is_active: np.ndarray
    ) -> Iterator[tuple[Started, Sequence[Call]]]:
        for pack, done, mask in self._groups(is_active):
            calls = part(pack, done)
            commons = [pack.common(call.data, call.position) for call in calls]
            programs = list(map(pack.step_map, calls))
            for block in pack.blocks:
                if (rows := block.among(mask)).any():
                    flags = np.stack([rows, rows & self.ledger.is_best[block.members]], axis=1)
                    work = functools.partial(_advance, block, programs, flags, commons)
                    yield self._start(work, programs, block, rows), calls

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

    def _settle(self, part: Iterable[tuple[Started, Sequence[Call]]]) -> None:
        for started, calls in part:
            had_failed = self.ledger.failed[started.members]
            for reports, call in zip(started.result(), calls, strict=True):
                self.ledger.add(started.members, reports, call.weight)
            failed = started.members[self.ledger.failed[started.members] & ~had_failed]
            if failed.size and self.on_failure is not None:
                self.on_failure(int(failed[0]), calls[0])


def _advance(
    block: Block, programs: list[BlockMap], flags: np.ndarray, commons: Sequence[Common]
) -> list[jax.Array]:
    reports = []
    for program, common in zip(programs, commons, strict=True):
        block.state, report = program(block.state, block.constants, flags, common)
        reports.append(report)
        flags = flags & [True, False]  # the best is copied before the first step only
    return reports
