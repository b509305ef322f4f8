"""How one member is scored on held-out data. It is written for one, and mapped by the engine."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checks import with_count
from abreast.training.data import take_examples
from abreast.training.driver import Common, Constants, Named, Roles, Rows, State, as_reported
from abreast.training.learning._learner import batch_of
from abreast.training.learning._loss import Loss
from abreast.trees import PyTree, describe, in_inference_mode, is_array

Predict = Callable[[PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Examiner:
    """Measures one member. Changes to its state are dropped.

    Attributes:
        loss_batch: the examples that the loss sees at once; None for all that a call is given.
        predict_batch: likewise, for `predict`.
        is_streamed: whether a call is given one batch of many.
    """

    roles: Roles
    loss: Loss | None
    predict: Predict | None
    loss_batch: int | None
    predict_batch: int | None
    example_axis: str | None
    is_streamed: bool

    def __call__(self, state: State, constants: Constants, common: Common) -> PyTree:
        """The mean loss with its count, the outputs, and the shapes of those unpadded.

        Either of the first two may be None.
        """
        arrays = self.roles.ordered(common.shared, constants.arrays, state.arrays)
        mean = outputs = None
        if self.loss is not None:
            mean = self._mean_loss(arrays, constants, common)
        if self.predict is not None:
            outputs = self._all_outputs(arrays, common.data, constants.validation_rows)
        return mean, outputs, [list(map(np.int32, x.shape)) for x in jax.tree.leaves(outputs)]

    def score(self, arrays: PyTree, batch: PyTree, key: jax.Array, hyper: Named) -> jax.Array:
        assert self.loss is not None
        return self.loss.value_and_member(self.roles.kind, arrays, batch, key, hyper)[0]

    def outputs(self, arrays: PyTree, batch: PyTree) -> PyTree:
        assert self.predict is not None
        outputs = self.predict(in_inference_mode(self.roles.kind.structure.build(arrays)), batch)
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if not is_array(leaf) or leaf.shape[:1] != (_count(batch),):
                raise ValueError(
                    f"`predict` must give one output an example, on axis 0, but for member "
                    f"{self.roles.kind.members[0]} and {_count(batch)} examples it gives "
                    f"{describe(leaf)}. Reduce over examples in `metrics`."
                )
        return outputs

    def _mean_loss(self, arrays: PyTree, constants: Constants, common: Common) -> jax.Array:
        """The loss, and the count that it is a mean over."""
        (epoch, first), rows, size = common.position, constants.validation_rows, self.loss_batch
        key = jax.random.fold_in(constants.key, ~epoch)  # apart from every epoch's key
        examples = _count(common.data if rows is None else rows)
        size = min(size or examples, examples)

        def loss(rows: Rows, index: jax.Array | np.uint32) -> jax.Array:
            batch = batch_of(common.data, rows, self.example_axis)
            batch_key = jax.random.fold_in(key, first + index)
            score = functools.partial(self.score, arrays, key=batch_key, hyper=constants.hyper)
            is_whole = size == examples and not self.is_streamed
            value, count = (score(batch), 1) if is_whole else with_count(score, batch)
            # A masked mean of nothing may be NaN.
            return jnp.stack([as_reported(jnp.where(count == 0, 0, value)), as_reported(count)])

        if size == examples:
            return loss(rows, np.uint32(0))
        order = jnp.arange(examples) if rows is None else rows
        steps, rest = divmod(examples, size)
        batches = order[: steps * size].reshape(steps, size), np.arange(steps, dtype=np.uint32)
        values, counts = jax.lax.map(lambda each: loss(*each), batches).T
        total, count = (values * counts).sum(), counts.sum()
        if rest:
            value, last = loss(order[steps * size :], np.uint32(steps))
            total, count = total + value * last, count + last
        return jnp.stack([total / jnp.where(count == 0, 1, count), count])

    def _all_outputs(self, arrays: PyTree, data: PyTree, rows: Rows) -> PyTree:
        """The first examples fill up the last batch, so one trace serves all folds and batches."""

        def outputs(rows: Rows) -> PyTree:
            return self.outputs(arrays, batch_of(data, rows, self.example_axis))

        examples, size = _count(data if rows is None else rows), self.predict_batch
        if size is None or size >= examples:
            return outputs(rows)
        steps = math.ceil(examples / size)
        order = jax.lax.rem(jnp.arange(steps * size, dtype=np.int32), np.int32(examples))
        order = order if rows is None else take_examples(rows, order)

        def joined(batches: jax.Array) -> jax.Array:
            flat = batches.reshape(steps * size, *batches.shape[2:])
            return jax.lax.slice_in_dim(flat, 0, examples)  # `[:n]` may trace to no operation

        return jax.tree.map(joined, jax.lax.map(outputs, order.reshape(steps, size)))


def _count(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])
