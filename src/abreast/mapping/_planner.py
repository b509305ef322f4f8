"""Choosing how each kind of member runs, from its program, its shapes and the backend."""

import dataclasses
import math
from typing import Any

from abreast.mapping._analysis import Profile, profile, size_in_bytes
from abreast.mapping._job import Job, Task
from abreast.mapping._options import Options
from abreast.mapping._plan import Backward, Schedule
from abreast.trees import is_inexact

_CACHE_BYTES = 8 << 20  # a step whose values fit in this stays in the CPU's last cache
_SMALL_CONVOLUTIONS = 1 << 20  # flops a member, below which a loop's overhead dominates


def plan_job(job: Job, options: Options, backend: str) -> tuple[Schedule, ...]:
    """One schedule for each task. Runs and compiles nothing."""
    if job.axis_name is not None:
        return (_all_at_once(job, options),)
    return tuple(_plan_task(task, options, backend) for task in job.tasks)


def _all_at_once(job: Job, options: Options) -> Schedule:
    task = job.tasks[0]
    work = profile(task.program, task.own_inputs)
    obstacle = work.hazard
    if len(job.tasks) > 1:
        obstacle = f"the members are of {len(job.tasks)} kinds, which run apart"
    elif options.chunk is not None and options.chunk < task.members:
        obstacle = f"chunk={options.chunk} splits the {task.members} members; leave `chunk` out"
    elif options.strategy in ("scan", "loop") and (options.chunk or 1) < task.members:
        obstacle = f'strategy="{options.strategy}" runs them one at a time; use "auto" or "vmap"'
    if obstacle:
        raise ValueError(
            f"axis_name={job.axis_name!r} needs all members to run in one step, but {obstacle}."
        )
    return make_schedule(task, work, task.members, "collectives need every member in one step")


def _plan_task(task: Task, options: Options, backend: str) -> Schedule:
    work = profile(task.program, task.own_inputs)
    unrolled = options.strategy == "loop"
    is_bounded = options.chunk is not None or options.strategy == "scan"
    backward: Backward = "recomputed" if is_bounded else "stored"
    if work.hazard:
        chunk, reason = 1, work.hazard
    elif options.chunk is not None:
        chunk, reason = options.chunk, f"chunk={options.chunk} was given"
    elif options.strategy != "auto":
        chunk = task.members if options.strategy == "vmap" else 1
        reason = f'strategy="{options.strategy}" was given'
    elif backend != "cpu":
        chunk, reason = task.members, "an accelerator is fastest on one wide batch"
    else:
        return _fastest_on_cpu(task, work, options)
    return make_schedule(task, work, chunk, reason, backward, unrolled)


def _fastest_on_cpu(task: Task, work: Profile, options: Options) -> Schedule:
    own, shared = (_input_bytes(task, mapped) for mapped in (True, False))
    each = max(1, work.value_bytes + own)
    # A recurrence needs width for its small steps; shared weights are read again at each step.
    room = max(_CACHE_BYTES * (4 if work.loops else 1), 4 * shared)
    fused = options.differentiable and _has_one_gradient(task, work)
    backward: Backward = "fused" if fused else "stored"
    if each * task.members <= 2 * room and work.convolution_flops < _SMALL_CONVOLUTIONS:
        return make_schedule(task, work, task.members, "all members fit in the cache at once")
    if work.convolution_flops >= _SMALL_CONVOLUTIONS:
        reason = "convolutions run fastest one member at a time"
        return make_schedule(task, work, 1, reason, backward)
    if fused:
        reason = "each step takes its gradient while its values are in the cache"
        return make_schedule(task, work, _even_chunk(task, room // each), reason, backward)
    return make_schedule(task, work, task.members, "a loop would only add copies")


def _has_one_gradient(task: Task, work: Profile) -> bool:
    outputs: list[Any] = [var.aval for var in task.program.outvars]
    is_scalar = len(outputs) == 1 and not outputs[0].shape and outputs[0].dtype.kind == "f"
    return is_scalar and work.gradient_scales and task.reductions[0] in (("stack",), ("sum",))


def _even_chunk(task: Task, most: int) -> int:
    """Near `most`, and dividing the members if possible: a short last step compiles apart."""
    most = max(1, most)
    return next((c for c in range(most, most // 2, -1) if task.members % c == 0), most)


def _input_bytes(task: Task, mapped: bool) -> int:
    pairs = zip(task.program.invars, task.feeds, strict=True)
    return sum(size_in_bytes(var.aval) for var, feed in pairs if feed.is_mapped == mapped)


def make_schedule(
    task: Task,
    work: Profile,
    chunk: int,
    reason: str,
    backward: Backward = "stored",
    unrolled: bool = False,
) -> Schedule:
    """A schedule with at most `chunk` members in a step."""
    chunks, room = [], chunk
    for size in reversed(task.sizes):
        chunks.append(max(1, min(room, size)))
        room //= max(1, size)
    if chunk >= task.members:
        backward = "stored"  # a single step would recompute all that it stores
    schedule = Schedule(task.sizes, tuple(reversed(chunks)), unrolled, backward, reason=reason)
    return dataclasses.replace(schedule, bytes=_predicted_bytes(task, work, schedule))


def _predicted_bytes(task: Task, work: Profile, schedule: Schedule) -> int:
    alive = schedule.chunk if schedule.backward != "stored" else task.members
    if schedule.strategy == "vmap":
        return alive * work.value_bytes
    sliced = sum(
        size_in_bytes(var.aval) * (1 + is_inexact(var.aval))
        for var, feed in zip(task.program.invars, task.feeds, strict=True)
        if feed.is_mapped
    )
    return alive * work.value_bytes + math.prod(schedule.chunks) * sliced
