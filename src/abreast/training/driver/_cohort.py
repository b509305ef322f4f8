"""A cohort: the members of one kind that have equally many examples, in batches of one size."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from abreast.mapping import tracing_for
from abreast.programs import Staged, stage, zero_outputs
from abreast.programs.packs import Bounds, Candidate, Sketch, in_turns, run_sketches
from abreast.training.driver._arrays import (
    cast_like,
    named_leaves,
    stored,
    stored_types,
    trace_key,
    with_keys,
)
from abreast.training.driver._block import Block
from abreast.training.driver._roles import Roles, type_of_a_row, whole_type
from abreast.training.driver._roster import Beginning, Roster, rows_of
from abreast.training.driver._state import Averages, Constants, Named, Own, State
from abreast.trees import PyTree

# The optimizer's first state, from a member's changing arrays and its hyperparameters.
Start = Callable[[Named, Named], PyTree]


class Cohort:
    """Knows its members as they begin, and their true types. A `Pack` runs them.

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
        self.start, self._roster = start, roster
        arrays = roles.kind.select(places, members).arrays
        self.shared = roles.pick(arrays, "shared")
        changing = roles.pick(arrays, "weight", "state")
        keys, hyper = rows_of((roster.keys, roster.hyper), members)
        constants = Constants(roles.pick(arrays, "frozen"), keys, hyper, *rows)
        state = State(changing, {}, {}, np.zeros(len(members), bool))
        self.initial = Block(self.members, *stored((state, constants)))
        # A step would make a weak type strong, and the next call would compile again.
        array_types = jax.tree.map(lambda x: type_of_a_row(x, keeps_weak=False), changing)
        self._declare(array_types, jax.tree.map(type_of_a_row, constants))
        self.has_new_frozen_arrays = False
        self.averages: Averages = {}

    @property
    def likeness(self) -> Hashable:
        """Equal for cohorts whose arrays a block could hold together."""
        state, constants = self.types
        ragged = jax.tree.leaves((state, constants.arrays))
        ranks = tuple((array.dtype, array.ndim, array.weak_type) for array in ragged)
        return jax.tree.structure(self.types), tuple(self.shared), ranks

    @property
    def changed_names(self) -> list[str]:
        """Of the arrays that may no longer be those that its members began with."""
        frozen = self.roles.named("frozen") if self.has_new_frozen_arrays else []
        return self.roles.named("weight", "state") + frozen

    @functools.cached_property
    def starts_at_zero(self) -> bool:
        """Whether all of its optimizer's first state is zeros, as most are."""
        flags = self.beginning.staged.rebuild(zero_outputs(self.beginning.staged.program))
        return all(flags.optimizer.values())

    def at_zero(self) -> Block:
        """Its members' first state if they start at zero, with no program."""
        state, count = self.initial.state, len(self.members)
        types = stored_types(self.types[0].optimizer)
        zeros = jax.tree.map(lambda t: np.zeros((count, *t.shape), t.dtype), types)
        first = state._replace(optimizer=zeros, best=state.arrays if self.keeps_best else {})
        return Block(self.members, first, self.initial.constants)

    def sketch(self, fn: Callable[..., PyTree], *args: PyTree, derivatives: int = 0) -> Sketch:
        """Traces `fn` once. A `State`, `Constants` or `Own` in `args` gets this cohort's shapes."""
        types = jax.tree.map(whole_type, [self._with_true_shapes(arg) for arg in args])
        key, sketches = trace_key(fn, types), self._roster.sketches
        if key not in sketches:
            sketches[key] = Sketch.of(self._staged(fn, *types), derivatives > 0)
        return sketches[key]

    def candidate(self, work: Sequence[tuple[Sketch, int]], key: Hashable = None) -> Candidate:
        """`work` is all that a member runs, and how often. Those in a pack have equal keys."""
        sketches, repeats = zip(*work, strict=True)
        return Candidate(sketches, repeats, len(self.members), int(self.members[0]), key)

    def widen(self, hyper: Named) -> bool:
        """Takes on the dtypes of those hyperparameters, and says whether any is new."""
        state, constants = self.types
        if all(hyper[name].dtype == old.dtype for name, old in constants.hyper.items()):
            return False
        types: dict[str, Any] = {
            name: jax.ShapeDtypeStruct(old.shape, hyper[name].dtype, weak_type=old.weak_type)
            for name, old in constants.hyper.items()
        }
        self._declare(state.arrays, constants._replace(hyper=types))
        return True

    def _with_true_shapes(self, value: PyTree) -> PyTree:
        def like(named: Named, types: Named) -> dict[str, Any]:
            return {n: whole_type(x).update(shape=types[n].shape) for n, x in named.items()}

        state, constants = self.types
        if isinstance(value, Own):
            return Own(like(value.arrays, state.arrays))
        if isinstance(value, Constants):
            if value.rows is not None:
                value = value._replace(rows=constants.rows)
            if value.validation_rows is not None:
                value = value._replace(validation_rows=constants.validation_rows)
            return value._replace(arrays=like(value.arrays, constants.arrays), place=None)
        if isinstance(value, State):
            arrays, optimizer, best = map(like, value[:3], state[:3])
            return State(arrays, optimizer, best, value.is_halted)
        return value

    def _declare(self, arrays: Named, constants: Constants) -> None:
        """Sets `types`, which are one member's, as its functions see them."""
        key = trace_key(self.start, (arrays, constants.hyper))
        if key not in self._roster.beginnings:
            self._roster.beginnings[key] = self._new_beginning(arrays, constants.hyper)
        self.beginning = self._roster.beginnings[key]
        self.types: tuple[State, Constants] = self.beginning.types, constants

    def _new_beginning(self, arrays: Named, hyper: Named) -> Beginning:
        found = []

        def start(given: Named, hyper: Named) -> PyTree:
            given = with_keys(given, arrays)
            state = jax.tree.map(jax.numpy.asarray, self.start(given, hyper))
            names, tree = named_leaves(state)
            optimizer = dict(zip(names, jax.tree.leaves(state), strict=True))
            first = State(given, optimizer, given if self.keeps_best else {}, np.False_)
            first = cast_like(first, first)
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first)
            found.append((types, names, tree))
            return stored(first)

        staged = self._staged(start, stored_types(arrays), hyper)
        return Beginning(staged, *found[0])

    def _staged(self, fn: Callable[..., PyTree], *types: PyTree) -> Staged:
        with tracing_for(self._roster.placement.mesh):
            return stage(fn, *types)


