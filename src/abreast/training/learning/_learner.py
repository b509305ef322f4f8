"""How one member trains. Everything here is written for one member, and mapped by the engine."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from abreast.programs.packs import Sketch
from abreast.training.data import shuffled, take_examples
from abreast.training.driver import (
    Cohort,
    Common,
    Constants,
    Either,
    Named,
    Own,
    Pack,
    Roles,
    Rows,
    State,
    as_reported,
    mean_over_steps,
    named_leaves,
)
from abreast.training.learning._loss import Loss
from abreast.training.learning._optimizer import Offer, Optimizer, for_optax
from abreast.trees import PyTree, is_inexact, signature

Outcome = tuple[State, list[jax.Array]]


class Lesson(NamedTuple):
    """What the loss sees in one update, besides the member's own arrays."""

    shared: Named
    batch: PyTree
    key: jax.Array


class _NeedsLesson(Exception):
    """The optimizer asks for the loss at other weights."""


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """The steps that train one member: each public method that takes a `Common` is one.

    A position is a pass over the data and a batch in it.

    Attributes:
        examples: how many the member trains on; of a stream, how many its first batch has.
        batch_size: at most `examples`.
        example_axis: the axis of the mesh that splits each batch, if any.
        merged: for a pack, what stands in for `assess` and `descend`.
        pads_short_batch: whether those can take a short batch padded to a full one.
    """

    roles: Roles
    loss: Loss
    optimizer: Optimizer
    examples: int
    batch_size: int
    steps_per_epoch: int | None
    example_axis: str | None
    merged: tuple[Callable[..., PyTree], Callable[..., PyTree]] | None = None
    pads_short_batch: bool = False

    @property
    def batches(self) -> int:
        """In one pass over the member's examples, with a short last one."""
        return math.ceil(self.examples / self.batch_size)

    @property
    def rest(self) -> int:
        """The examples in a short last batch, or 0."""
        return self.examples % self.batch_size

    def start(self, arrays: Named, hyper: Named) -> optax.OptState:
        return self.optimizer.init(self.weights(arrays), hyper)

    def one_batch(self, state: State, constants: Constants, common: Common) -> Outcome:
        """One update on all that it is given, in the order given."""
        rows, key = self._batch_at(self.examples, constants, *common.position)
        state, value = self._update(state, constants, common, rows, key)
        return state, [value]

    def full_batches(self, state: State, constants: Constants, common: Common) -> Outcome:
        key = jax.random.fold_in(constants.key, common.position[0])
        positions = jnp.arange(self.examples - self.rest)
        order = self._rows(constants, key, positions).reshape(-1, self.batch_size)

        def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
            rows = jax.lax.dynamic_index_in_dim(order, batch, keepdims=False)
            return self._update(state, constants, common, rows, jax.random.fold_in(key, batch))

        state, mean = mean_over_steps(step, state, 0, len(order))
        return state, [mean]

    def all_batches(self, state: State, constants: Constants, common: Common) -> Outcome:
        """For a pack, which pads the short batch too, and so compiles one update and not two."""
        key = jax.random.fold_in(constants.key, common.position[0])
        positions = jnp.minimum(jnp.arange(self.batches * self.batch_size), self.examples - 1)
        order = self._rows(constants, key, positions).reshape(-1, self.batch_size)
        full, short = (n * self.batches / self.examples for n in (self.batch_size, self.rest))

        def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
            rows = jax.lax.dynamic_index_in_dim(order, batch, keepdims=False)
            is_short = batch == len(order) - 1
            given = rows, jax.random.fold_in(key, batch), is_short
            state, value = self._update(state, constants, common, *given)
            return state, value * jnp.where(is_short, short, full)

        state, mean = mean_over_steps(step, state, 0, len(order))
        return state, [mean]

    def short_batch(self, state: State, constants: Constants, common: Common) -> Outcome:
        last = np.uint32(self.batches - 1)
        rows, key = self._batch_at(self.rest, constants, common.position[0], last)
        state, value = self._update(state, constants, common, rows, key)
        return state, [value]

    def cycled_batches(self, state: State, constants: Constants, common: Common) -> Outcome:
        """`steps_per_epoch` updates, which begin a new pass whenever one ends."""
        assert self.steps_per_epoch is not None
        first_pass, first_batch = common.position

        def update(size: int, state: State, number: jax.Array, batch: jax.Array) -> PyTree:
            rows, key = self._batch_at(size, constants, number, batch)
            state, value = self._update(state, constants, common, rows, key)
            return state, jnp.stack([value * size, as_reported(size)])

        full, short = (functools.partial(update, size) for size in (self.batch_size, self.rest))

        def step(state: State, index: jax.Array) -> PyTree:
            passes, batch = jnp.divmod(first_batch + index, np.uint32(self.batches))
            given = state, first_pass + passes, batch
            if not self.rest:
                return full(*given)
            return jax.lax.cond(batch == self.batches - 1, short, full, *given)

        state, (total, examples) = mean_over_steps(step, state, 0, self.steps_per_epoch, (2,))
        return state, [total / examples]

    def weights(self, arrays: Named) -> PyTree:
        """Those of `arrays` that train, as optax holds them."""
        weights = {name: arrays[name] for name in self.roles.named("weight")}
        return for_optax(self.roles.kind.structure, self.roles.ordered(weights))

    def objective(
        self, weights: PyTree, others: Named, batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[jax.Array, Named]:
        """The loss, and the member's state afterwards."""
        arrays = self.roles.ordered(others, self._named(weights))
        after, value = self.loss.arrays_and_value(self.roles.kind, arrays, batch, key, hyper)
        return value, self.roles.pick(after, "state")

    def _named(self, weights: PyTree) -> Named:
        return dict(zip(self.roles.named("weight"), jax.tree.leaves(weights), strict=True))

    def _rows(self, constants: Constants, key: jax.Array, positions: jax.Array) -> jax.Array:
        """The examples at those positions of the pass with that key."""
        rows = shuffled(key, positions, self.examples)
        return rows if constants.rows is None else take_examples(constants.rows, rows)

    def _batch_at(
        self, size: int, constants: Constants, number: ArrayLike, batch: jax.Array | np.uint32
    ) -> tuple[Rows, jax.Array]:
        """The examples and the key of that batch, of `size` examples, in that pass."""
        key, rows = jax.random.fold_in(constants.key, number), constants.rows
        if self.batches > 1:
            positions = batch * np.uint32(self.batch_size) + jnp.arange(size, dtype=np.uint32)
            rows = self._rows(constants, key, positions)
        return rows, jax.random.fold_in(key, batch)

    def _update(
        self,
        state: State,
        constants: Constants,
        common: Common,
        rows: Rows,
        key: jax.Array,
        is_short: jax.Array | None = None,
    ) -> tuple[State, jax.Array]:
        lesson: PyTree = Lesson(common.shared, batch_of(common.data, rows, self.example_axis), key)
        if is_short is not None:
            short = lesson._replace(batch=batch_type(lesson.batch, self.rest))
            lesson = Either(lesson, short, is_short)
        assess, descend = self.merged or (self.assess, self.descend)

        def of_weights(weights: Named) -> PyTree:
            return assess(Own(state.arrays | weights), constants, lesson)

        old = {name: state.arrays[name] for name in self.roles.named("weight")}
        (value, (changed, has_nan)), gradient = jax.value_and_grad(of_weights, has_aux=True)(old)
        given = state, constants, Own(gradient), value
        try:
            weights, optimizer, is_finite = descend(*given, None)
        except _NeedsLesson:
            weights, optimizer, is_finite = descend(*given, lesson)
        has_failed = has_nan | ~is_finite
        return state.advanced(weights | changed, optimizer, has_failed), as_reported(value)

    def assess(
        self, own: Own, constants: Constants, lesson: Lesson
    ) -> tuple[jax.Array, tuple[Named, jax.Array]]:
        """The loss, the member's state afterwards, and whether that holds a NaN."""
        others = {**lesson.shared, **constants.arrays, **own.arrays}
        given = others, lesson.batch, lesson.key, constants.hyper
        value, changed = self.objective(self.weights(own.arrays), *given)
        checks = [jnp.isnan(x).any() for x in changed.values() if is_inexact(x)]
        return value, (changed, jnp.array(checks, bool).any())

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

        def value_fn(weights: PyTree) -> jax.Array:
            if lesson is None:
                raise _NeedsLesson
            return self.assess(Own(state.arrays | self._named(weights)), constants, lesson)[0]

        old, slope = self.weights(state.arrays), self.weights(gradient.arrays)
        names, tree = named_leaves(jax.eval_shape(self.start, state.arrays, constants.hyper))
        moments = tree.unflatten([state.optimizer[name] for name in names])
        extra = offers(value, slope, value_fn)
        updates, moments = self.optimizer.update(slope, moments, old, constants.hyper, extra)
        optimizer = dict(zip(names, jax.tree.leaves(moments), strict=True))
        weights = self._named(optax.apply_updates(old, updates))
        checks = [jnp.isfinite(x).all() for x in (value, *weights.values())]
        return weights, optimizer, jnp.stack(checks).all()

    def sketches(self, cohort: Cohort, batch: PyTree) -> list[Sketch]:
        """The two halves of an update, as a pack will ask for them."""
        (state, constants), names = cohort.types, self.roles.named("weight")
        lesson = Lesson(cohort.shared, batch, constants.key)
        loss = cohort.sketch(self.assess, Own(state.arrays), constants, lesson, derivatives=1)
        gradient = Own({name: state.arrays[name] for name in names})
        given = state._replace(best={}), constants, gradient, loss.staged.result[0]
        try:
            return [loss, cohort.sketch(self.descend, *given, None)]
        except _NeedsLesson:
            return [loss, cohort.sketch(self.descend, *given, lesson)]


def learner_of(pack: Pack, learners: Sequence[Learner], pads_short_batch: bool) -> Learner:
    """For a whole pack: only the halves of an update are traced for each kind, not its gradient."""
    if not pack.is_merged:
        return learners[0]
    assess = pack.merged([each.assess for each in learners], derivatives=1)
    descend = pack.merged([each.descend for each in learners])
    return dataclasses.replace(
        learners[0], merged=(assess, descend), pads_short_batch=pads_short_batch
    )


def batch_type(sample: PyTree, size: int) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), signature(x)[1]), sample
    )


def offers(value: jax.Array, gradient: PyTree, value_fn: Callable[..., jax.Array]) -> list[Offer]:
    """The extra arguments that line searches and schedules ask for, that SAM does, and none."""
    return [
        {"value": value, "grad": gradient, "value_fn": value_fn},
        {"grad_fn": lambda weights, _step: jax.grad(value_fn)(weights)},
        {},
    ]


def batch_of(data: PyTree, rows: Rows, example_axis: str | None) -> PyTree:
    batch = data if rows is None else take_examples(data, rows)
    if example_axis is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, jax.P(example_axis))
