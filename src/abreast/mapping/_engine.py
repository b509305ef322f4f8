"""The mapping engine: every map describes itself as a `Job`, and is planned and run here."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax

from abreast.mapping._explain import record
from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping.describe import Argument, describe_map
from abreast.mapping.plan import Plan, current_backend, hold_to_budget, plan_job, summarize
from abreast.mapping.run import run_job, tracing_for
from abreast.programs import cached
from abreast.trees import BaseMembers, PyTree, member_devices

# A plan, and the jitted function from a job's sources to its results.
Prepared = tuple[Plan, jax.stages.Wrapped]


class Compilation(NamedTuple):
    """What only a map that runs outside every `jit` can ask of the compiler.

    Attributes:
        backend: where its arrays are, if not on the default backend.
        donated: how many of the first sources give their memory to the results.
        sharding: of all results.
        options: the compiler's own, as pairs of name and value.
    """

    backend: str | None = None
    donated: int = 0
    sharding: jax.sharding.Sharding | None = None
    options: tuple[tuple[str, str | int], ...] = ()


def run_map(
    call: Callable[[list[PyTree]], PyTree],
    arguments: Sequence[Argument],
    size: int,
    out_axes: PyTree,
    options: Options,
    members_type: type[BaseMembers],
    axis_name: Hashable | None = None,
) -> PyTree:
    """Describes, plans and runs a map of `call`, which takes a member's value of each argument."""
    with tracing_for(options.mesh):
        job, sources, build = describe_map(call, arguments, size, out_axes, axis_name, members_type)
    return build(execute(job, sources, options))


def execute(job: Job, sources: Sequence[jax.Array], options: Options) -> list[jax.Array]:
    plan, run = prepare(job, options)
    record(plan)
    return list(run(*sources))


def prepare(job: Job, options: Options, compilation: Compilation = Compilation()) -> Prepared:
    return cached(_prepare, job, options, compilation.backend or current_backend(), compilation)


def _prepare(job: Job, options: Options, backend: str, compilation: Compilation) -> Prepared:
    is_spread = member_devices(options.mesh) > 1 and all(task.members for task in job.tasks)
    job = job._replace(mesh=options.mesh if is_spread else None)
    schedules = hold_to_budget(job, plan_job(job, options, backend), options, backend, run_job)

    def abreast_map(*sources: jax.Array) -> list[jax.Array]:
        return run_job(job, schedules, backend, *sources)

    plan = dataclasses.replace(summarize(schedules), members=sum(t.members for t in job.tasks))
    settings: dict[str, Any] = {"compiler_options": dict(compilation.options) or None}
    if compilation.sharding is not None:
        settings["out_shardings"] = compilation.sharding
    return plan, jax.jit(abreast_map, donate_argnums=tuple(range(compilation.donated)), **settings)
