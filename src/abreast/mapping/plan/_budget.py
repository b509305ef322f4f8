"""Holding a plan to a budget, by the compiler's own count of its scratch."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental import checkify

from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping.plan._hardware import device_memory
from abreast.mapping.plan._plan import Backward, Schedule
from abreast.mapping.plan._planner import plan_within
from abreast.programs import FlatFunction, has_checks, pull_back
from abreast.support import format_bytes, is_symbolic
from abreast.trees import is_inexact

_CPU_PROBE_OPTIONS: dict[str, Any] = {
    # These fusions allocate scratch that the compiler's figure leaves out.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # The probe never runs, and its buffers are assigned before machine code is optimised.
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
_MARGIN = 0.9  # scratch is only roughly proportional to the chunk


class OverBudget(ValueError):
    """Even the smallest plan needs more than `memory`."""


def scratch_budget(options: Options, backend: str) -> float:
    return options.memory or device_memory(backend) / 2


def hold_to_budget(
    job: Job, fastest: tuple[Schedule, ...], options: Options, backend: str, run_job: FlatFunction
) -> tuple[Schedule, ...]:
    """The fastest schedules that fit `options.memory`, or else half of the device."""
    budget = scratch_budget(options, backend)
    if options.memory is None:
        is_free = options.strategy == "auto" and options.chunk is None and job.axis_name is None
        if not is_free or sum(schedule.bytes for schedule in fastest) <= budget:
            return fastest
    limit = f"the budget of {format_bytes(budget)}" if options.memory else "half of the device"

    def candidate(share: float) -> tuple[Schedule, ...]:
        return plan_within(job, fastest, options, backend, share, limit)

    share, schedules = budget, candidate(budget)
    size = _scratch(job, schedules, options, backend, run_job)
    if size < budget / 2:
        # The prediction was gloomy, and left room that a faster plan may use.
        larger = candidate(_predicted(schedules) * _MARGIN * budget / max(size, 1))
        is_new = _layouts(larger) != _layouts(schedules)
        if is_new and (larger_size := _scratch(job, larger, options, backend, run_job)) <= budget:
            schedules, size = larger, larger_size

    smallest = _layouts(candidate(0))
    while size > budget and _layouts(schedules) != smallest:
        share = min(share, _predicted(schedules)) * _MARGIN * budget / size
        if _layouts(smaller := candidate(share)) != _layouts(schedules):
            schedules, size = smaller, _scratch(job, smaller, options, backend, run_job)
    if size > budget and options.memory is not None:
        least = "one member" if job.axis_name is None else "with `axis_name`, the one step"
        raise OverBudget(
            f"`memory` allows {format_bytes(budget)}, but {least} needs {format_bytes(size)} of "
            f'scratch. Give at least memory="{math.ceil(size / 1024)}KiB", or a smaller member.'
        )
    total = max(1, _predicted(schedules))
    return tuple(dataclasses.replace(s, bytes=size * s.bytes // total) for s in schedules)


def _predicted(schedules: Sequence[Schedule]) -> int:
    return sum(schedule.bytes for schedule in schedules)


def _layouts(schedules: Sequence[Schedule]) -> list[tuple[tuple[int, ...], Backward]]:
    return [(schedule.chunks, schedule.backward) for schedule in schedules]


def _scratch(
    job: Job, schedules: Sequence[Schedule], options: Options, backend: str, run_job: FlatFunction
) -> int:
    """Compiles the job on shapes alone, with its first reverse derivative where it has one."""
    if not _compiles_alone(job):
        return _predicted(schedules)
    run: FlatFunction = functools.partial(run_job, job, schedules, backend)
    types = job.source_types
    sources = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    if any(map(has_checks, job.programs)):
        run = _with_checks_as_results(run)
    lowered = None
    if options.differentiable:
        # With a while loop or a callback, say, there is no reverse derivative.
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            lowered = _lower_with_gradient(run, sources)
    lowered = lowered or jax.jit(run).lower(*sources)
    analysis = lowered.compile(_CPU_PROBE_OPTIONS if backend == "cpu" else None).memory_analysis()
    return _predicted(schedules) if analysis is None else int(analysis.temp_size_in_bytes)


def _lower_with_gradient(run: FlatFunction, sources: Sequence[object]) -> jax.stages.Lowered:
    jitted = jax.jit(run)  # traced once for the cotangents' shapes and the derivative
    inexact = [i for i, x in enumerate(sources) if is_inexact(x)]
    cotangents = {i: y for i, y in enumerate(jitted.eval_shape(*sources)) if is_inexact(y)}
    both = jax.jit(lambda sources, cotangents: pull_back(jitted, sources, inexact, cotangents))
    return both.lower(sources, cotangents)


def _with_checks_as_results(run: FlatFunction) -> FlatFunction:
    return lambda *sources: jax.tree.leaves(checkify.checkify(run)(*sources))


def _compiles_alone(job: Job) -> bool:
    """Whether it needs no Ref or symbolic size, and no `shard_map` or named `vmap` around it."""
    if not all(type(t) is ShapedArray and not is_symbolic(*t.shape) for t in job.source_types):
        return False
    effects = [effect for program in job.programs for effect in program.effects]
    names = {getattr(effect, "name", job.axis_name) for effect in effects}
    return not (names - {job.axis_name} or jax.sharding.get_abstract_mesh().manual_axes)
