"""Each member's own examples, as stretches of one table of indices."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from abreast.trees import describe

# For each member, the indices of its examples, as the caller gives them.
GivenRows = np.ndarray | jax.Array | Sequence[ArrayLike]


@dataclasses.dataclass(frozen=True, eq=False)
class RowTable:
    """Members with the same examples, such as those of a fold, share one stretch of `indices`.

    Attributes:
        starts: for each member, where its stretch starts.
        lengths: for each member, how many examples it has.
    """

    indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, argument: str, rows: GivenRows, members: int, examples: int) -> "RowTable":
        """Checks the caller's rows for that many members, into that many examples."""
        table = np.asarray(rows) if hasattr(rows, "__array__") else rows
        is_listed = isinstance(table, Iterable) and getattr(table, "ndim", 1) > 0
        given = list(table) if is_listed else []
        arrays = {key: np.asarray(row) for key, row in {id(row): row for row in given}.items()}
        if len(given) != members or any(row.ndim != 1 for row in arrays.values()):
            raise ValueError(
                f"`{argument}` must be integer indices of shape ({members}, m), one row for each "
                f"member, but is {describe(table)}. Rows may differ in length."
            )
        stretches: list[np.ndarray] = []
        by_content: dict[bytes, int] = {}
        by_identity: dict[int, int] = {}
        for member, key in enumerate(map(id, given)):
            if key not in by_identity:
                row = _checked(argument, member, arrays[key], examples)
                number = by_content.setdefault(hashlib.sha1(row.data).digest(), len(stretches))
                stretches += [row] if number == len(stretches) else []
                by_identity[key] = number
        own = [by_identity[id(row)] for row in given]
        lengths = np.array(list(map(len, stretches)))
        if lengths.sum() > np.iinfo(np.int32).max:
            raise ValueError(
                f"`{argument}` has {lengths.sum():,} indices in its distinct rows, but at most "
                "2**31 - 1 fit in one table. Train fewer members at a time."
            )
        starts = (lengths.cumsum() - lengths).astype(np.int32)
        return cls(np.concatenate(stretches), starts[own], lengths[own])

    @classmethod
    def of_all(cls, members: int, examples: int) -> "RowTable":
        """The table in which every member has every example."""
        starts = np.zeros(members, np.int32)
        return cls(np.arange(examples, dtype=np.int32), starts, np.full(members, examples))

    def of_member(self, member: int | np.integer) -> np.ndarray:
        """A view of its indices."""
        return self.indices[self.starts[member] :][: self.lengths[member]]


def _checked(argument: str, member: int, row: np.ndarray, examples: int) -> np.ndarray:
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
    return np.ascontiguousarray(row, np.int32)
