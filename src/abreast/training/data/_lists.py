"""Telling batches from arrays that are held whole, either of which a list may be."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from abreast.training.data._conversion import Foreign, columns_of, is_unnamed
from abreast.trees import PyTree, is_array

_MOST_PARTS = 3  # inputs, targets and weights; a longer list of like arrays is of batches


def is_stream(argument: str, data: PyTree, is_cut: bool, like: PyTree = None) -> bool:
    """Whether `data` is in batches.

    Args:
        argument: its name, for messages.
        data: as the caller gave it.
        is_cut: whether the caller asked for batches or rows of it.
        like: for held-out data, the training arrays or their first batch.
    """
    if type(data) is not list:
        is_leaf = not jax.tree_util.is_tree_node(type(data)) and not hasattr(data, "__array__")
        return is_leaf and isinstance(data, Iterable) and not isinstance(data, str | bytes)
    if not data or not all(hasattr(item, "__array__") for item in data):
        return True
    # `[x, y]` is one pytree if it cannot be batches, or if it is to be cut into batches.
    if len(set(map(np.ndim, data))) > 1 or (is_cut and argument == "data"):
        return False
    shapes = [np.shape(item) for item in data]
    if is_array(like) and all(shape[1:] == like.shape[1:] for shape in shapes):
        return True
    if not all(map(is_array, data)):
        if len({shape[:1] for shape in shapes}) > 1:
            return True
        if all(names := [_names(item) for item in data]):
            return bool(set.intersection(*names))
        if len(data) > _MOST_PARTS and np.ndim(data[0]) > 1:
            return True
    dtypes = {str(item.dtype) for item in data if hasattr(item, "dtype")}
    if is_cut or len({shape[1:] for shape in shapes}) > 1 or len(dtypes) > 1:
        return False
    if 1 < len(data) <= _MOST_PARTS and len(set(shapes)) == 1:
        raise ValueError(
            f"`{argument}` is a list of {len(data)} like arrays, which could be inputs and "
            "targets, or batches. Give (x, y) for the first, or [(a,), (b,)] for batches."
        )
    return True


def _names(item: Foreign) -> set[str]:
    """The names of a table's columns, or that of a Series. Batches have them in common."""
    names: Sequence[str] = columns_of(item).get("", [])
    if np.ndim(item) == 1 and getattr(item, "name", None) not in (None, ""):
        return {str(item.name)}
    return set() if is_unnamed(names) else set(names)
