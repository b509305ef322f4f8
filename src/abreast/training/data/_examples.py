"""Counting examples, and taking batches of them."""

from collections.abc import Hashable

import jax

from abreast.support import check_integers_fit
from abreast.trees import PyTree, describe, is_array, signature


def count_examples(argument: str, data: PyTree) -> int:
    """The length of axis 0, which all arrays in `data` must agree on."""
    pairs = [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(data)]
    if not pairs:
        raise ValueError(f"`{argument}` holds no array. Give arrays with examples on axis 0.")
    first_path, first = pairs[0]
    for path, array in pairs:
        if not is_array(array) or not array.ndim:
            raise TypeError(
                f"{argument}{path} is {describe(array)}, but must be a numeric array with "
                "examples on axis 0. Use np.asarray, and numbers for labels."
            )
        check_integers_fit(argument + path, array)
        if len(array) != len(first):
            raise ValueError(
                f"{argument}{path} has {len(array)} examples but {argument}{first_path} has "
                f"{len(first)}; all arrays need the same number on axis 0."
            )
    if not len(first):
        raise ValueError(f"`{argument}` has no examples.")
    return len(first)


def count_of(data: PyTree) -> int:
    """The examples in data that has been checked."""
    return int(jax.tree.leaves(data)[0].shape[0])


def batch_type(data: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), signature(x)[1]), data)


def types_key(batch: PyTree) -> Hashable:
    """Equal for the batches that one trace serves."""
    arrays, tree = jax.tree.flatten(batch)
    return tree, tuple(map(signature, arrays))


def batch_of(data: PyTree, rows: jax.Array | None, example_axis: str | None) -> PyTree:
    """Inside a trace: those rows, or all, split over any such axis of the mesh."""
    batch = data if rows is None else take_examples(data, rows)
    if example_axis is None:
        return batch
    return jax.lax.with_sharding_constraint(batch, jax.P(example_axis))


def take_examples(data: PyTree, rows: jax.Array) -> PyTree:
    """Inside a trace, for rows that are known to be in range."""
    return jax.tree.map(
        lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )
