"""A map as plain data: what to run on which arrays, and how to put the results together."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import Mesh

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

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)


class Joined(NamedTuple):
    """An input of a pack: for each kind a feed with that many rows, all padded to `shape`."""

    parts: tuple[Feed, ...]
    counts: tuple[int, ...]
    shape: tuple[int, ...]
    axes: tuple[int] = (0,)

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(part.source for part in self.parts)


class Table(NamedTuple):
    """An input of a pack that tells its kinds apart."""

    values: np.ndarray
    axes: tuple[int | None]
    sources: tuple[int, ...] = ()


AnyFeed = Feed | Joined | Table


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """One kind of member, or a pack: one program, run over a grid of one or two mapped axes."""

    program: Jaxpr
    sizes: tuple[int, ...]
    feeds: tuple[AnyFeed, ...]
    reductions: tuple[tuple[Reduction, ...], ...]  # for each output, along each mapped axis
    first_member: int = 0

    @property
    def members(self) -> int:
        return math.prod(self.sizes)

    @property
    def own_inputs(self) -> list[bool]:
        return [any(axis is not None for axis in feed.axes) for feed in self.feeds]


class Piece(NamedTuple):
    """One task's share of a result, and the members that its rows belong to.

    Attributes:
        corner: of a pack's output, the first row and the shape to take; None takes all.
    """

    task: int
    output: int
    members: tuple[int, ...] | None = None
    corner: tuple[int, tuple[int, ...]] | None = None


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

    @property
    def programs(self) -> list[Jaxpr]:
        return [task.program for task in self.tasks]

    @property
    def outline(self) -> Hashable:
        """All but its programs."""
        tasks = tuple((t.sizes, t.feeds, t.reductions, t.first_member) for t in self.tasks)
        return cast(Hashable, (tasks, *self[1:]))

    def split_of(self, task: Task) -> list[Hashable]:
        """For each mapped axis, the Explicit mesh axes that an input splits it over, or None."""
        found: list[Hashable] = [None] * len(task.sizes)
        for feed in task.feeds:
            for i, axis in enumerate(feed.axes):
                if axis is not None and isinstance(feed, Feed):
                    found[i] = found[i] or self.source_types[feed.source].sharding.spec[axis]
        return found

    def with_programs(self, programs: Sequence[Jaxpr]) -> "Job":
        pairs = zip(self.tasks, programs, strict=True)
        return self._replace(tasks=tuple(dataclasses.replace(t, program=p) for t, p in pairs))
