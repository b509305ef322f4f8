"""Holding a plan to a budget, by the compiler's own count of its scratch."""

import dataclasses
import math
from collections.abc import Sequence, Set

from abreast.mapping._options import Options
from abreast.mapping.plan._plan import Schedule
from abreast.mapping.plan._planner import Planner
from abreast.mapping.plan._probe import Runner, compiled, compiles_alone, lowered, scratch_of
from abreast.programs import Hardware
from abreast.support import format_bytes

_CPU_PROBE_OPTIONS: dict[str, str | int | bool] = {
    # These fusions allocate scratch that the compiler's figure leaves out.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # The probe never runs, and its buffers are assigned before machine code is optimised.
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
_MARGIN = 0.9  # scratch is only roughly proportional to the chunk


class OverBudget(ValueError):
    """Even the smallest plan needs more than `memory`."""


def scratch_budget(options: Options, hardware: Hardware) -> float:
    return options.memory or hardware.memory / 2


def needs_probe(planner: Planner, schedules: Sequence[Schedule]) -> bool:
    """Whether they have a budget to keep, or might exceed the one that holds by default."""
    options = planner.options
    if options.memory is not None:
        return True
    is_free = options.is_free and options.chunk is None and planner.job.axis_name is None
    return is_free and _predicted(schedules) > scratch_budget(options, planner.hardware)


def hold_to_budget(
    planner: Planner, moved: Set[int], fastest: tuple[Schedule, ...], run_job: Runner
) -> tuple[Schedule, ...]:
    """The fastest schedules that fit `memory`, or else half of what the device has free."""
    if not needs_probe(planner, fastest):
        return fastest
    job, options, hardware = planner.job, planner.options, planner.hardware
    budget = scratch_budget(options, hardware)
    limit = f"the budget of {format_bytes(budget)}" if options.memory else "half of the device"

    def candidate(share: float) -> tuple[Schedule, ...]:
        return planner.within(moved, fastest, share, limit)

    def scratch(schedules: Sequence[Schedule]) -> int:
        if not compiles_alone(job):
            return _predicted(schedules)
        probe = lowered(job, schedules, moved, hardware, run_job)
        size = scratch_of(compiled(probe, _CPU_PROBE_OPTIONS if hardware.is_cpu else {}))
        return _predicted(schedules) if size is None else size

    share, schedules = budget, candidate(budget)
    size = scratch(schedules)
    if size < budget / 2:
        # The prediction was gloomy, and left room that a faster plan may use.
        larger = candidate(_predicted(schedules) * _MARGIN * budget / max(size, 1))
        if larger != schedules and (larger_size := scratch(larger)) <= budget:
            schedules, size = larger, larger_size

    smallest = candidate(0)
    while size > budget and schedules != smallest:
        share = min(share, _predicted(schedules)) * _MARGIN * budget / size
        if (smaller := candidate(share)) != schedules:
            schedules, size = smaller, scratch(smaller)
    if size > budget and options.memory is not None:
        least = "one member" if job.axis_name is None else "with `axis_name`, the one step"
        advice = " The gradient counts; if you need none, use `stop_gradient` on the inputs."
        raise OverBudget(
            f"`memory` allows {format_bytes(budget)}, but {least} needs {format_bytes(size)} of "
            f'scratch. Give at least memory="{math.ceil(size / 1024)}KiB", or a smaller member.'
            + (advice if moved else "")
        )
    total = max(1, _predicted(schedules))
    return tuple(dataclasses.replace(s, bytes=size * s.bytes // total) for s in schedules)


def _predicted(schedules: Sequence[Schedule]) -> int:
    return sum(schedule.bytes for schedule in schedules)
