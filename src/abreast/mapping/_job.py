"""A map as plain data: what to run on which arrays, and how to put the results together."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Literal, NamedTuple

from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import Mesh

from abreast.programs import Fingerprint

# What becomes of an output along one mapped axis. "same" marks one that no member can change.
Reduction = Literal["stack", "sum", "same"]
# Where a stacked result has its members, or how they are combined.
OutAxis = int | Literal["sum", "mean"] | None


class Feed(NamedTuple):
    """Where one input of a program comes from.

    Attributes:
        source: which of the job's arrays.
        axes: for each mapped axis, its position in that array, or None.
        rows: the positions to take along the first mapped axis; None takes all.
    """

    source: int
    axes: tuple[int | None, ...]
    rows: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """One kind of member: one program, run over a grid of one or two mapped axes."""

    program: Jaxpr
    sizes: tuple[int, ...]
    feeds: tuple[Feed, ...]
    reductions: tuple[tuple[Reduction, ...], ...]  # for each output, along each mapped axis

    @property
    def members(self) -> int:
        return math.prod(self.sizes)

    @property
    def own_inputs(self) -> list[bool]:
        return [any(axis is not None for axis in feed.axes) for feed in self.feeds]

    @functools.cached_property
    def _key(self) -> Hashable:
        return Fingerprint(self.program), self.sizes, self.feeds, self.reductions

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._key == other._key


class Piece(NamedTuple):
    """One task's share of a result, and the members that its rows belong to."""

    task: int
    output: int
    members: tuple[int, ...] | None = None


class Result(NamedTuple):
    pieces: tuple[Piece, ...]
    axis: OutAxis = 0


class Job(NamedTuple):
    """A whole map. `source_types` are the abstract values of the arrays that it runs on."""

    tasks: tuple[Task, ...]
    results: tuple[Result, ...]
    source_types: tuple[ShapedArray, ...]
    axis_name: Hashable | None = None
    mesh: Mesh | None = None
