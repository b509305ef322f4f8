"""The programs that score one member on held-out examples. Changes to its state are dropped."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.checks import with_count
from abreast.training.data import batch_of, count_of, take_examples
from abreast.training.state import Inputs, Named, as_reported
from abreast.training.trace._loss import Loss
from abreast.trees import Kind, PyTree, describe, in_inference_mode, is_array

Predict = Callable[[PyTree, PyTree], PyTree]
Metric = Callable[[PyTree, PyTree], float | np.number | np.ndarray | jax.Array]


def mean_loss(
    kind: Kind,
    loss: Loss,
    is_streamed: bool,
    example_axis: str | None,
    examples: int,
    size: int,
    # The rest are the inputs of the program.
    arrays: Sequence[jax.Array],
    key: jax.Array,
    hyper: Named,
    start: jax.Array | None,
    inputs: Inputs,
) -> jax.Array:
    """The loss on that many examples, `size` at a time, and the count that it is a mean over."""
    (epoch, first), rows = inputs.position, _own_rows(inputs, start, examples)
    key = jax.random.fold_in(key, ~epoch)  # apart from every epoch's key

    def on_batch(rows: jax.Array | None, index: jax.Array | np.uint32) -> jax.Array:
        batch = batch_of(inputs.data, rows, example_axis)
        batch_key = jax.random.fold_in(key, first + index)
        score = functools.partial(loss.value, kind, arrays, key=batch_key, hyper=hyper)
        is_whole = size == examples and not is_streamed
        value, count = (score(batch), 1) if is_whole else with_count(score, batch)
        # A masked mean of nothing may be NaN.
        return jnp.stack([as_reported(jnp.where(count == 0, 0, value)), as_reported(count)])

    if size == examples:
        return on_batch(rows, np.uint32(0))
    order = jnp.arange(examples) if rows is None else rows
    steps, rest = divmod(examples, size)
    batches = order[: steps * size].reshape(steps, size), np.arange(steps, dtype=np.uint32)
    values, counts = jax.lax.map(lambda each: on_batch(*each), batches).T
    total, count = (values * counts).sum(), counts.sum()
    if rest:
        value, last = on_batch(order[steps * size :], np.uint32(steps))
        total, count = total + value * last, count + last
    return jnp.stack([total / jnp.where(count == 0, 1, count), count])


def all_outputs(
    kind: Kind,
    predict: Predict,
    example_axis: str | None,
    examples: int,
    size: int,
    # The rest are the inputs of the program.
    arrays: Sequence[jax.Array],
    start: jax.Array | None,
    inputs: Inputs,
) -> tuple[PyTree, list[list[np.int32]]]:
    """The outputs for that many examples, `size` at a time, and their shapes without padding.

    The first examples fill up the last batch, so one trace of `predict` serves all batches.
    """

    def on_batch(rows: jax.Array | None) -> PyTree:
        return outputs_of(kind, predict, arrays, batch_of(inputs.data, rows, example_axis))

    def in_order(batches: jax.Array) -> jax.Array:
        flat = batches.reshape(steps * size, *batches.shape[2:])
        return jax.lax.slice_in_dim(flat, 0, examples)  # `[:n]` may trace to no operation

    steps = math.ceil(examples / size)
    if steps == 1:
        outputs = on_batch(_own_rows(inputs, start, examples))
    else:
        order = jax.lax.rem(jnp.arange(steps * size, dtype=np.int32), np.int32(examples))
        order = order if start is None else take_examples(inputs.rows, start + order)
        outputs = jax.tree.map(in_order, jax.lax.map(on_batch, order.reshape(steps, size)))
    return outputs, [list(map(np.int32, x.shape)) for x in jax.tree.leaves(outputs)]


def outputs_of(kind: Kind, predict: Predict, arrays: Sequence[object], batch: PyTree) -> PyTree:
    """What `predict` gives for one member in inference mode."""
    outputs = predict(in_inference_mode(kind.structure.build(arrays)), batch)
    for leaf in jax.tree.leaves(outputs) or [outputs]:
        if not is_array(leaf) or leaf.shape[:1] != (count_of(batch),):
            raise ValueError(
                f"`predict` must give one output an example, on axis 0, but for member "
                f"{kind.members[0]} and {count_of(batch)} examples it gives {describe(leaf)}. "
                "Reduce over examples in `metrics`."
            )
    return outputs


def _own_rows(inputs: Inputs, start: jax.Array | None, examples: int) -> PyTree:
    if start is None:
        return None
    return take_examples(inputs.rows, start + jnp.arange(examples, dtype=np.int32))
