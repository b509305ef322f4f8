"""The mapping engine: every map describes itself as a `Job`, and is planned and run here."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax

from abreast.mapping._explain import is_explaining, new_record
from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping._prepared import prepare
from abreast.mapping.describe import Call, RefColumn, describe_map
from abreast.mapping.plan import Plan
from abreast.mapping.run import tracing_for
from abreast.programs import Fingerprint, hardware_of
from abreast.support import is_symbolic
from abreast.trees import BaseMembers, PyTree, can_call_again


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
    prepared = prepare(job, options, hardware_of(sources, options.mesh))
    if not is_explaining():
        return list(prepared(*sources))
    record = new_record()
    return list(prepared.explained(lambda plan: record(_with_doubt(plan, job)))(*sources))


def _with_doubt(plan: Plan, job: Job) -> Plan:
    doubt = next(filter(None, (Fingerprint(program).doubt for program in job.programs)), None)
    if doubt is None:
        return plan
    return dataclasses.replace(plan, reason=f"{plan.reason}; not merged or cached, since {doubt}")
