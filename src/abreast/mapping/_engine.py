"""The mapping engine: every map describes itself as a `Job`, and is planned and run here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from abreast.mapping._budget import hold_to_budget
from abreast.mapping._explain import record
from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping._plan import Plan, summarize
from abreast.mapping._planner import plan_job
from abreast.mapping._runner import run_job
from abreast.trees import member_devices


class Prepared(NamedTuple):
    plan: Plan
    run: Callable[..., list[Any]]


def execute(job: Job, sources: Sequence[Any], options: Options) -> list[Any]:
    prepared = prepare(job, options)
    record(prepared.plan)
    return prepared.run(*sources)


def prepare(job: Job, options: Options) -> Prepared:
    return _prepare(job, options, current_backend())


def current_backend() -> str:
    device = jax.default_device.value
    return str(getattr(device, "platform", device) or jax.default_backend())


# Keyed on the traced program and not on the Python function, so that a fresh lambda finds its
# compiled code and a changed global never does.
@functools.lru_cache(maxsize=256)
def _prepare(job: Job, options: Options, backend: str) -> Prepared:
    is_spread = member_devices(options.mesh) > 1 and all(task.members for task in job.tasks)
    job = job._replace(mesh=options.mesh if is_spread else None)
    schedules = hold_to_budget(job, plan_job(job, options, backend), options, backend)

    def abreast_map(*sources: Any) -> list[Any]:
        return run_job(job, schedules, backend, *sources)

    plan = dataclasses.replace(summarize(schedules), members=sum(t.members for t in job.tasks))
    return Prepared(plan, jax.jit(abreast_map))
