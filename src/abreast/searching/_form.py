"""The form of a search's data, which a blend needs in order to read a new batch rightly."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey

from abreast.training.data import Columns
from abreast.trees import PyTree, is_array

# Nested JSON objects for the containers, around the shape and dtype of one example of each array.
Layout = Any


@dataclasses.dataclass(frozen=True)
class Form:
    """The containers, shapes, dtypes and column names of the data, without any of its values."""

    layout: Layout
    columns: Columns

    @classmethod
    def of(cls, data: PyTree, columns: Columns) -> "Form":
        return cls(_layout(data), {path: list(names) for path, names in columns.items()})

    def shapes(self, examples: int) -> PyTree:
        """A batch of `jax.ShapeDtypeStruct`s. A named tuple stands in for any class with fields."""
        return _shapes(self.layout, examples)

    def example_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: array.shape[1:] for path, array in by_path(self.shapes(1)).items()}


def by_path(tree: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def made_up(batch: PyTree, examples: int) -> PyTree:
    """That many examples with the shapes and dtypes of those in `batch`, the same on any machine.

    Integers are 0 or 1, so that they are valid ids. The floats of every other example are positive,
    so that a logarithm of them is finite.
    """

    def filled(number: int, like: jax.ShapeDtypeStruct) -> np.ndarray:
        shape = examples, *like.shape[1:]
        places = np.arange(1, np.prod(shape) + 1, dtype=float).reshape(shape)
        values = 1.5 * np.sin((places % 1009) ** 2 + number)
        if not jnp.issubdtype(like.dtype, np.inexact):
            return np.asarray(values > 0, like.dtype)
        values[::2] = np.abs(values[::2])
        return np.asarray(values, like.dtype)

    arrays, structure = jax.tree.flatten(batch)
    return jax.tree.unflatten(structure, [filled(*each) for each in enumerate(arrays)])


def _layout(node: PyTree) -> Layout:
    if is_array(node):
        return {"shape": list(node.shape[1:]), "dtype": node.dtype.name}
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    if not children:
        return None
    keys, layouts = [key for (key,), _ in children], [_layout(child) for _, child in children]
    if all(isinstance(key, DictKey) for key in keys):
        names = [key.key if type(key.key) is int else str(key.key) for key in keys]
        return {"keys": names, "items": layouts}
    if all(isinstance(key, GetAttrKey) for key in keys):
        return {"fields": [key.name for key in keys], "items": layouts}
    return {"items": layouts}


def _shapes(layout: Layout, examples: int) -> PyTree:
    if layout is None:
        return None
    if "shape" in layout:
        shape = examples, *map(int, layout["shape"])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(layout["dtype"]))
    items = [_shapes(item, examples) for item in layout["items"]]
    if "keys" in layout:
        return dict(zip(layout["keys"], items, strict=True))
    if "fields" in layout:
        return collections.namedtuple("Batch", layout["fields"], rename=True)(*items)
    return tuple(items)
