"""Separating what trains from what does not."""

from typing import Any

import jax

from abreast.trees._modules import PyTree
from abreast.trees._structure import close_modules, flatten, is_inexact


def partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Splits `tree` into its floating weights and the rest, each with None for the other's leaves.

    The rest is state, integers, keys and whatever is not an array.

    >>> import jax.numpy as jnp
    >>> trainable, rest = partition({"w": jnp.ones(2), "act": "relu"})
    >>> rest
    {'act': 'relu', 'w': None}
    >>> combine(trainable, rest)["act"]
    'relu'
    """
    structure, arrays = flatten(tree)
    trains = [
        is_inexact(array) and not is_state
        for array, is_state in zip(arrays, structure.is_state, strict=True)
    ]
    weights = [array if flag else None for array, flag in zip(arrays, trains, strict=True)]
    others = [None if flag else array for array, flag in zip(arrays, trains, strict=True)]
    return structure.arrays_only(weights), structure.treedef.unflatten(structure.leaves(others))


def combine(trainable: PyTree, rest: PyTree) -> PyTree:
    """Joins the two halves that `partition` made."""

    def pick(path: Any, weight: Any, other: Any) -> Any:
        if weight is not None and other is not None:
            raise ValueError(
                f"`trainable` and `rest` both have a value at {jax.tree_util.keystr(path)}; "
                "pass the two halves of one ab.partition."
            )
        return other if weight is None else weight

    joined = jax.tree.map_with_path(pick, trainable, rest, is_leaf=lambda x: x is None)
    return close_modules(joined)
