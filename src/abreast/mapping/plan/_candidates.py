"""The schedules that one task could run by, each with its predicted time and scratch."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Set

import jax.numpy as jnp

from abreast.mapping._job import Task
from abreast.mapping.plan._hazards import can_fuse_gradient
from abreast.mapping.plan._plan import Backward, Schedule
from abreast.mapping.plan._prediction import Derivative, predict_seconds
from abreast.programs import Effect, Hardware, effects_of, profile, type_of
from abreast.programs.passes import Form

_FULL_FLOATS = (jnp.dtype("float32"), jnp.dtype("float64"))
_UNROLLS = 2, 3, 4  # so that compile time stays flat
_MARGIN = 0.05  # of run time, that a schedule must win for each further copy of the program


class Candidates:
    """For one device's share of a task.

    Args:
        others: how many members the job has in other tasks.
    """

    def __init__(self, task: Task, others: int, hardware: Hardware) -> None:
        self.task, self._others, self._hardware = task, others, hardware
        self.work = profile(task.program, task.own_inputs)

    def ranked(self, moved: Set[int], most: int | None = None) -> list[Schedule]:
        """All that are sensible, the best first.

        Args:
            moved: the sources whose gradient is taken.
            most: a limit on the chunk. With one, only those that bound their memory are given.
        """
        options = itertools.product(self._layouts(most), self._backwards(moved, most), self._forms)
        found = {
            self.schedule(chunk, moved, backward, unroll, form): None
            for (chunk, unroll), backward, form in options
            if unroll == 1 or backward != "recomputed"  # XLA would merge the two passes
            if form != "patches" or min(chunk, self.task.members) > 1  # their gain is one product
        }
        return sorted(found, key=lambda s: s.seconds * (1 + _MARGIN * (s.copies - 1)))

    def schedule(
        self,
        chunk: int,
        moved: Set[int],
        backward: Backward = "stored",
        unroll: int = 1,
        form: Form | None = None,
    ) -> Schedule:
        """One with at most `chunk` members in a step."""
        members, chunks, room = self.task.members, [], chunk
        for size in reversed(self.task.sizes):
            chunks.append(max(1, min(room, size)))
            room //= max(1, size)
        # A lone step would recompute all that it stores, but kinds must take turns.
        takes_turns = backward == "recomputed" and chunk < members + self._others
        can_recompute = effects_of(self.task.program) <= {Effect.PRINT}
        if not can_recompute or (chunk >= members and not takes_turns):
            backward = "stored"
        form = form or self._forms[0]
        schedule = Schedule(
            self.task.sizes, tuple(reversed(chunks)), unroll, backward, form, bool(moved)
        )
        seconds = predict_seconds(self.work, schedule, self._derivative(moved), self._hardware)
        return dataclasses.replace(schedule, bytes=self._bytes(schedule, moved), seconds=seconds)

    def bytes_in_a_step(self, moved: Set[int]) -> int:
        """For one member, with its inputs and their gradient."""
        return self._value_bytes(moved) + 2 * self.work.input_bytes

    def even_chunk(self, most: int, slack: int) -> int:
        """At most `most`, in even steps if that makes it under `slack` times smaller.

        A short last step compiles apart, and copies the inputs.
        """
        most, inner = max(1, most), self.task.sizes[-1] or 1
        if len(self.task.sizes) > 1 and most >= inner:
            return inner * _divisor(self.task.sizes[0], most // inner, slack)
        return _divisor(inner, most, slack)

    def _layouts(self, most: int | None) -> Iterator[tuple[int, int]]:
        """Pairs of a chunk, and how many are written side by side."""
        members = max(1, self.task.members)
        largest = min(most or members, members)
        ladder = [2**power for power in range(largest.bit_length())] + [largest, members // 2]
        even = {self.even_chunk(size, members) for size in ladder if size <= largest}
        for chunk in sorted(
            even | {self.even_chunk(size, 2) for size in ladder if size <= largest}
        ):
            yield chunk, 1
            if most is None and len(self.task.sizes) == 1 and self._hardware.cores > 1:
                yield from ((chunk, n) for n in _UNROLLS if members % (chunk * n) == 0)

    def _backwards(self, moved: Set[int], most: int | None) -> list[Backward]:
        derivative = self._derivative(moved)
        if most is not None:
            return ["recomputed"]
        if not any(derivative) or self.task.program.effects:
            return ["stored"]
        # Where losses are stacked, a shared input would have a gradient for each member.
        can_fuse = not derivative.of_shared or self.task.reductions == (("sum",),)
        return ["stored", "fused" if can_fuse and self._has_one_gradient else "recomputed"]

    @functools.cached_property
    def _forms(self) -> list[Form]:
        """The first is the one to take if the choice is not free."""
        usual = usual_form(self._hardware)
        return [usual, "patches", "kernel"] if self.work.convolution_flops else [usual]

    def _derivative(self, moved: Set[int]) -> Derivative:
        pairs = zip(self.task.feeds, self.task.own_inputs, strict=True)
        kinds = {is_own for feed, is_own in pairs if not moved.isdisjoint(feed.sources)}
        return Derivative(of_own=True in kinds, of_shared=False in kinds)

    def _value_bytes(self, moved: Set[int]) -> int:
        """Only a derivative taken from outside keeps the values of every turn of a loop."""
        work = self.work
        return work.value_bytes + work.unwritten_bytes if moved else work.live_bytes

    def _bytes(self, schedule: Schedule, moved: Set[int]) -> int:
        at_once, patches = min(schedule.chunk * schedule.unroll, schedule.members), 0
        if schedule.convolutions == "patches":
            patches = at_once * sum(p.window.patch_bytes for p in self.work.products if p.window)
        if schedule.is_one_step:
            return schedule.members * self._value_bytes(moved) + patches
        waiting = schedule.members - at_once if moved and schedule.backward == "stored" else 0
        return at_once * self.bytes_in_a_step(moved) + waiting * self._value_bytes(moved) + patches

    @functools.cached_property
    def _has_one_gradient(self) -> bool:
        outputs = list(map(type_of, self.task.program.outvars))
        is_scalar = len(outputs) == 1 and not outputs[0].shape and outputs[0].dtype in _FULL_FLOATS
        is_one_axis = self.task.reductions in ((("stack",),), (("sum",),))
        is_plain = is_scalar and not outputs[0].mat.varying  # as it may in a shard_map
        return is_plain and is_one_axis and can_fuse_gradient(self.task.program)


def usual_form(hardware: Hardware) -> Form:
    return "fitted" if hardware.is_cpu else "native"


def _divisor(count: int, most: int, slack: int) -> int:
    found = next(c for c in range(min(most, max(1, count)), 0, -1) if count % c == 0)
    return found if found * slack > most else most
