"""The mapping engine: every map describes itself as a `Job`, and is planned and run here."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from abreast.mapping._explain import is_explaining, record
from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping.describe import Call, RefColumn, describe_map, pack_job
from abreast.mapping.plan import (
    OverBudget,
    Plan,
    Schedule,
    current_backend,
    hold_to_budget,
    plan_job,
    summarize,
)
from abreast.mapping.run import run_job, tracing_for
from abreast.programs import Fingerprint, cached_for
from abreast.programs.packs import can_pack_now
from abreast.support import is_symbolic
from abreast.trees import NAMES_LAYERS_IN_TURN, BaseMembers, PyTree, load_adapters, member_devices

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
    call: Call,
    size: int,
    options: Options,
    members_type: type[BaseMembers],
    axis_name: Hashable | None = None,
) -> PyTree:
    """Describes, plans and runs a map."""
    refs = [c for argument in call.arguments for c in argument.columns if isinstance(c, RefColumn)]
    if refs:
        call = _with_final_rows(call, refs)

    def run(on_values: bool) -> PyTree:
        how = Options() if on_values else options
        with tracing_for(how.mesh):
            job, sources, build = describe_map(call, size, axis_name, members_type, on_values)
        _check_unshared(refs, sources)
        return build(execute(job, sources, how))

    def can_loop() -> bool:
        return axis_name is None and size != 0 and not is_symbolic(size) and can_call_again()

    try:
        result = run(on_values=is_jit_disabled() and can_loop())
    except FloatingPointError:
        if is_jit_disabled() or not can_loop():
            raise
        run(on_values=True)  # raises again, at the member and line that made the NaN
        raise
    if refs:
        result, rows = result
        for column, array in zip(refs, rows, strict=True):
            column.ref[...] = array
    return result


def is_jit_disabled() -> bool:
    """Whether a map should be a Python loop over values."""
    return bool(jax.config.values["jax_disable_jit"]) and not is_explaining()


def can_call_again() -> bool:
    """Whether calling a function for each member, and not once, leaves them the same layers."""
    load_adapters()
    return not any(is_inside() for is_inside in NAMES_LAYERS_IN_TURN)


def _with_final_rows(call: Call, refs: Sequence[RefColumn]) -> Call:
    """A call that also returns what each member leaves in its row of each Ref."""

    def fn(values: list[PyTree]) -> PyTree:
        return call.fn(values), [column.latest[...] for column in refs]

    return Call(fn, call.arguments, (call.out_axes, [column.axis for column in refs]))


def _check_unshared(refs: Sequence[RefColumn], sources: Sequence[object]) -> None:
    for column in refs:
        others = [*sources, *(other.ref for other in refs if other is not column)]
        if any(other is column.ref for other in others):
            raise ValueError(
                f"{column.name} is a Ref that the function also reaches in another way, so one "
                "member could see another's row. Pass it once."
            )


def execute(job: Job, sources: Sequence[jax.Array], options: Options) -> list[jax.Array]:
    plan, run = prepare(job, options)
    if is_explaining():
        record(_with_doubt(plan, job))
    return list(run(*sources))


def _with_doubt(plan: Plan, job: Job) -> Plan:
    doubt = next(filter(None, (Fingerprint(program).doubt for program in job.programs)), None)
    if doubt is None:
        return plan
    return dataclasses.replace(plan, reason=f"{plan.reason}; not merged or cached, since {doubt}")


def prepare(job: Job, options: Options, compilation: Compilation = Compilation()) -> Prepared:
    if options.pack and not can_pack_now():
        options = dataclasses.replace(options, pack=False)
    settings = options, compilation.backend or current_backend(), compilation
    key = job.outline, *settings
    return cached_for(job.programs, key, lambda same: _prepare(job.with_programs(same), *settings))


def _prepare(job: Job, options: Options, backend: str, compilation: Compilation) -> Prepared:
    is_spread = member_devices(options.mesh) > 1 and all(task.members != 0 for task in job.tasks)
    kinds, job = len(job.tasks), job._replace(mesh=options.mesh if is_spread else None)
    job, schedules, apart = _planned(job, options, backend)

    def abreast_map(*sources: jax.Array) -> list[jax.Array]:
        return run_job(job, schedules, backend, *sources)

    members = sum(task.members for task in job.tasks)
    plan = dataclasses.replace(summarize(schedules), members=members, kinds=kinds, apart=apart)
    settings: dict[str, Any] = {"compiler_options": dict(compilation.options) or None}
    if compilation.sharding is not None:
        settings["out_shardings"] = compilation.sharding
    return plan, jax.jit(abreast_map, donate_argnums=tuple(range(compilation.donated)), **settings)


def _planned(job: Job, options: Options, backend: str) -> tuple[Job, tuple[Schedule, ...], str]:
    """The job as it will run, its schedules, and what keeps its tasks apart."""

    def schedules(job: Job) -> tuple[Schedule, ...]:
        return hold_to_budget(job, plan_job(job, options, backend), options, backend, run_job)

    if len(job.tasks) == 1 or job.axis_name is not None:
        return job, schedules(job), ""
    if not options.pack:
        return job, schedules(job), "packing is off"
    with tracing_for(job.mesh):
        packed, apart = pack_job(job, options.differentiable, backend)
    if len(packed.tasks) == len(job.tasks):
        return job, schedules(job), apart
    with contextlib.suppress(OverBudget):
        return packed, schedules(packed), apart
    return job, schedules(job), "padded copies would not fit `memory`"
