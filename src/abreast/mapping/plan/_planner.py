"""Choosing how each kind of member runs, from its program, its shapes and the backend.

Nothing here runs or compiles.
"""

import dataclasses
import warnings
from collections.abc import Sequence

import jax.numpy as jnp

from abreast.mapping._job import Job, Task
from abreast.mapping._options import Options
from abreast.mapping.plan._hazards import (
    Hazard,
    batching_hazard,
    can_fuse_gradient,
    copies_leave_a_trace,
)
from abreast.mapping.plan._plan import Backward, Schedule
from abreast.programs import Effect, effects_of, profile, size_in_bytes, type_of
from abreast.support import guessed, is_symbolic
from abreast.trees import member_devices

_CACHE_BYTES = 8 << 20  # a step whose values fit in this stays in the CPU's last cache
_FULL_FLOATS = (jnp.dtype("float32"), jnp.dtype("float64"))
_ONE_STEP_BYTES = 32 << 20  # more scratch comes fresh from the system, page fault by page fault
_MANY_STEPS = 32  # from here, a loop that stores its values still beats one step
LARGE_CONVOLUTIONS = 1 << 23  # flops a member, beside which a step's overhead is small
_LARGE_STEP = 1 << 21  # likewise, for the flops of one pass through a loop
_SMALL_WEIGHTS, _LARGE_WEIGHTS = 16 << 10, 512 << 10


def plan_job(job: Job, options: Options, backend: str) -> tuple[Schedule, ...]:
    """For each task, the schedule that was asked for, or else the fastest."""
    planners = _planners(job, options, backend)
    if job.axis_name is not None:
        schedules = [planners[0].for_collectives(job)]
    else:
        schedules = [planner.fastest() for planner in planners]
    if is_symbolic(*job.tasks[0].sizes):  # then it is the only task
        return (_for_any_size(job, schedules[0], options, planners[0].hazard),)
    return tuple(schedules)


