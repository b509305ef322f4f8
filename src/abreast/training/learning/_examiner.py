"""How one member is scored on held-out data. It is written for one, and mapped by the engine."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.driver import Common, Constants, Named, Roles, Rows, State, as_reported
from abreast.training.learning._learner import batch_of
from abreast.training.learning._loss import Loss
from abreast.trees import PyTree, describe, is_array

Predict = Callable[[PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Examiner:
    """Measures one member. Changes to its state are dropped.

    Attributes:
        loss_batch: the examples that the loss sees at once; None for all that a call is given.
        predict_batch: likewise, for `predict`.
    """

    roles: Roles
    loss: Loss | None
    predict: Predict | None
    loss_batch: int | None
    predict_batch: int | None
    example_axis: str | None

    def __call__(self, state: State, constants: Constants, common: Common) -> PyTree:
        """The mean loss and the outputs, or None for either; and the shapes of those unpadded."""
        (epoch, first), rows = common.position, constants.validation_rows
        arrays = self.roles.ordered(common.shared, constants.arrays, state.arrays)
        key = jax.random.fold_in(constants.key, ~epoch)  # apart from every epoch's key

        def losses(batch: PyTree, index: jax.Array) -> jax.Array:
            batch_key = jax.random.fold_in(key, first + index)
            value = self.score(arrays, batch, batch_key, constants.hyper)
            return jnp.full(_count(batch), as_reported(value))

        mean = outputs = None
        if self.loss is not None:
            each = self._in_batches(losses, common.data, rows, self.loss_batch)
            mean = each[0] if self.loss_batch is None else each.mean()
        if self.predict is not None:
            outputs = self._in_batches(
                lambda batch, _: self.outputs(arrays, batch), common.data, rows, self.predict_batch
            )
        return mean, outputs, [list(map(np.int32, x.shape)) for x in jax.tree.leaves(outputs)]

    def score(self, arrays: PyTree, batch: PyTree, key: jax.Array, hyper: Named) -> jax.Array:
        assert self.loss is not None
        return self.loss.value_and_member(self.roles.kind, arrays, batch, key, hyper)[0]

    def outputs(self, arrays: PyTree, batch: PyTree) -> PyTree:
        assert self.predict is not None
        outputs = self.predict(self.roles.kind.structure.build(arrays), batch)
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if not is_array(leaf) or leaf.shape[:1] != (_count(batch),):
                raise ValueError(
                    f"`predict` must give one output an example, on axis 0, but for member "
                    f"{self.roles.kind.members[0]} and {_count(batch)} examples it gives "
                    f"{describe(leaf)}. Reduce over examples in `metrics`."
                )
        return outputs

    def _in_batches(
        self, fn: Callable[..., PyTree], data: PyTree, rows: Rows, size: int | None
    ) -> PyTree:
        """Joins `fn(batch, index)`, which has a row for each example, over batches of `size`."""

        def call(rows: Rows, index: jax.Array | np.uint32) -> PyTree:
            return fn(batch_of(data, rows, self.example_axis), index)

        examples = _count(data if rows is None else rows)
        if size is None or size >= examples:
            return call(rows, np.uint32(0))
        order = jnp.arange(examples) if rows is None else rows
        steps, rest = divmod(examples, size)
        batches = order[: steps * size].reshape(steps, size), np.arange(steps, dtype=np.uint32)
        full = jax.lax.map(lambda batch: call(*batch), batches)
        parts = [jax.tree.map(lambda x: x.reshape(steps * size, *x.shape[2:]), full)]
        if rest:
            parts.append(call(order[steps * size :], np.uint32(steps)))
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)


def _count(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])
