"""Choosing how each task runs: as was asked, as is safe, or else as is predicted to be fastest.

Nothing here runs or compiles. `moved` is always the set of the sources whose gradient is taken.
"""

import dataclasses
from collections.abc import Sequence, Set

from abreast.mapping._job import Job, Task
from abreast.mapping._options import Options
from abreast.mapping.plan._candidates import Candidates, usual_form
from abreast.mapping.plan._hazards import Hazard, batching_hazard, copies_leave_a_trace
from abreast.mapping.plan._plan import Backward, Schedule
from abreast.programs import Hardware, effects_of
from abreast.support import guessed, is_symbolic
from abreast.trees import member_devices

_BUDGET_SLACK = 8  # a short last step copies the inputs, which a budget must then cover


class Planner:
    """Plans a job on some hardware, for the call alone or for any of its gradients."""

    def __init__(self, job: Job, options: Options, hardware: Hardware) -> None:
        self.job, self.options, self.hardware = job, options, hardware
        self._tasks = [_TaskPlanner(job, task, options, hardware) for task in job.tasks]
        self._choices: dict[frozenset[int], list[list[Schedule]]] = {}
        if job.axis_name is not None:
            self._tasks[0].check_collectives()

    def choices(self, moved: Set[int]) -> list[list[Schedule]]:
        """For each task, the schedules that it may take, the best first."""
        if (key := frozenset(moved)) not in self._choices:
            self._choices[key] = [task.choices(moved) for task in self._tasks]
        choices = self._choices[key]
        if is_symbolic(*self.job.tasks[0].sizes):  # then it is the only task
            return [[self._for_any_size(choices[0][0])]]
        return choices

    def fastest(self, moved: Set[int]) -> tuple[Schedule, ...]:
        return tuple(schedules[0] for schedules in self.choices(moved))

    def within(
        self, moved: Set[int], fastest: Sequence[Schedule], size: float, limit: str
    ) -> tuple[Schedule, ...]:
        """The fastest schedules predicted to take `size` bytes together, or else the smallest."""
        if self.job.axis_name is not None or is_symbolic(*self.job.tasks[0].sizes):
            return tuple(fastest)
        total = max(1, sum(schedule.bytes for schedule in fastest))
        return tuple(
            task.within(moved, schedule, size * max(1, schedule.bytes) / total, limit)
            for task, schedule in zip(self._tasks, fastest, strict=True)
        )

    def _for_any_size(self, guess: Schedule) -> Schedule:
        """With a symbolic number of members, the only steps that fit are all of them, or one."""
        job, options, hazard = self.job, self.options, self._tasks[0].hazard
        if options.strategy == "loop" or job.mesh is not None:
            raise ValueError(
                f"The number of members, {job.tasks[0].members}, is symbolic, so they cannot be "
                'written out or spread. Leave out strategy="loop" and `mesh`.'
            )
        sizes, reason = job.tasks[0].sizes, "the number of members is symbolic"
        form = usual_form(self.hardware)
        whole = Schedule(sizes, sizes, convolutions=form, bytes=guess.bytes, reason=reason)
        is_limited = hazard or options.chunk or options.memory or options.strategy == "scan"
        if job.axis_name is not None or not is_limited:
            return whole
        return dataclasses.replace(
            whole,
            chunks=(1,) * len(sizes),
            backward="stored" if effects_of(job.programs[0]) else "recomputed",
            bytes=guess.bytes // guess.chunk,
            reason=hazard.reason if hazard else f"{reason}, and they may not all run at once",
        )


class _TaskPlanner:
    """Plans one device's share of a task."""

    def __init__(self, job: Job, task: Task, options: Options, hardware: Hardware) -> None:
        devices, (first, *others) = member_devices(job.mesh), guessed(task.sizes)
        share = dataclasses.replace(task, sizes=(-(-first // devices), *others))
        elsewhere = sum(other.members for other in job.tasks if other is not task)
        self._candidates = Candidates(share, elsewhere, hardware)
        self._job, self._options, self._members = job, options, share.members
        self._is_split = job.mesh is None and any(job.split_of(task))
        self.hazard = batching_hazard(task, options)
        if first % devices and copies_leave_a_trace(task.program):
            reason = (
                "the copies that fill the last devices must skip its effects and backward rules"
            )
            self.hazard = Hazard(reason)

    def check_collectives(self) -> None:
        job, members = self._job, self._members
        chunk, strategy = self._options.chunk, self._options.strategy
        obstacle = None
        if self.hazard and self.hazard.is_silent:
            obstacle = f"{self.hazard.reason}; leave `axis_name` out, or use jax.vmap for a batch"
        if len(job.tasks) > 1:
            obstacle = f"the members are of {len(job.tasks)} kinds, which run apart"
        elif job.mesh is not None:
            obstacle = "`mesh` spreads them over devices; leave it out"
        elif chunk is not None and chunk < members:
            obstacle = f"chunk={chunk} splits the {members} members; leave `chunk` out"
        elif strategy in ("scan", "loop") and (chunk or 1) < members:
            obstacle = f'strategy="{strategy}" runs them one at a time; use "auto" or "vmap"'
        if obstacle:
            raise ValueError(
                f"axis_name={job.axis_name!r} needs all members to run in one step, but {obstacle}."
            )

    def choices(self, moved: Set[int]) -> list[Schedule]:
        chunk, strategy = self._options.chunk, self._options.strategy
        backward: Backward = "recomputed" if chunk or strategy == "scan" else "stored"
        if self._job.axis_name is not None:
            return [self._fixed(self._members, moved, "collectives need every member in one step")]
        if self.hazard:
            return [self._fixed(1, moved, self.hazard.reason, backward)]
        if chunk is not None and strategy != "tune":
            return [self._fixed(chunk, moved, f"a chunk of {chunk} was given", backward)]
        if not self._options.is_free:
            chunk = self._members if strategy == "vmap" else 1
            return [self._fixed(chunk, moved, f'strategy="{strategy}" was given', backward)]
        if self._is_split and chunk is None:
            return [
                self._fixed(self._members, moved, "their arrays split the members over devices")
            ]
        ranked = self._candidates.ranked(moved, chunk)
        if self._options.checked:  # a fused gradient is a derivative rule, which gets no checks
            ranked = [schedule for schedule in ranked if schedule.backward != "fused"]
        return [schedule.because(f"predicted fastest: {schedule.label}") for schedule in ranked]

    def within(self, moved: Set[int], fastest: Schedule, size: float, limit: str) -> Schedule:
        if size > 0 and fastest.bytes <= size:
            return fastest.because(f"{fastest.reason}; it fits {limit}")
        most = int(size // max(1, self._candidates.bytes_in_a_step(moved)))
        most = max(1, min(most, fastest.chunk, self._members // 2))
        chunk = self._candidates.even_chunk(most, _BUDGET_SLACK)
        if self._options.is_free and size > 0:
            for schedule in self._candidates.ranked(moved, chunk):
                if schedule.bytes <= size:
                    return schedule.because(f"predicted fastest within {limit}: {schedule.label}")
        return self._fixed(chunk, moved, f"the largest even step that fits {limit}", "recomputed")

    def _fixed(
        self, chunk: int, moved: Set[int], reason: str, backward: Backward = "stored"
    ) -> Schedule:
        # At least two, so that the plan says "loop" even for one member.
        unroll = max(2, self._members) if self._options.strategy == "loop" else 1
        return self._candidates.schedule(chunk, moved, backward, unroll).because(reason)
