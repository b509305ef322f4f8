"""Separating what trains from what does not."""

import jax

from abreast.trees._leaves import is_inexact
from abreast.trees._structure import KeyPath, close_modules, flatten
from abreast.trees._types import PyTree


def partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Splits `tree` into its floating weights and the rest, each with None for the other's leaves.

    The rest is state, integers, keys and whatever is not an array.

    Args:
        tree: a pytree, a module or a `Members`. Complex weights count as floating.

    Returns:
        `(trainable, rest)`. The first suits `jax.grad` and optax; `combine` joins the two again.

    >>> import jax.numpy as jnp
    >>> trainable, rest = partition({"w": jnp.ones(2), "act": "relu"})
    >>> rest
    {'act': 'relu', 'w': None}
    >>> combine(trainable, rest)["act"]
    'relu'
    """
    structure, arrays = flatten(tree)
    weights, others = [], []
    for array, is_state in zip(arrays, structure.is_state, strict=True):
        trains = is_inexact(array) and not is_state
        weights.append(array if trains else None)
        others.append(None if trains else array)
    return structure.arrays_only(weights), structure.treedef.unflatten(structure.leaves(others))


def combine(trainable: PyTree, rest: PyTree) -> PyTree:
    """Joins the two halves that `partition` made.

    Args:
        trainable: the first half, or a tree like it, such as its weights after an update.
        rest: the second half.

    Returns:
        A value like the one that was split, with each leaf from the half that has it.
    """

    def pick(path: KeyPath, weight: object, other: object) -> object:
        if weight is not None and other is not None:
            raise ValueError(
                f"`trainable` and `rest` both have a value at {jax.tree_util.keystr(path)}; "
                "pass the two halves of one ab.partition."
            )
        return other if weight is None else weight

    joined = jax.tree.map_with_path(pick, trainable, rest, is_leaf=lambda x: x is None)
    return close_modules(joined)
