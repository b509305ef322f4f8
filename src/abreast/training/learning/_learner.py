"""How one member goes through its examples. It is written for one, and mapped by the engine."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.programs.packs import own_number
from abreast.training.data import shuffled, take_examples
from abreast.training.driver import (
    Common,
    Constants,
    Either,
    Rows,
    State,
    as_reported,
    mean_over_steps,
)
from abreast.training.learning._update import Lesson, PackUpdate
from abreast.trees import PyTree, signature

Outcome = tuple[State, list[jax.Array]]


class Batches(NamedTuple):
    """How a pass over a member's examples is cut.

    Attributes:
        examples: how many it trains on; of a stream, how many its first batch has.
        size: at most `examples`.
    """

    examples: int
    size: int

    @property
    def steps(self) -> int:
        """With a short last batch."""
        return math.ceil(self.examples / self.size)

    @property
    def rest(self) -> int:
        """The examples in a short last batch, or 0."""
        return self.examples % self.size

    @property
    def last(self) -> int:
        """The examples in the last batch, short or not."""
        return self.rest or self.size


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """The steps of members whose passes are cut alike: each public method is one.

    A position is a pass over the data and a batch in it.

    Attributes:
        example_axis: the axis of the mesh that splits each batch, if any.
    """

    update: PackUpdate
    batches: Batches
    steps_per_epoch: int | None
    example_axis: str | None

    def one_batch(self, state: State, constants: Constants, common: Common) -> Outcome:
        """One update on all that it is given, in the order given."""
        rows, key = self._batch_at(self.batches.examples, constants, *common.position)
        state, value = self._update(state, constants, common, rows, key)
        return state, [value]

    def full_batches(self, state: State, constants: Constants, common: Common) -> Outcome:
        key = jax.random.fold_in(constants.key, common.position[0])
        positions = jnp.arange(self.batches.examples - self.batches.rest)
        order = self._rows(constants, key, positions).reshape(-1, self.batches.size)

        def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
            rows = jax.lax.dynamic_index_in_dim(order, batch, keepdims=False)
            return self._update(state, constants, common, rows, jax.random.fold_in(key, batch))

        state, mean = mean_over_steps(step, state, 0, len(order))
        return state, [mean]

    def short_batch(self, state: State, constants: Constants, common: Common) -> Outcome:
        last = np.uint32(self.batches.steps - 1)
        rows, key = self._batch_at(self.batches.rest, constants, common.position[0], last)
        state, value = self._update(state, constants, common, rows, key)
        return state, [value]

    def cycled_batches(self, state: State, constants: Constants, common: Common) -> Outcome:
        """`steps_per_epoch` updates, which begin a new pass whenever one ends."""
        assert self.steps_per_epoch is not None
        (first_pass, first_batch), batches = common.position, self.batches

        def update(size: int, state: State, number: jax.Array, batch: jax.Array) -> PyTree:
            rows, key = self._batch_at(size, constants, number, batch)
            state, value = self._update(state, constants, common, rows, key)
            return state, jnp.stack([value * size, as_reported(size)])

        full, short = (functools.partial(update, size) for size in (batches.size, batches.rest))

        def step(state: State, index: jax.Array) -> PyTree:
            passes, batch = jnp.divmod(first_batch + index, np.uint32(batches.steps))
            given = state, first_pass + passes, batch
            if not batches.rest:
                return full(*given)
            return jax.lax.cond(batch == batches.steps - 1, short, full, *given)

        state, (total, examples) = mean_over_steps(step, state, 0, self.steps_per_epoch, (2,))
        return state, [total / examples]

    def _rows(self, constants: Constants, key: jax.Array, positions: jax.Array) -> jax.Array:
        """The examples at those positions of the pass with that key."""
        return _own_rows(constants, shuffled(key, positions, self.batches.examples))

    def _batch_at(
        self, size: int, constants: Constants, number: ArrayLike, batch: jax.Array | np.uint32
    ) -> tuple[Rows, jax.Array]:
        """The examples and the key of that batch, of `size` examples, in that pass."""
        key, rows = jax.random.fold_in(constants.key, number), constants.rows
        if self.batches.steps > 1:
            positions = batch * np.uint32(self.batches.size) + jnp.arange(size, dtype=np.uint32)
            rows = self._rows(constants, key, positions)
        return rows, jax.random.fold_in(key, batch)

    def _update(
        self, state: State, constants: Constants, common: Common, rows: Rows, key: jax.Array
    ) -> tuple[State, jax.Array]:
        lesson = Lesson(common.shared, batch_of(common.data, rows, self.example_axis), key)
        return self.update(state, constants, lesson)


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedPass:
    """A step that makes a whole pass, with batches of every size padded to one.

    So a pack compiles one update, whatever its members' batch sizes, folds and short batches.

    Attributes:
        batches: those of each cohort.
        padded_size: at least the largest batch.
    """

    update: PackUpdate
    batches: Sequence[Batches]
    padded_size: int

    def __call__(self, state: State, constants: Constants, common: Common) -> Outcome:
        place = constants.place
        assert place is not None
        numbers = zip(*((b.examples, b.size, b.steps, b.last) for b in self.batches), strict=True)
        examples, size, steps, last = (own_number(column, place) for column in numbers)
        key = jax.random.fold_in(constants.key, common.position[0])
        longest = max(each.examples for each in self.batches)
        positions = jnp.minimum(jnp.arange(longest + self.padded_size), examples - 1)
        in_turn = jnp.where(steps == 1, positions, shuffled(key, positions, examples))
        order = _own_rows(constants, in_turn)

        def step(state: State, batch: jax.Array) -> tuple[State, jax.Array]:
            start = batch * size.astype(np.uint32)
            rows = jax.lax.dynamic_slice_in_dim(order, start, self.padded_size)
            given = take_examples(common.data, rows)
            lesson = Lesson(common.shared, given, jax.random.fold_in(key, batch))
            is_last = batch == (steps - 1).astype(np.uint32)
            state, value = self.update(state, constants, self._cut(lesson, is_last))
            share = as_reported(jnp.where(is_last, last, size)) / as_reported(examples)
            return state, value * share * as_reported(steps)

        state, mean = mean_over_steps(step, state, 0, steps)
        return state, [mean]

    def _cut(self, lesson: Lesson, is_last: jax.Array) -> Either:
        def of(size: int) -> Lesson:
            return lesson._replace(batch=batch_type(lesson.batch, size))

        return Either(lesson, [(of(each.size), of(each.last)) for each in self.batches], is_last)


def _own_rows(constants: Constants, positions: jax.Array) -> jax.Array:
    return positions if constants.rows is None else take_examples(constants.rows, positions)


def batch_type(sample: PyTree, size: int) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), signature(x)[1]), sample
    )


def batch_of(data: PyTree, rows: Rows, example_axis: str | None) -> PyTree:
    batch = data if rows is None else take_examples(data, rows)
    if example_axis is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, jax.P(example_axis))