class Either(NamedTuple):
    """An argument of a `Merged`, of which a member takes the corner with one of two types.

    Attributes:
        types: for each cohort, the two.
    """

    padded: PyTree
    types: Sequence[tuple[PyTree, PyTree]]
    is_second: jax.Array


@dataclasses.dataclass(frozen=True)
class Merged:
    """A function for each cohort of a pack, as one. It takes `Constants` among padded arrays."""

    fns: tuple[Callable[..., PyTree], ...]
    derivatives: int
    cohorts: Sequence[Cohort] = dataclasses.field(compare=False)
    bounds: Bounds = dataclasses.field(compare=False)

    def __call__(self, *args: PyTree) -> PyTree:
        (place,) = (arg.place for arg in args if isinstance(arg, Constants))
        assert place is not None
        args = tuple(
            arg._replace(place=None) if isinstance(arg, Constants) else arg for arg in args
        )
        either = next((arg for arg in args if isinstance(arg, Either)), None)
        sketches, bounds = self._sketches(args, 0), self.bounds
        if either is not None:
            sketches, bounds = in_turns(sketches, self._sketches(args, 1), bounds)
            place = 2 * place + either.is_second.astype(place.dtype)
        padded = [arg.padded if isinstance(arg, Either) else arg for arg in args]
        return run_sketches(sketches, place, bounds, self.derivatives, *padded)

    def _sketches(self, args: Sequence[PyTree], choice: int) -> list[Sketch]:
        sketches = []
        for place, (cohort, fn) in enumerate(zip(self.cohorts, self.fns, strict=True)):
            own = [arg.types[place][choice] if isinstance(arg, Either) else arg for arg in args]
            sketches.append(cohort.sketch(fn, *own, derivatives=self.derivatives))
        return sketches
