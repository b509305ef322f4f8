"""A cohort: the members that run one program, in blocks of one size."""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from abreast.mapping import BlockLayout, BlockMap, Plan, plan_blocks, tracing_for
from abreast.programs import Staged, stage
from abreast.training.driver._arrays import cast_like, named_leaves, stored, stored_types, with_keys
from abreast.training.driver._block import PADDING, Block, cut, joined
from abreast.training.driver._roles import Roles, type_of_a_row, whole_type
from abreast.training.driver._roster import Roster, rows_of
from abreast.training.driver._state import Common, Constants, Named, State, Step, under_flags
from abreast.trees import PyTree, member_devices, signature

# The optimizer's first state, from a member's changing arrays and its hyperparameters.
Start = Callable[[Named, Named], PyTree]
# What is found for one member after an epoch.
Measure = Callable[[State, Constants, Common], PyTree]
_FLAGS = jax.ShapeDtypeStruct((2,), np.bool_)


class Call(NamedTuple):
    """One call of a step for each block, and what its report weighs in the epoch's mean."""

    step: Step
    data: PyTree
    position: np.ndarray
    weight: int


class Cohort:
    """Holds its members' arrays, and compiles functions of one member for a block of them.

    It is built in two stages, since the best block depends on the step and on the other cohorts:
    `plan`, and then `begin`.

    Args:
        places: the rows of the kind in `roles` that it holds.
        rows: for training and for validation, the examples of each of those; or None for all.
    """

    def __init__(
        self,
        roster: Roster,
        roles: Roles,
        places: Sequence[int],
        start: Start = lambda arrays, hyper: (),
        keeps_best: bool = False,
        rows: PyTree = (None, None),
    ) -> None:
        members = [roles.kind.members[place] for place in places]
        self.roles, self.members, self.keeps_best = roles, np.array(members), keeps_best
        self.options, self.placement, self._start = roster.options, roster.placement, start
        arrays = roles.kind.select(places, members).arrays
        self.shared = self.placement.whole(roles.pick(arrays, "shared"))
        changing = roles.pick(arrays, "weight", "state")
        keys, hyper = rows_of((roster.keys, roster.hyper), members)
        constants = Constants(roles.pick(arrays, "frozen"), keys, hyper, *rows)
        state = State(changing, {}, {}, np.zeros(len(members), bool))
        self.initial = Block(self.members, *stored((state, constants)))
        # A step would make a weak type strong, and the next call would compile again.
        array_types = jax.tree.map(lambda x: type_of_a_row(x, keeps_weak=False), changing)
        self._declare(array_types, jax.tree.map(type_of_a_row, constants))
        self.blocks: list[Block] = []
        self.layout, self.shares_cores = BlockLayout(self._padded(len(members)), False), False
        self.has_new_frozen_arrays = False
        self._maps: dict[Hashable, BlockMap] = {}
        self._first_step: BlockMap | None = None

    def plan(self, call: Call, repeats: int) -> None:
        """Chooses the block for `call`, whose loops of unknown length go round `repeats` times."""
        if self.placement.has_lanes:
            program = self._staged_step(call).program
            own = len(jax.tree.leaves(self.types)) + 1
            self.layout = plan_blocks(program, own, len(self.members), repeats, self.options)

    def begin(self) -> None:
        """Gives each member its first state, in arrays of our own."""
        rows = np.arange(len(self.members))
        self.blocks = cut(self.initial, rows, self.layout.size, self.placement)
        for block in self.blocks:
            block.state = self.start_map()(block.state.arrays, block.constants.hyper)

    def start_map(self) -> BlockMap:
        """`(arrays, hyper) -> state`, which is the first."""
        types = self.types[0].arrays, self.types[1].hyper
        return self._map(self._staged_start, len(jax.tree.leaves(types)), 0)

    def step_map(self, call: Call) -> BlockMap:
        """`(state, constants, flags, common) -> (state, report)`, which uses up `state`."""
        own, donated = len(jax.tree.leaves(self.types)) + 1, len(jax.tree.leaves(self.types[0]))
        program = self._map(self._staged_step(call), own, donated)
        self._first_step = self._first_step or program
        return program

    def measure_map(self, measure: Measure, common: Common) -> BlockMap:
        """`(state, constants, common) -> result`."""

        def call(own: tuple[State, Constants], common: Common) -> PyTree:
            state, constants = with_keys(own, self.types)
            return measure(state, constants, common)

        staged = self._staged(measure, call, common)
        return self._map(staged, len(jax.tree.leaves(self.types)), 0)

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

    def locate(self, member: int) -> tuple[Block, int]:
        """The block and row of one of its members."""
        block = next(block for block in self.blocks if member in block.members)
        return block, int(np.flatnonzero(block.members == member)[0])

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
        if self.placement.backend == "cpu" or not count or 2 * count > self.layout.size:
            return 0, 0
        compiling = sum(program.compile_seconds or 0 for program in self._maps.values())
        return 1 - count / self.layout.size, compiling

    def shrink(self, is_active: np.ndarray) -> None:
        """Fits one block to the active members. Its programs compile again."""
        self.layout = self.layout._replace(size=self._padded(int(is_active[self.members].sum())))
        self._maps = {}
        self.blocks = self._active_first(joined(self.blocks), is_active)

    def load(self, whole: Block, is_active: np.ndarray) -> None:
        """Takes the rows of all members from the host. A hyperparameter may have a wider type."""
        self._widen(whole.constants.hyper)
        state, constants = jax.tree.map(
            lambda x, like: x.astype(like.dtype, copy=False),
            (whole.state, whole.constants),
            stored_types(self.types),
        )
        self.blocks = self._active_first(Block(whole.members, state, constants), is_active)

    def copy(self) -> "Cohort":
        """One with the same programs, whose steps leave this one as it is."""
        other = copy.copy(self)
        states = self.placement.copied_rows([block.state for block in self.blocks])
        pairs = zip(self.blocks, states, strict=True)
        other.blocks = [Block(block.members, state, block.constants) for block, state in pairs]
        return other

    def _active_first(self, whole: Block, is_active: np.ndarray) -> list[Block]:
        assert PADDING not in whole.members
        rows = np.argsort(~is_active[whole.members], kind="stable")
        return cut(whole, rows, self.layout.size, self.placement)

    def _padded(self, count: int) -> int:
        return count + -count % member_devices(self.placement.mesh)

    def _widen(self, hyper: Named) -> None:
        state, constants = self.types
        if any(hyper[name].dtype != old.dtype for name, old in constants.hyper.items()):
            types: dict[str, Any] = {
                name: jax.ShapeDtypeStruct(old.shape, hyper[name].dtype, weak_type=old.weak_type)
                for name, old in constants.hyper.items()
            }
            self._declare(state.arrays, constants._replace(hyper=types))

    def _declare(self, arrays: Named, constants: Constants) -> None:
        """Sets `types`, which are one member's, as its functions see them."""

        def start(given: Named, hyper: Named) -> PyTree:
            given = with_keys(given, arrays)
            state = jax.tree.map(jax.numpy.asarray, self._start(given, hyper))
            self.optimizer_names, self.optimizer_tree = named_leaves(state)
            optimizer = dict(zip(self.optimizer_names, jax.tree.leaves(state), strict=True))
            first = State(given, optimizer, given if self.keeps_best else {}, np.False_)
            first = cast_like(first, first)
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first)
            self.types: tuple[State, Constants] = types, constants
            return stored(first)

        with tracing_for(self.placement.mesh):
            self._staged_start = stage(start, stored_types(arrays), constants.hyper)
        self._traces: dict[Hashable, Staged] = {}

    def _staged_step(self, call: Call) -> Staged:
        def step(own: tuple[State, Constants], flags: jax.Array, common: Common) -> PyTree:
            state, constants = with_keys(own, self.types)
            return stored(under_flags(call.step, state, constants, flags, common))

        return self._staged(call.step, step, _FLAGS, self.common(call.data, call.position))

    def _staged(self, fn: Hashable, call: Callable[..., PyTree], *args: PyTree) -> Staged:
        arrays, tree = jax.tree.flatten(args)
        key = fn, tree, tuple(map(signature, arrays))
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
                backend=self.placement.backend,
                shares_cores=self.shares_cores,
            )
        return self._maps[key]
