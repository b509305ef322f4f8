"""A pack: the cohorts that run one program, padded to one shape, in blocks of one size."""

import copy
import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from abreast.mapping import BlockLayout, BlockMap, Plan, plan_blocks, tracing_for
from abreast.programs import Staged, stage
from abreast.programs.packs import Bounds, Sketch, padded_shape, run_sketches
from abreast.training.driver._arrays import stored, stored_types, trace_key, with_keys
from abreast.training.driver._block import PADDING, Block, cut, joined
from abreast.training.driver._cohort import Cohort, Merged
from abreast.training.driver._roles import whole_type
from abreast.training.driver._roster import Roster
from abreast.training.driver._state import Common, Constants, Named, State, Step, under_flags
from abreast.trees import PyTree, member_devices

# What is found for one member after an epoch.
Measure = Callable[[State, Constants, Common], PyTree]
_FLAGS = jax.ShapeDtypeStruct((2,), np.bool_)


class Call(NamedTuple):
    """One call of a step for each block.

    Attributes:
        weight: that of its report in the epoch's mean.
        repeats: how often its loops of unknown length go round.
    """

    step: Step
    data: PyTree
    position: np.ndarray
    weight: int
    repeats: int = 1


class Pack:
    """Holds its members' arrays, and compiles functions of one member for a block of them.

    It is built in two stages, since the best block depends on the step and on the other packs:
    `plan`, and then `begin`.

    Args:
        numbers: those of its cohorts, among the run's.
    """

    def __init__(
        self, roster: Roster, numbers: Sequence[int], cohorts: Sequence[Cohort], bounds: Bounds
    ) -> None:
        self.numbers, self.cohorts, self._bounds = tuple(numbers), list(cohorts), bounds
        self.options, self.placement = roster.options, roster.placement
        self.members = np.concatenate([cohort.members for cohort in cohorts])
        self.shared = roster.placed(cohorts[0].shared)
        self.blocks: list[Block] = []
        self.layout, self.shares_cores = BlockLayout(self._padded(len(self.members)), False), False
        self._maps: dict[Hashable, BlockMap] = {}
        self._first_step: BlockMap | None = None
        self.types: tuple[State, Constants]
        self._staged_start: Staged | None
        self._declare()

    @property
    def is_merged(self) -> bool:
        return len(self.cohorts) > 1

    @property
    def needs_start(self) -> bool:
        """Whether it begins with `start_map`. Padding has made copies already, on the host."""
        return not self.is_merged or not all(cohort.starts_at_zero for cohort in self.cohorts)

    def merged(
        self, fns: Sequence[Callable[..., PyTree]], derivatives: int = 0
    ) -> Callable[..., PyTree]:
        """One function of padded arrays, from one for each cohort. See `Cohort.sketch`."""
        if not self.is_merged:
            return fns[0]
        return Merged(tuple(fns), derivatives, self.cohorts, self._bounds)

    def padded_shape(self, shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
        """That of a value with one of these shapes in each cohort."""
        return padded_shape(shapes, self._bounds)

    def plan(self, call: Call) -> None:
        """Chooses the block for `call`."""
        if self.placement.has_lanes:
            program = self._staged_step(call).program
            own, count = len(jax.tree.leaves(self.types)) + 1, len(self.members)
            self.layout = plan_blocks(
                program,
                own,
                count,
                call.repeats,
                self.options,
                self.is_merged,
                self.placement.hardware,
            )

    def begin(self) -> None:
        """Gives each member its first state, in arrays of our own."""
        firsts = [each.initial if self.needs_start else each.at_zero() for each in self.cohorts]
        rows = np.arange(len(self.members))
        self.blocks = cut(self._joined(firsts), rows, self.layout.size, self.placement)
        for block in self.blocks if self.needs_start else ():
            block.state = self.started(block.state.arrays, block.constants)

    def started(self, arrays: Named, constants: Constants) -> State:
        """The first state of a block."""
        state: State = self.start_map()(arrays, constants.hyper, constants.place)
        return state

    def start_map(self) -> BlockMap:
        """`(arrays, hyper, place) -> state`, which is the first."""
        state, constants = stored_types(self.types)
        types = state.arrays, constants.hyper, constants.place
        if self._staged_start is None:
            with tracing_for(self.placement.mesh):
                self._staged_start = stage(self._merged_start, *types)
        return self._map(self._staged_start, len(jax.tree.leaves(types)), 0)

    def step_map(self, call: Call) -> BlockMap:
        """`(state, constants, flags, common) -> (state, report)`, which uses up `state`."""
        own, donated = len(jax.tree.leaves(self.types)) + 1, len(jax.tree.leaves(self.types[0]))
        program = self._map(self._staged_step(call), own, donated)
        self._first_step = self._first_step or program
        return program

    def measure_map(self, measures: Sequence[Measure], common: Common) -> BlockMap:
        """`(state, constants, common) -> result`, given a measure for every cohort of the run."""
        measure = self.merged([measures[number] for number in self.numbers])

        def call(own: tuple[State, Constants], common: Common) -> PyTree:
            state, constants = with_keys(own, self.types)
            return measure(state, constants, common)

        staged = self._staged(measure, call, common)
        return self._map(staged, len(jax.tree.leaves(self.types)), 0)

    def for_evaluation(self, block: Block) -> Block:
        """With the arrays that are scored and handed back."""
        if not (averages := self.cohorts[0].averages):
            return block
        state = block.state._replace(arrays=block.state.for_evaluation(averages))
        return dataclasses.replace(block, state=state)

    def common(self, data: PyTree, position: np.ndarray) -> Common:
        return Common(self.shared, data, position)

    @property
    def count(self) -> int:
        """The blocks that it begins with."""
        return math.ceil(len(self.members) / self.layout.size)

    def summary(self, lanes: int) -> Plan | None:
        """How its first step runs, with up to `lanes` blocks at once."""
        if self._first_step is None:
            return None
        plan = dataclasses.replace(self._first_step.plan, members=len(self.members))
        # The reason stays the planner's if it overruled the layout, as for a hazard or a budget.
        if self.layout.reason and plan.chunk >= (self.layout.chunk or 0):
            plan = dataclasses.replace(plan, reason=self.layout.reason)
        if self.count == 1:
            return plan
        strategy = "loop" if plan.strategy == "loop" else "scan"
        size = plan.bytes * min(lanes, self.count)
        if self.options.memory is not None and plan.bytes:
            size = min(size, self.options.memory // plan.bytes * plan.bytes)
        return dataclasses.replace(plan, strategy=strategy, bytes=size)

    def regroup(self, is_active: np.ndarray) -> None:
        """Gathers the active members of partly active blocks, if that leaves a block idle."""
        counts = [int(block.among(is_active).sum()) for block in self.blocks]
        mixed = {i for i, count in enumerate(counts) if 0 < count < self.layout.size}
        if math.ceil(sum(counts[i] for i in mixed) / self.layout.size) < len(mixed):
            whole = joined([self.blocks[i] for i in mixed])
            self.blocks = [block for i, block in enumerate(self.blocks) if i not in mixed]
            self.blocks += self._active_first(whole, is_active)

    def saving_by_shrinking(self, is_active: np.ndarray) -> tuple[float, float]:
        """The share of an epoch that a smaller block would spare, and the seconds it would cost."""
        count = self._padded(int(is_active[self.members].sum()))
        if self.placement.hardware.is_cpu or not count or 2 * count > self.layout.size:
            return 0, 0
        compiling = sum(program.compile_seconds or 0 for program in self._maps.values())
        return 1 - count / self.layout.size, compiling

    def shrink(self, is_active: np.ndarray) -> None:
        """Fits one block to the active members. Its programs compile again."""
        self.layout = self.layout._replace(size=self._padded(int(is_active[self.members].sum())))
        self._maps = {}
        self.blocks = self._active_first(joined(self.blocks), is_active)

    def wholes(self) -> list[Block]:
        """For each cohort, a copy of its members' rows on the host."""
        whole = joined(self.blocks)
        if not self.is_merged:
            return [whole]
        found = []
        for cohort in self.cohorts:
            rows = np.searchsorted(whole.members, cohort.members)
            own = jax.tree.map(operator.itemgetter(rows), (whole.state, whole.constants))
            found.append(Block(cohort.members, *own).resized(cohort.types))
        return found

    def load(self, wholes: Sequence[Block], is_active: np.ndarray) -> None:
        """The reverse of `wholes`. A hyperparameter may have a wider type."""
        pairs = zip(self.cohorts, wholes, strict=True)
        if any([cohort.widen(whole.constants.hyper) for cohort, whole in pairs]):  # noqa: C419
            self._declare()
        whole = self._joined(wholes)
        state, constants = jax.tree.map(
            lambda x, like: x.astype(like.dtype, copy=False),
            (whole.state, whole.constants),
            stored_types(self.types),
        )
        self.blocks = self._active_first(Block(whole.members, state, constants), is_active)

    def copy(self) -> "Pack":
        """One with the same programs, whose steps leave this one as it is."""
        other = copy.copy(self)
        other.cohorts = list(map(copy.copy, self.cohorts))
        states = self.placement.copied_rows([block.state for block in self.blocks])
        pairs = zip(self.blocks, states, strict=True)
        other.blocks = [Block(block.members, state, block.constants) for block, state in pairs]
        return other

    def _declare(self) -> None:
        """Sets `types`, which are one padded member's."""
        self._traces: dict[Hashable, Staged] = {}
        self._staged_start = None if self.is_merged else self.cohorts[0].beginning.staged
        self.types = self.cohorts[0].types
        if self.is_merged:

            def padded(*types: jax.ShapeDtypeStruct) -> PyTree:
                return types[0].update(shape=self.padded_shape(t.shape for t in types))

            state, constants = jax.tree.map(padded, *(cohort.types for cohort in self.cohorts))
            self.types = state, constants._replace(place=jax.ShapeDtypeStruct((), np.int32))

    def _merged_start(self, arrays: Named, hyper: Named, place: jax.Array) -> PyTree:
        sketches = [Sketch.of(cohort.beginning.staged) for cohort in self.cohorts]
        return run_sketches(sketches, place, self._bounds, 0, arrays, hyper)

    def _joined(self, wholes: Sequence[Block]) -> Block:
        """One block, from one for each cohort."""
        if not self.is_merged:
            return wholes[0]
        return joined([whole.resized(self.types, place) for place, whole in enumerate(wholes)])

    def _active_first(self, whole: Block, is_active: np.ndarray) -> list[Block]:
        assert PADDING not in whole.members
        rows = np.argsort(~is_active[whole.members], kind="stable")
        return cut(whole, rows, self.layout.size, self.placement)

    def _padded(self, count: int) -> int:
        return count + -count % member_devices(self.placement.mesh)

    def _staged_step(self, call: Call) -> Staged:
        def step(own: tuple[State, Constants], flags: jax.Array, common: Common) -> PyTree:
            state, constants = with_keys(own, self.types)
            return stored(
                under_flags(call.step, self.cohorts[0].averages, state, constants, flags, common)
            )

        return self._staged(call.step, step, _FLAGS, self.common(call.data, call.position))

    def _staged(self, fn: Hashable, call: Callable[..., PyTree], *args: PyTree) -> Staged:
        key = trace_key(fn, args)
        if key not in self._traces:
            given = stored_types(self.types), *jax.tree.map(whole_type, args)
            with tracing_for(self.placement.mesh):
                self._traces[key] = stage(call, *given)
        return self._traces[key]

    def _map(self, staged: Staged, own: int, donated: int) -> BlockMap:
        key = staged.program, self.layout.size
        if key not in self._maps:
            self._maps[key] = BlockMap(
                staged,
                self.options,
                blocks=self.layout,
                own=own,
                donated=donated,
                hardware=self.placement.hardware,
                shares_cores=self.shares_cores,
            )
        return self._maps[key]
