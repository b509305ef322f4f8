"""Plans: how a map will run, as plain data."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Literal

from abreast.support import covers, format_bytes, format_table

# How the backward pass gets a step's values: kept from the forward pass, worked out again, or not
# needed, since the forward pass took the gradient too.
Backward = Literal["stored", "recomputed", "fused"]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How one kind of member runs.

    Attributes:
        sizes: the length of each mapped axis.
        chunks: how much of each axis one step takes.
        unrolled: whether the steps are written out, rather than looped over.
        backward: how the backward pass gets the values of a step.
        bytes: predicted scratch.
        reason: why the planner chose this.
        forward_chunk: for a fused schedule, the chunk of a call that nobody differentiates.
    """

    sizes: tuple[int, ...]
    chunks: tuple[int, ...]
    unrolled: bool = False
    backward: Backward = "stored"
    bytes: int = 0
    reason: str = ""
    forward_chunk: int | None = None

    @property
    def members(self) -> int:
        return math.prod(self.sizes)

    @property
    def chunk(self) -> int:
        return math.prod(self.chunks)

    @property
    def is_one_step(self) -> bool:
        return covers(self.chunk, self.members)

    @property
    def strategy(self) -> str:
        if self.unrolled:
            return "loop"
        return "vmap" if self.is_one_step else "scan"


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one map runs. With several programs, `strategy`, `chunk` and `reason` are the largest's.

    Attributes:
        members: how many members there are; for a multi-head map, (example, head) pairs.
        kinds: how many kinds they are of.
        strategy: "vmap" (one step), "scan" (a loop over steps) or "loop" (steps written out).
        chunk: the members in one step.
        bytes: predicted scratch, for the call and its first reverse derivative.
        reason: why this plan won.
        programs: how many programs run them. Kinds that are packed share one.
        apart: if there are several programs, what kept kinds apart.

    >>> import abreast as ab, jax.numpy as jnp
    >>> (plan,) = ab.explain(ab.vmap(jnp.sin, chunk=4), jnp.ones(10))
    >>> plan.members, plan.reason
    (10, 'a chunk of 4 was given')
    """

    members: int
    kinds: int
    strategy: str
    chunk: int
    bytes: int
    reason: str
    programs: int = 0
    apart: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "programs", self.programs or self.kinds)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"programs": state["kinds"], **state})  # older pickles have none

    def __str__(self) -> str:
        return str(Plans([self]))


class Plans(list[Plan]):
    """A list of plans that prints as a table."""

    def __repr__(self) -> str:
        header = ["map", "members", "kinds", "programs", "strategy", "chunk", "scratch", "why"]
        counts = operator.attrgetter("members", "kinds", "programs")
        rows = [
            [i, *counts(p), p.strategy, p.chunk, format_bytes(p.bytes), p.reason]
            for i, p in enumerate(self)
        ]
        notes = [f"Kinds run apart in map {i}: {p.apart}." for i, p in enumerate(self) if p.apart]
        return "\n".join([format_table([header, *rows]), *notes])


def summarize(schedules: Sequence[Schedule | Plan]) -> Plan:
    """One plan for programs that were planned apart."""
    largest = max(schedules, key=lambda schedule: schedule.members)
    members, size = sum(s.members for s in schedules), sum(s.bytes for s in schedules)
    return Plan(members, len(schedules), largest.strategy, largest.chunk, size, largest.reason)
