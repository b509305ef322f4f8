"""Plans: how a map will run, as plain data."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple

from abreast.programs.passes import Form
from abreast.support import covers, format_bytes, format_table

# How the backward pass gets a step's values: kept from the forward pass, worked out again, or not
# needed, since the forward pass took the gradient too.
Backward = Literal["stored", "recomputed", "fused"]


class Timing(NamedTuple):
    """A candidate of a tuned map, with its seconds. One that would not fit was not measured."""

    label: str
    predicted: float
    measured: float | None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How one kind of member runs. Two are equal if they run alike.

    Attributes:
        sizes: the length of each mapped axis.
        chunks: how much of each axis one step takes.
        unroll: how many steps along each axis are written out side by side.
        backward: how the backward pass gets the values of a step.
        convolutions: the form that they take.
        has_gradient: whether it was planned for one.
        bytes: predicted scratch.
        seconds: predicted time.
        reason: why the planner chose this.
        candidates: those that it was tuned against, and its own.
    """

    sizes: tuple[int, ...]
    chunks: tuple[int, ...]
    unroll: int = 1
    backward: Backward = "stored"
    convolutions: Form = "native"
    has_gradient: bool = dataclasses.field(default=False, compare=False)
    bytes: int = dataclasses.field(default=0, compare=False)
    seconds: float = dataclasses.field(default=0, compare=False)
    reason: str = dataclasses.field(default="", compare=False)
    candidates: tuple[Timing, ...] = dataclasses.field(default=(), compare=False)

    def because(self, reason: str) -> "Schedule":
        return dataclasses.replace(self, reason=reason)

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
    def has_loop(self) -> bool:
        pairs = zip(self.chunks, self.sizes, strict=True)
        return not all(covers(chunk * self.unroll, size) for chunk, size in pairs)

    @property
    def copies(self) -> int:
        """How often the program stands in the compiled code."""
        return self.unroll + (self.members % self.chunk > 0)

    @property
    def label(self) -> str:
        parts = ["one step" if self.is_one_step else f"steps of {self.chunk}"]
        if self.unroll > 1:
            parts.append(f"{self.unroll} side by side")
        if self.has_gradient and self.backward != "stored":
            parts.append("fused gradients" if self.backward == "fused" else "recomputed")
        if self.convolutions in ("kernel", "patches"):
            parts.append(f"convolutions by {self.convolutions}")
        return ", ".join(parts)

    @property
    def strategy(self) -> str:
        if self.unroll > 1 and not self.has_loop:
            return "loop"
        return "vmap" if self.is_one_step else "scan"


@dataclasses.dataclass(frozen=True)
class Plan:
    """A description of how one map runs. Its strategy and chunk are those of its largest program.

    Attributes:
        members: how many members there are; for a multi-head map, (example, head) pairs.
        kinds: how many kinds they are of.
        strategy: "vmap" (one step), "scan" (a loop over steps) or "loop" (steps written out).
        chunk: the members in one step.
        bytes: predicted scratch, for the call and any gradient that is taken of it.
        reason: why this plan won.
        programs: how many programs run them. Kinds that are packed share one.
        apart: if there are several programs, what kept kinds apart.
        candidates: with `strategy="tune"`, those that were tried. Each has a `label`, and its
            `predicted` and `measured` seconds; the last is None if it would not fit.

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
    candidates: tuple[Timing, ...] = ()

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
        tuned = [_timings_table(i, p.candidates) for i, p in enumerate(self) if p.candidates]
        return "\n".join([format_table([header, *rows]), *notes, *tuned])


def _timings_table(number: int, timings: Sequence[Timing]) -> str:
    def shown(seconds: float | None) -> str:
        if seconds is None:
            return "does not fit"
        return f"{1000 * seconds:.3g} ms" if seconds < 0.999 else f"{seconds:.1f} s"

    rows = [[label, shown(predicted), shown(measured)] for label, predicted, measured in timings]
    return "\n" + format_table([[f"candidates of map {number}", "predicted", "measured"], *rows])


def summarize(schedules: Sequence[Schedule | Plan]) -> Plan:
    """One plan for programs that were planned apart."""
    largest = max(schedules, key=lambda schedule: schedule.members)
    members, size = sum(s.members for s in schedules), sum(s.bytes for s in schedules)
    plan = Plan(members, len(schedules), largest.strategy, largest.chunk, size, largest.reason)
    return dataclasses.replace(plan, candidates=largest.candidates)
