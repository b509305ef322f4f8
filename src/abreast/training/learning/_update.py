"""One update of one member, in two halves: the loss, and the optimizer's answer to its gradient.

A pack traces the halves for each kind, and takes the gradient only once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.programs.packs import Sketch
from abreast.training.driver import (
    Averages,
    Cohort,
    Constants,
    Either,
    Named,
    Own,
    Pack,
    Roles,
    State,
    as_reported,
    cast_like,
    named_leaves,
)
from abreast.training.learning._loss import Loss
from abreast.training.learning._optimizer import Offer, Optimizer, for_optax
from abreast.trees import PyTree, is_inexact, is_number

_PATIENT_STEPS = 100_000


class Lesson(NamedTuple):
    """What the loss sees in one update, besides the member's own arrays."""

    shared: Named
    batch: PyTree
    key: jax.Array


class _NeedsLesson(Exception):
    """The optimizer asks for the loss at other weights."""


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A loss for one kind. The cohorts that share it share its traces.

    Attributes:
        statistics: the names of the running statistics that a batch of one example leaves as they
            are, since it has no variance.
    """

    roles: Roles
    loss: Loss
    statistics: tuple[str, ...] = ()

    def __call__(
        self, weights: PyTree, others: Named, batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[jax.Array, Named]:
        """The loss, and the member's state afterwards."""
        arrays = self.roles.ordered(others, self.named(weights))
        after, value = self.loss.arrays_and_value(self.roles.kind, arrays, batch, key, hyper)
        skipped = self.statistics if len(jax.tree.leaves(batch)[0]) == 1 else ()
        return value, self.roles.pick(after, "state") | {name: others[name] for name in skipped}

    def assess(
        self, own: Own, constants: Constants, lesson: Lesson
    ) -> tuple[jax.Array, tuple[Named, jax.Array]]:
        """The loss, the member's state afterwards, and whether that holds a NaN."""
        others = {**lesson.shared, **constants.arrays, **own.arrays}
        given = others, lesson.batch, lesson.key, constants.hyper
        value, changed = self(self.weights(own.arrays), *given)
        checks = [jnp.isnan(x).any() for x in changed.values() if is_inexact(x)]
        return value, (changed, jnp.array(checks, bool).any())

    def weights(self, arrays: Named) -> PyTree:
        """Those of `arrays` that train, as optax holds them."""
        weights = {name: arrays[name] for name in self.roles.named("weight")}
        return for_optax(self.roles.kind.structure, self.roles.ordered(weights))

    def named(self, weights: PyTree) -> Named:
        """The reverse of `weights`."""
        return dict(zip(self.roles.named("weight"), jax.tree.leaves(weights), strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """An objective with its optimizer. The cohorts that share it share its traces.

    Attributes:
        conjugated: the names of the complex weights whose gradient is conjugated for the optimizer.
    """

    objective: Objective
    optimizer: Optimizer
    conjugated: frozenset[str] = frozenset()

    @property
    def roles(self) -> Roles:
        return self.objective.roles

    def start(self, arrays: Named, hyper: Named) -> optax.OptState:
        """The optimizer's first state. A Python number in it gets the type that it will have."""
        weights = self.objective.weights(arrays)
        state = self.optimizer.init(weights, hyper)
        if not any(map(is_number, leaves := jax.tree.leaves(state))):
            return state
        later = jax.tree.leaves(jax.eval_shape(self.changes, weights, state, weights, hyper)[1])
        pairs = zip(leaves, later, strict=True)
        typed = [jnp.full(like.shape, x, like.dtype) if is_number(x) else x for x, like in pairs]
        return jax.tree.unflatten(jax.tree.structure(state), typed)

    def changes(
        self, gradient: PyTree, state: optax.OptState, weights: PyTree, hyper: Named
    ) -> tuple[PyTree, optax.OptState]:
        """The optimizer's answer to a gradient, where the loss is the same at all weights."""
        extra = offers(jnp.ones(()), gradient, lambda _: jnp.ones(()))
        return self.optimizer.update(gradient, state, weights, hyper, extra)

    def with_conjugates(self, hyper: Named) -> "Update":
        """JAX's gradient for a complex weight is the conjugate of the way up, and optax leaves it.

        So it is conjugated, unless the optimizer does that itself. `hyper` has a row a member.
        """
        roles, objective = self.roles, self.objective
        stacked = roles.pick(roles.kind.arrays, "weight")
        if not (names := [name for name, x in stacked.items() if jnp.iscomplexobj(x)]):
            return self
        zeros = {name: jnp.zeros(x.shape[1:], x.dtype) for name, x in stacked.items()}
        weights = objective.weights(zeros)
        gradient = objective.weights({n: x + 1j if n in names else x for n, x in zeros.items()})

        def first_moves(hyper: Named) -> jax.Array:
            def step(carry: PyTree) -> PyTree:
                updates, state = self.changes(gradient, carry[1], weights, hyper)
                moves = [objective.named(updates)[name].imag.sum().astype(float) for name in names]
                return carry[0] + 1, cast_like(state, carry[1]), jnp.stack(moves)

            def is_still(carry: PyTree) -> PyTree:  # a schedule may begin at zero
                return (carry[0] < _PATIENT_STEPS) & ~jnp.any(carry[2])

            state = jax.tree.map(jnp.asarray, self.start(zeros, hyper))
            moves: jax.Array = jax.lax.while_loop(
                is_still, step, (0, state, jnp.zeros(len(names)))
            )[2]
            return moves

        moves = jax.lax.map(first_moves, hyper) if hyper else first_moves({})[None]
        is_undone = (np.asarray(moves) > 0).any(0)
        plain = frozenset(name for name, flag in zip(names, is_undone, strict=True) if not flag)
        return dataclasses.replace(self, conjugated=plain)

    def averages(self, names: Sequence[str], tree: jax.tree_util.PyTreeDef) -> Averages:
        """Those of any schedule-free optimizer, whose state has that tree and those leaves."""
        as_leaves: PyTree = {name: name for name in self.roles.names}
        own = self.objective.weights(as_leaves)
        by_path, found = dict(jax.tree.leaves_with_path(own)), {}
        for node in filter(
            _is_schedule_free, jax.tree.leaves(tree.unflatten(names), _is_schedule_free)
        ):
            for path, z in jax.tree.leaves_with_path(node.z):
                if path not in by_path:
                    raise TypeError(
                        "`optimizer` reshapes the weights for a schedule-free optimizer, so their "
                        "evaluation values cannot be found. Put the schedule-free one outermost."
                    )
                found[by_path[path]] = z, node.b1
        return found

    def descend(
        self,
        state: State,
        constants: Constants,
        gradient: Own,
        value: jax.Array,
        lesson: Lesson | None,
    ) -> tuple[Named, Named, jax.Array]:
        """The next weights and optimizer state, and whether those weights and `value` are finite.

        Few optimizers ask for the loss again, so most need no `lesson`, and one trace serves
        batches of every size.
        """
        objective = self.objective

        def value_fn(weights: PyTree) -> jax.Array:
            if lesson is None:
                raise _NeedsLesson
            own = Own(state.arrays | objective.named(weights))
            return objective.assess(own, constants, lesson)[0]

        slopes = {n: x.conj() if n in self.conjugated else x for n, x in gradient.arrays.items()}
        old, slope = objective.weights(state.arrays), objective.weights(slopes)
        names, tree = named_leaves(jax.eval_shape(self.start, state.arrays, constants.hyper))
        moments = tree.unflatten([state.optimizer[name] for name in names])
        extra = offers(value, slope, value_fn)
        updates, moments = self.optimizer.update(slope, moments, old, constants.hyper, extra)
        optimizer = dict(zip(names, jax.tree.leaves(moments), strict=True))
        for name, new in optimizer.items():
            if is_inexact(jnp.asarray(new)) and not is_inexact(state.optimizer[name]):
                raise TypeError(
                    f"`optimizer` starts {name} of its state as an integer, and then gives it a "
                    "fraction. Start it as a float."
                )
        weights = objective.named(optax.apply_updates(old, updates))
        checks = [jnp.isfinite(x).all() for x in (value, *weights.values())]
        return weights, optimizer, jnp.stack(checks).all()

    def sketches(self, cohort: Cohort, batch: PyTree) -> list[Sketch]:
        """The two halves, as a pack will ask for them."""
        state, constants = cohort.types[0], _without_rows(cohort.types[1])
        lesson = Lesson(cohort.shared, batch, constants.key)
        own = Own(state.arrays)
        loss = cohort.sketch(self.objective.assess, own, constants, lesson, derivatives=1)
        gradient = Own({name: state.arrays[name] for name in self.roles.named("weight")})
        given = state._replace(best={}), constants, gradient, loss.staged.result[0]
        try:
            return [loss, cohort.sketch(self.descend, *given, None)]
        except _NeedsLesson:
            return [loss, cohort.sketch(self.descend, *given, lesson)]


@dataclasses.dataclass(frozen=True, eq=False)
class PackUpdate:
    """The update of whichever member of a pack is running. `weights` names those that train."""

    weights: Sequence[str]
    assess: Callable[..., PyTree]
    descend: Callable[..., PyTree]

    @classmethod
    def of(cls, pack: Pack, updates: Sequence[Update]) -> "PackUpdate":
        assess = pack.merged([update.objective.assess for update in updates], derivatives=1)
        descend = pack.merged([update.descend for update in updates])
        return cls(updates[0].roles.named("weight"), assess, descend)

    def __call__(
        self, state: State, constants: Constants, lesson: Lesson | Either
    ) -> tuple[State, jax.Array]:
        """The next state, and the loss."""
        constants = _without_rows(constants)

        def of_weights(weights: Named) -> PyTree:
            return self.assess(Own(state.arrays | weights), constants, lesson)

        old = {name: state.arrays[name] for name in self.weights}
        (value, (changed, has_nan)), gradient = jax.value_and_grad(of_weights, has_aux=True)(old)
        given = state, constants, Own(gradient), value
        try:
            weights, optimizer, is_finite = self.descend(*given, None)
        except _NeedsLesson:
            weights, optimizer, is_finite = self.descend(*given, lesson)
        has_failed = has_nan | ~is_finite
        return state.advanced(weights | changed, optimizer, has_failed), as_reported(value)


def offers(value: jax.Array, gradient: PyTree, value_fn: Callable[..., jax.Array]) -> list[Offer]:
    """The extra arguments that line searches and schedules ask for, then Sophia, SAM and none."""
    return [
        {"value": value, "grad": gradient, "value_fn": value_fn},
        {"value": value, "obj_fn": value_fn},
        {"grad_fn": lambda weights, _step: jax.grad(value_fn)(weights)},
        {},
    ]


def _is_schedule_free(node: object) -> bool:
    return isinstance(node, optax.contrib.ScheduleFreeState)


def _without_rows(constants: Constants) -> Constants:
    """So that one trace serves folds of every size."""
    return constants._replace(rows=None, validation_rows=None)
