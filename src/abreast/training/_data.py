"""Checking the examples, rows and keys that `fit` is given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees import PyTree, as_key, describe, is_array


def count_examples(argument: str, data: PyTree) -> int:
    """The length of axis 0, which all arrays in `data` must agree on."""
    pairs = [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(data)]
    if not pairs:
        raise ValueError(f"`{argument}` holds no array. Give arrays with examples on axis 0.")
    for path, array in pairs:
        if not is_array(array) or not array.ndim:
            raise TypeError(
                f"{argument}{path} is {describe(array)}, but must be a numeric array with "
                "examples on axis 0. Use np.asarray, and numbers for labels."
            )
        if len(array) != len(pairs[0][1]):
            raise ValueError(
                f"{argument}{path} has {len(array)} examples but {argument}{pairs[0][0]} has "
                f"{len(pairs[0][1])}; all arrays need the same number on axis 0."
            )
    if not len(pairs[0][1]):
        raise ValueError(f"`{argument}` has no examples.")
    return len(pairs[0][1])


def checked_rows(argument: str, rows: Any, members: int, examples: int) -> np.ndarray:
    try:
        table = np.asarray(rows)
    except ValueError:
        raise ValueError(
            f"`{argument}` has rows of different lengths, but every member needs the same number "
            "of examples. Trim the longer rows, or repeat examples in the shorter ones."
        ) from None
    if table.dtype.kind not in "iu" or table.ndim != 2 or len(table) != members or not table.size:
        raise ValueError(
            f"`{argument}` must be integer indices of shape ({members}, m), one row for each "
            f"member, but is {describe(table)}."
        )
    if len(outside := np.argwhere((table < 0) | (table >= examples))):
        member, place = outside[0]
        raise IndexError(
            f"{argument}[{member}, {place}] is {table[member, place]}, but member {member} can "
            f"only use examples 0 to {examples - 1}."
        )
    return table.astype(np.int32)


def member_keys(rng: Any, members: int) -> Any:
    """One typed key for each member, from a seed, a key, or one key a member."""
    if isinstance(rng, list | tuple) and rng and all(map(is_array, rng)):
        rng = jnp.stack(rng)
    rng = as_key("rng", rng, members)
    return rng if rng.shape else _fold_in_each(rng, np.arange(members, dtype=np.uint32))


@jax.jit
def _fold_in_each(key: jax.Array, members: Any) -> Any:
    return jax.lax.map(lambda member: jax.random.fold_in(key, member), members)
