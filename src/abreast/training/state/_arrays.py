"""How a run stores arrays.

They are flat and by name, with keys as their raw data, so that the host can cut, join and save them
without compiling anything.
"""

import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from abreast.trees import PyTree, is_key

# An array with a row for each member: NumPy's on the host, or a traced one for a device.
Rows = Any
_LONGEST_NAME = 120  # a name is also a folder's, in a checkpoint


def array_names(paths: Iterable[str]) -> tuple[str, ...]:
    """A plain and distinct name for each path, such as `layers.0.bias`."""
    names: dict[str, str] = {}
    for path in paths:
        name = ".".join(re.findall(r"\w+", path, re.ASCII))[-_LONGEST_NAME:] or "value"
        if name.lower() in names:
            name = f"{name}-{len(names)}"
        names[name.lower()] = name
    return tuple(names.values())


def named_leaves(tree: PyTree) -> tuple[tuple[str, ...], jax.tree_util.PyTreeDef]:
    """A name for each leaf, in order, and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    return array_names(jax.tree_util.keystr(path) for path, _ in pairs), structure


def stored(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def stored_types(types: PyTree) -> PyTree:
    return jax.tree.map(lambda t: jax.eval_shape(jax.random.key_data, t) if is_key(t) else t, types)


def with_keys(tree: PyTree, types: PyTree) -> PyTree:
    """The reverse of `stored`."""

    def wrapped(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    return jax.tree.map(wrapped, tree, types)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(new: jax.Array, old: jax.Array) -> jax.Array:
        is_same = jax.typeof(new).dtype == old.dtype and not jax.typeof(new).weak_type
        return new if is_same else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, tree, like)


def select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """One tree or the other: for one member, or row by row for a `condition` with a row each."""

    def chosen(one: jax.Array, other: jax.Array) -> jax.Array:
        flags = jax.lax.broadcast_in_dim(condition, one.shape, range(condition.ndim))
        return jax.lax.select(flags if condition.ndim else condition, one, other)

    return jax.tree.map(chosen, if_true, if_false)


def taken(array: Rows, rows: Rows) -> Rows:
    """Those rows of an array. On the host, consecutive ones are a view."""
    if isinstance(rows, np.ndarray) and len(rows) and (np.diff(rows) == 1).all():
        return array[rows[0] : rows[-1] + 1]
    return array[rows]


def joined(*arrays: Rows) -> Rows:
    """A new array with the rows of them all."""
    is_on_host = all(isinstance(array, np.ndarray) for array in arrays)
    return np.concatenate(arrays) if is_on_host else jax.lax.concatenate(arrays, 0)


def with_rows(array: Rows, rows: Rows, values: Rows) -> Rows:
    """A copy with other values in those rows."""
    if not isinstance(array, np.ndarray):
        return array.at[rows].set(values.astype(array.dtype))
    changed = array.copy()
    changed[rows] = values
    return changed
