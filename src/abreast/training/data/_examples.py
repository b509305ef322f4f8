"""Checking the examples and rows that `fit` is given."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from abreast.support import check_integers_fit
from abreast.trees import PyTree, describe, is_array

# For each member, the indices of its examples, as the caller gives them.
GivenRows = np.ndarray | jax.Array | Sequence[ArrayLike]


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


def checked_rows(argument: str, rows: GivenRows, members: int, examples: int) -> list[np.ndarray]:
    """The indices of each member's examples."""
    table = np.asarray(rows) if hasattr(rows, "__array__") else rows
    is_listed = isinstance(table, Iterable) and getattr(table, "ndim", 1) > 0
    each = [np.asarray(row) for row in table] if is_listed else []
    if len(each) != members or any(row.ndim != 1 for row in each):
        raise ValueError(
            f"`{argument}` must be integer indices of shape ({members}, m), one row for each "
            f"member, but is {describe(table)}. Rows may differ in length."
        )
    for member, row in enumerate(each):
        if not row.size:
            raise ValueError(
                f"{argument}[{member}] is empty, but member {member} needs at least one example."
            )
        if row.dtype.kind not in "iu":
            raise ValueError(
                f"`{argument}` must be integer indices, but member {member} has {describe(row)}. "
                "For a mask, give np.flatnonzero(mask)."
            )
        for place in np.flatnonzero((row < 0) | (row >= examples)):
            raise IndexError(
                f"{argument}[{member}, {place}] is {row[place]}, but member {member} can only use "
                f"examples 0 to {examples - 1}."
            )
    return [row.astype(np.int32) for row in each]


def take_examples(data: PyTree, rows: jax.Array) -> PyTree:
    """Inside a trace, for rows that are known to be in range."""
    return jax.tree.map(
        lambda x: x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )
