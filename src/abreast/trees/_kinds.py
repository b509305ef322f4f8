"""Kinds: the sets of members that differ only in the values of their arrays."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from abreast.trees._arrays import (
    check_column_fits,
    interleave,
    owned,
    stack_arrays,
    take_row,
    take_rows,
)
from abreast.trees._leaves import is_array, signature, unwrapped
from abreast.trees._structure import Structure
from abreast.trees._types import ArrayValue, PathPredicate, PyTree

_VALUELESS = jax.core.Tracer, jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Kind:
    """Members of one structure, with their arrays stacked.

    Attributes:
        structure: what the members have in common.
        members: the position, among all members, of each row of the arrays.
        arrays: one for each of the structure's paths. None marks a leaf that was filtered out.
        shared: for each array, whether it is stored once, without a member axis.
    """

    structure: Structure
    members: tuple[int, ...]
    arrays: tuple[Any, ...]
    shared: tuple[bool, ...]

    @property
    def stacked(self) -> tuple[bool, ...]:
        """For each array, whether it has a member axis."""
        pairs = zip(self.arrays, self.shared, strict=True)
        return tuple(array is not None and not shared for array, shared in pairs)

    def map_stacked(self, change: Callable[[jax.Array], object]) -> tuple[Any, ...]:
        pairs = zip(self.arrays, self.stacked, strict=True)
        return tuple(change(array) if stacked else array for array, stacked in pairs)

    def member(self, row: int) -> PyTree:
        return self.structure.build(self.map_stacked(lambda array: take_row(array, row)))

    def select(self, rows: Sequence[int], members: Iterable[int]) -> "Kind":
        """The given rows, renumbered as `members`."""
        arrays = self.map_stacked(lambda array: take_rows(array, rows))
        return Kind(self.structure, tuple(members), arrays, self.shared)

    def identity(self) -> Hashable:
        """Equal for kinds that can be stored as one."""
        pairs = zip(self.arrays, self.stacked, strict=True)
        rows = tuple((x.shape[1:], *signature(x)[1:]) if stacked else None for x, stacked in pairs)
        return self.structure, self.shared, rows


def positions_of_equals(keys: Iterable[object]) -> list[tuple[int, ...]]:
    """The positions of each distinct key, in order of first appearance."""
    groups: dict[object, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return list(map(tuple, groups.values()))


def sort_into_kinds(
    flat_members: Sequence[tuple[Structure, Sequence[Any]]], shared: PathPredicate | None = None
) -> list[Kind]:
    """Groups flattened members into kinds, in order of first appearance."""
    keys = (
        (structure, *(signature(x) if hasattr(x, "dtype") else type(x) for x in leaves))
        for structure, leaves in flat_members
    )
    kinds = []
    stored: dict[str, tuple[int, ArrayValue]] = {}
    copies: dict[str, ArrayValue] = {}
    for members in positions_of_equals(keys):
        structure = flat_members[members[0]][0]
        flags = tuple(shared is not None and bool(shared(path)) for path in structure.paths)
        columns = zip(*(flat_members[member][1] for member in members), strict=True)
        arrays = []
        for path, is_shared, column in zip(structure.paths, flags, columns, strict=True):
            check_column_fits(path, members, column)
            if is_shared:
                owner, value = stored.setdefault(path, (members[0], column[0]))
                if path not in copies:
                    copies[path] = owned(value)
                for member, other in zip(members, column, strict=True):
                    check_shared_equal(path, value, other, f"members {owner} and {member}")
            arrays.append(copies[path] if is_shared else stack_arrays(column))
        kinds.append(Kind(structure, members, tuple(arrays), flags))
    return kinds


def check_shared_equal(path: str, one: ArrayValue, other: ArrayValue, who: str) -> None:
    if not known_equal(one, other):
        raise ValueError(
            f"`shared` selects {path}, but {who} differ there (traced arrays count as equal only "
            "if they are one object). Give every member the same array, or narrow `shared`."
        )


def known_equal(one: ArrayValue, other: ArrayValue) -> bool:
    """What has no value, such as a traced array, is known to equal only itself."""
    has_values = (is_array(x) and not isinstance(x, _VALUELESS) for x in (one, other))
    if one is other or not all(has_values) or signature(one)[:2] != signature(other)[:2]:
        return one is other
    with jax.core.eval_context():
        return bool(jnp.array_equal(unwrapped(one), unwrapped(other), equal_nan=True))


def merge_kinds(kinds: Iterable[Kind]) -> list[Kind]:
    """Joins kinds that are alike, and puts kinds and their rows in member order."""
    kinds = [kind for kind in kinds if kind.members]
    merged = []
    for group in positions_of_equals(kind.identity() for kind in kinds):
        alike = [kinds[i] for i in group]
        first, positions = alike[0], [kind.members for kind in alike]
        columns = zip(*(kind.arrays for kind in alike), strict=True)
        arrays = tuple(
            interleave(column, positions) if stacked else column[0]
            for column, stacked in zip(columns, first.stacked, strict=True)
        )
        members = tuple(sorted(member for kind in alike for member in kind.members))
        merged.append(Kind(first.structure, members, arrays, first.shared))
    return sorted(merged, key=lambda kind: kind.members[0])