def _for_any_size(job: Job, guess: Schedule, options: Options, hazard: Hazard | None) -> Schedule:
    """With a symbolic number of members, the only steps that fit are all of them, or one."""
    if options.strategy == "loop" or job.mesh is not None:
        raise ValueError(
            f"The number of members, {job.tasks[0].members}, is symbolic, so they cannot be "
            'written out or spread. Leave out strategy="loop" and `mesh`.'
        )
    sizes, reason = job.tasks[0].sizes, "the number of members is symbolic"
    is_limited = hazard or options.chunk or options.memory or options.strategy == "scan"
    if job.axis_name is not None or not is_limited:
        return Schedule(sizes, sizes, bytes=guess.bytes, reason=reason)
    backward: Backward = "stored" if effects_of(job.programs[0]) else "recomputed"
    reason = hazard.reason if hazard else f"{reason}, and they may not all run at once"
    return Schedule(sizes, (1,) * len(sizes), False, backward, guess.bytes // guess.chunk, reason)


def plan_within(
    job: Job, fastest: Sequence[Schedule], options: Options, backend: str, size: float, limit: str
) -> tuple[Schedule, ...]:
    """The fastest schedules predicted to take `size` bytes together, or else the smallest."""
    if job.axis_name is not None or is_symbolic(*job.tasks[0].sizes):
        return tuple(fastest)
    total = max(1, sum(schedule.bytes for schedule in fastest))
    return tuple(
        planner.within(schedule, size * max(1, schedule.bytes) / total, limit)
        for planner, schedule in zip(_planners(job, options, backend), fastest, strict=True)
    )


class _Planner:
    """Plans one device's share of a task."""

    def __init__(self, job: Job, task: Task, options: Options, backend: str) -> None:
        devices, (first, *others) = member_devices(job.mesh), guessed(task.sizes)
        self.task = dataclasses.replace(task, sizes=(-(-first // devices), *others))
        self.options, self.backend = options, backend
        self.is_split = job.mesh is None and any(job.split_of(task))
        self.others = sum(other.members for other in job.tasks if other is not task)
        self.work = profile(task.program, task.own_inputs)
        self.hazard = batching_hazard(task, options.differentiable)
        if first % devices and copies_leave_a_trace(task.program):
            reason = (
                "the copies that fill the last devices must skip its effects and backward rules"
            )
            self.hazard = Hazard(reason)
        self.can_recompute = effects_of(task.program) <= {Effect.PRINT}
        pairs = list(zip(task.program.invars, task.own_inputs, strict=True))
        self.own_bytes = sum(size_in_bytes(var) for var, own in pairs if own)
        self.shared_bytes = sum(size_in_bytes(var) for var, own in pairs if not own)
        # Only a derivative taken from outside keeps the values of every iteration of a loop.
        self.value_bytes = self.work.value_bytes if options.differentiable else self.work.step_bytes
        self.bytes_in_a_step = self.value_bytes + 2 * self.own_bytes  # its inputs and gradient too
        self.is_recurrent = self.work.loops > 0 and options.differentiable  # not an epoch's loop

    def for_collectives(self, job: Job) -> Schedule:
        members, chunk, strategy = self.task.members, self.options.chunk, self.options.strategy
        obstacle = self.hazard.reason if self.hazard and self.hazard.certain else None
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
        if self.hazard:
            warnings.warn(
                f"axis_name={job.axis_name!r} runs all members in one step, as jax.vmap does, "
                f"which may differ from a loop: {self.hazard.reason}.",
                stacklevel=2,
            )
        return self.schedule(members, "collectives need every member in one step")

    def fastest(self) -> Schedule:
        chunk, strategy = self.options.chunk, self.options.strategy
        backward: Backward = "recomputed" if chunk or strategy == "scan" else "stored"
        if self.hazard:
            return self.schedule(1, self.hazard.reason, backward)
        if chunk is not None:
            return self.schedule(chunk, f"a chunk of {chunk} was given", backward)
        if strategy != "auto":
            chunk = self.task.members if strategy == "vmap" else 1
            return self.schedule(chunk, f'strategy="{strategy}" was given', backward)
        if self.is_split:
            return self.schedule(self.task.members, "their arrays split the members over devices")
        if self.backend != "cpu":
            return self.schedule(self.task.members, "an accelerator is fastest on one wide batch")
        return self._fastest_on_cpu()

    def within(self, fastest: Schedule, size: float, limit: str) -> Schedule:
        # Whether such a plan is fused depends on which inputs are differentiated later.
        is_certain = fastest.backward != "fused" or self._always_fuses()
        if is_certain and size > 0 and fastest.bytes <= size:
            return dataclasses.replace(fastest, reason=f"{fastest.reason}; it fits {limit}")
        most = int(size // max(1, self.bytes_in_a_step))
        most = min(most, fastest.chunk, max(1, self.task.members // 2))
        reason = f"the largest even step that fits {limit}"
        if self.backend == "cpu" and self.options.strategy == "auto" and self._cached() < most:
            most, reason = self._cached(), f"all at once is over {limit}; this step fits the cache"
        return self.schedule(self._even_chunk(most), reason, "recomputed")

    def _fastest_on_cpu(self) -> Schedule:
        members, is_differentiable = self.task.members, self.options.differentiable
        fused = is_differentiable and self._has_one_gradient()
        backward: Backward = "fused" if fused else "stored"
        if self.work.convolution_flops >= LARGE_CONVOLUTIONS:
            return self.schedule(1, "convolutions run fastest one member at a time", backward)
        if self.is_recurrent and self.own_bytes > max(self.work.step_bytes, _SMALL_WEIGHTS):
            return self.schedule(1, "one member's weights stay in the cache for its loop", backward)
        steps = members / max(1, self._cached())
        is_small = members * self._resident_bytes() <= max(_ONE_STEP_BYTES, 2 * self._room())
        if is_small and (self._transposes_in_the_cache or not fused):
            return self.schedule(members, "all members are small enough for one step")
        if is_differentiable and not fused and steps < _MANY_STEPS:
            return self.schedule(members, "a loop would only add copies")
        if self.work.loops and not is_differentiable and self.work.step_flops > _LARGE_STEP:
            return self.schedule(1, "one member stays in the cache for its whole loop")
        dominance = 1 if self.own_bytes > _LARGE_WEIGHTS else 4
        if self.own_bytes > max(dominance * self.value_bytes, _LARGE_WEIGHTS // 4):
            alone = self.schedule(1, "batching gains nothing when weights dominate", backward)
            return self._with_forward(alone, self.work.merged_bytes)  # a loop copies all weights
        if fused:
            return self._fused_in_the_cache()
        return self.schedule(self._even_chunk(self._cached()), "each step fits the cache")

    def _fused_in_the_cache(self) -> Schedule:
        # Three products for each one forwards repay a wider step.
        is_wide = self.options.memory is None and not self.is_recurrent
        chunk = self._even_chunk(self._cached() * (2 if is_wide else 1))
        schedule = self.schedule(chunk, "each step takes its gradient in the cache", "fused")
        return self._with_forward(schedule, self.own_bytes, self._even_chunk(self._cached()))

    def _with_forward(self, schedule: Schedule, weights: int, chunk: int | None = None) -> Schedule:
        """Gives a call that nobody differentiates one step if that is small, and else `chunk`."""
        if schedule.backward != "fused" or self.options.memory is not None:
            return schedule  # a budget is checked on one program only
        size = self.task.members * (self.work.step_bytes // 2 + weights)
        if size > _ONE_STEP_BYTES or not self._transposes_in_the_cache:
            return dataclasses.replace(schedule, forward_chunk=chunk)
        reason = f"{schedule.reason}; with no gradient, one step"
        return dataclasses.replace(schedule, forward_chunk=self.task.members, reason=reason)

    @property
    def _transposes_in_the_cache(self) -> bool:
        return self.task.members * self.work.widest_merged < _CACHE_BYTES

    def _room(self) -> int:
        # A recurrence needs width for its small steps; shared weights are read again at each step.
        reread = self.shared_bytes if self.work.mergeable_flops else 0
        return max(_CACHE_BYTES * (4 if self.is_recurrent else 1), 4 * reread)

    def _resident_bytes(self) -> int:
        """What one member keeps in memory once XLA has fused its elementwise operations."""
        if not self.work.flops or not self.options.differentiable:
            return self.value_bytes // 2 + self.own_bytes
        return min(self.value_bytes, 3 * self.work.product_bytes) + self.own_bytes

    def _cached(self) -> int:
        """How many members a step can take and stay in the cache."""
        return self._room() // max(1, self._resident_bytes())

    def _has_one_gradient(self) -> bool:
        outputs = list(map(type_of, self.task.program.outvars))
        is_scalar = len(outputs) == 1 and not outputs[0].shape and outputs[0].dtype in _FULL_FLOATS
        is_one_axis = self.task.reductions in ((("stack",),), (("sum",),))
        is_plain = is_scalar and not outputs[0].mat.varying  # as it may in a shard_map
        return is_plain and is_one_axis and can_fuse_gradient(self.task.program)

    def _always_fuses(self) -> bool:
        inputs = zip(map(type_of, self.task.program.invars), self.task.own_inputs, strict=True)
        shared = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval, own in inputs if not own]
        return self.task.reductions == (("sum",),) or not any(shared)

    def _even_chunk(self, most: int) -> int:
        """At most `most`, in even steps: a short last one compiles apart, and copies the inputs."""
        most, inner = max(1, most), self.task.sizes[-1] or 1
        if len(self.task.sizes) > 1 and most >= inner:
            return inner * _divisor(self.task.sizes[0], most // inner, self.options.memory)
        return _divisor(inner, most, self.options.memory)

    def schedule(self, chunk: int, reason: str, backward: Backward = "stored") -> Schedule:
        """A schedule with at most `chunk` members in a step."""
        members, chunks, room = self.task.members, [], chunk
        for size in reversed(self.task.sizes):
            chunks.append(max(1, min(room, size)))
            room //= max(1, size)
        unrolled = self.options.strategy == "loop"
        schedule = Schedule(self.task.sizes, tuple(reversed(chunks)), unrolled, reason=reason)
        backward = backward if self.can_recompute else "stored"
        if chunk >= members:
            # A lone step would recompute all that it stores, but kinds must take turns.
            takes_turns = backward == "recomputed" and chunk < members + self.others
            backward = "recomputed" if takes_turns else "stored"
            return dataclasses.replace(
                schedule, backward=backward, bytes=members * self.value_bytes
            )
        size = schedule.chunk * self.bytes_in_a_step
        if backward == "stored" and self.options.differentiable:
            size += (members - schedule.chunk) * self.value_bytes
        return dataclasses.replace(schedule, backward=backward, bytes=size)


def _divisor(count: int, most: int, budget: int | None) -> int:
    """The largest divisor of `count` up to `most`; `most` itself if that would be much smaller."""
    found = next(c for c in range(min(most, max(1, count)), 0, -1) if count % c == 0)
    return found if found * (2 if budget is None else 8) > most else most


def _planners(job: Job, options: Options, backend: str) -> list[_Planner]:
    return [_Planner(job, task, options, backend) for task in job.tasks]
