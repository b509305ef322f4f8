"""Checking the examples and rows that `fit` is given."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from abreast.support import warn
from abreast.trees import PyTree, describe, is_array

# For each member, the indices of its examples, as the caller gives them.
GivenRows = np.ndarray | jax.Array | Sequence[ArrayLike]


def as_numeric(argument: str, tree: PyTree) -> PyTree:
    """With a NumPy array for each DataFrame, Series, tensor or other leaf with `__array__`."""

    def converted(path: tuple[object, ...], leaf: Any) -> object:
        if isinstance(leaf, np.ndarray | jax.Array) or not hasattr(leaf, "__array__"):
            return leaf
        where, array = argument + jax.tree_util.keystr(path), np.asarray(leaf)
        if is_array(array) or not hasattr(leaf, "items"):
            return array
        if array.ndim == 1:
            return _column(where, leaf.name, leaf)
        # A table of mixed types, such as floats and flags, gives objects.
        return np.column_stack([_column(where, *pair) for pair in leaf.items()])

    return jax.tree.map_with_path(converted, tree)


def _column(where: str, name: object, column: Any) -> np.ndarray:
    array = np.asarray(column)
    if not is_array(array):
        raise TypeError(
            f"Column {name!r} of {where} has dtype {column.dtype}, but must hold plain numbers. "
            "Drop it, convert it with astype, or encode it, as with pandas.get_dummies."
        )
    return array


def check_same_columns(data: PyTree, validation: PyTree) -> None:
    """Columns are read by position, so another order would give wrong scores."""
    trained, held_out = _columns(data), _columns(validation)
    for path in trained.keys() & held_out.keys():
        if trained[path] != held_out[path] and set(trained[path]) == set(held_out[path]):
            where = jax.tree_util.keystr(path)
            raise ValueError(
                f"validation{where} has the columns {held_out[path]}, but data{where} has "
                f"{trained[path]}. Put them in one order."
            )


def _columns(data: PyTree) -> dict[tuple[object, ...], list[object]]:
    """Those of each table in it, by path."""
    pairs = jax.tree.leaves_with_path(data, lambda x: not jax.tree_util.is_tree_node(type(x)))
    tables = ((path, x) for path, x in pairs if hasattr(x, "columns") and hasattr(x, "__array__"))
    return {path: list(table.columns) for path, table in tables}


def _warn_of_overflow(where: str, array: jax.Array | np.ndarray) -> None:
    """Timestamps and ids are often too large for the 32 bits that JAX keeps."""
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size):
        return
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if kept.bits < 8 * array.itemsize and (array.min() < kept.min or array.max() > kept.max):
        warn(
            f"{where} has integers that {kept.dtype} cannot hold, and they will wrap around. "
            "Convert it to floats, or use jax.enable_x64."
        )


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
        _warn_of_overflow(argument + path, array)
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
