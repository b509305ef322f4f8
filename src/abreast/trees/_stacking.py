"""Converting between a list of like pytrees and one pytree with a member axis."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import numpy as np

from abreast.support import is_symbolic
from abreast.trees._arrays import check_column_fits, stack_arrays, take_row
from abreast.trees._leaves import describe, is_array, is_number, signature
from abreast.trees._structure import Structure, first_difference, flatten
from abreast.trees._types import PyTree

T = TypeVar("T")


def stack(trees: Iterable[PyTree]) -> PyTree:
    """Stacks like pytrees into one, with the members on axis 0 of every array.

    Arrays and Python numbers stack. Any other leaf must be equal in all trees, and stays once.

    Args:
        trees: at least one pytree or module, all with the same structure, shapes and dtypes.

    Returns:
        One such tree, in which an array of shape `(...)` has become `(members, ...)`, and a
        number `(members,)`.

    >>> stack([{"w": 1.0, "act": "relu"}, {"w": 2.0, "act": "relu"}])["w"].tolist()
    [1.0, 2.0]
    """
    flat = [flatten(tree, lambda x: is_array(x) or is_number(x)) for tree in listed("trees", trees)]
    structure, first = flat[0]
    for member, (other, leaves) in enumerate(flat[1:], start=1):
        if other != structure:
            path, expected, found = first_difference(structure, other)
            raise ValueError(_mismatch(member, path, found, expected))
        for path, a, b in zip(structure.paths, first, leaves, strict=True):
            both_arrays = is_array(a) and is_array(b)
            if np.shape(a) != np.shape(b) or (both_arrays and signature(a)[1] != signature(b)[1]):
                raise ValueError(_mismatch(member, path or "the root", describe(b), describe(a)))
    columns = list(zip(*(leaves for _, leaves in flat), strict=True))
    for path, column in zip(structure.paths, columns, strict=True):
        check_column_fits(path, range(len(flat)), column)
    return structure.build([stack_arrays(column) for column in columns])


def unstack(tree: PyTree) -> list[PyTree]:
    """Splits every array of `tree` along axis 0, into a list of pytrees.

    Args:
        tree: a pytree or module with at least one array. Each has shape `(members, ...)`.

    Returns:
        One tree for each member, with arrays of shape `(...)`. All get the other leaves unchanged.

    >>> [member["w"].item() for member in unstack(stack([{"w": 1}, {"w": 2}]))]
    [1, 2]
    """
    structure, arrays, size = flatten_stacked(tree)
    return [structure.build([take_row(array, i) for array in arrays]) for i in range(size)]


def flatten_stacked(tree: PyTree) -> tuple[Structure, list[jax.Array], int]:
    """Its structure, its arrays, and how many rows each of them has."""
    structure, arrays = flatten(tree)
    if not arrays:
        raise ValueError("`tree` holds no array, so it has no member axis to unstack.")
    for path, array in zip(structure.paths, arrays, strict=True):
        if not array.shape or array.shape[0] != arrays[0].shape[0]:
            raise ValueError(
                f"Every array in `tree` needs the members on axis 0, but tree{path} is "
                f"{describe(array)} and tree{structure.paths[0]} is {describe(arrays[0])}."
            )
    if is_symbolic(size := arrays[0].shape[0]):
        raise ValueError(
            f"`tree` has a symbolic number of members ({size}), so they cannot be listed. Export "
            "with a fixed size on axis 0, or give the stacked tree to ab.map."
        )
    return structure, arrays, size


def listed(argument: str, items: Iterable[T]) -> list[T]:
    """`items` as a list of at least one member."""
    if isinstance(items, dict | str) or not isinstance(items, Iterable):
        raise TypeError(
            f"`{argument}` must be a list with one item for each member, not a "
            f"{type(items).__name__}. To split a tree that is already stacked, use ab.unstack "
            "or ab.Members.from_stacked."
        )
    members = list(items)
    if not members:
        raise ValueError(f"`{argument}` is empty; give at least one member.")
    return members


def _mismatch(member: int, path: str, found: str, expected: str) -> str:
    return (
        f"Cannot stack `trees`: at {path}, member {member} has {found} where member 0 has "
        f"{expected}. Use ab.Members for members that differ in more than the values of their "
        "arrays."
    )
