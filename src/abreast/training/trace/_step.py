"""Tracing the program of `iterate`: the user's step, with a guard on the state that it gives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.checks import Mode
from abreast.programs import Staged, refusing_draws
from abreast.programs.passes import changes, is_only_written, run_with_log, undone
from abreast.support import collector_paused
from abreast.training.state import Named, cast_like, checked_goal, select
from abreast.training.trace._hyper import accepted_names, explaining_traces
from abreast.training.trace._job import Job, Program
from abreast.training.trace._loss import checked_report
from abreast.training.trace._roles import Roles, arrays_after, find_roles
from abreast.trees import (
    Kind,
    PyTree,
    describe,
    is_inexact,
    is_key,
    kinds_of,
    member_types,
    whole_type,
)

StepFunction = Callable[..., tuple[PyTree, Mapping[str, jax.typing.ArrayLike]]]
_LEAST_BUFFER_BYTES = 32 << 10
_ADVICE = "Make each number that changes an array, as in jnp.asarray(0), from the first state on."


@collector_paused()
def trace_iterate(
    step: StepFunction, job: Job, every: int, monitor: str | None, mode: Mode | None
) -> Job:
    """`job` with a group for each kind, and a report after `every` steps."""
    if not callable(step):
        raise TypeError(f"`step` must be a function of (state, key), not {describe(step)}.")
    for name in job.hyper.keys() - set(accepted_names(step, job.hyper)):
        raise TypeError(f"Nothing takes hyper[{name!r}]. Give `step` a parameter of that name.")
    reports: list[list[str]] = []  # in the user's order, which a traced dict loses

    def call(kind: Kind, *args: PyTree) -> PyTree:
        arrays, report = call_step(refusing_draws("`step`", step), kind, *args)
        reports.append(list(report))
        if set(report) != set(reports[0]):
            raise ValueError(
                f"`step` reports {list(report)} for member {kind.members[0]}, but {reports[0]} for "
                "member 0. All members must report the same names."
            )
        return arrays, [report[name] for name in reports[0]]

    groups = []
    for kind in kinds_of(job.members):
        _refuse_refs(kind)
        fn, types = functools.partial(call, kind), member_types(kind)
        staged = job.stage(fn, types, *job.argument_types())
        roles = find_roles("step", staged.program, kind, [False] * len(types))
        if roles.types != types:
            staged = job.stage(fn, roles.types, *job.argument_types())
        guarded = functools.partial(_guarded, roles, staged)
        step_of_kind = job.stage(guarded, whole_type(np.False_), roles.types, *job.argument_types())
        programs = {"step": Program((step_of_kind,))}
        group = job.group(roles, range(len(kind.members)))
        groups.append(dataclasses.replace(group, programs=programs))
    goal = checked_goal(monitor, "loss" if "loss" in reports[0] else None, mode, reports[0])
    return job.with_groups(groups, reported=reports[0], goal=goal, unit="step", every=every)


def call_step(
    step: StepFunction, kind: Kind, arrays: Sequence[object], key: jax.Array, hyper: Named
) -> tuple[list[jax.Array], Named]:
    """The member's arrays after one step, and the numbers that it reports."""
    with explaining_traces("step", list(hyper), "Use jnp.where or lax.cond in place of `if`"):
        result = step(kind.structure.build(arrays), key, **hyper)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(
            "`step` must return (state, {'name': scalar, ...}), with an empty dict to report "
            f"nothing, but for member {kind.members[0]} it gives {describe(result)}."
        )
    state, report = result
    reported = checked_report("step", kind, report)
    return arrays_after("step", kind, state, _ADVICE, may_widen=False), reported


def _guarded(
    roles: Roles, step: Staged, is_halted: jax.Array, arrays: list[jax.Array], *others: PyTree
) -> tuple[Named, list[jax.Array], jax.Array]:
    """The next state, the report, and whether the member is halted. If so, its state stays.

    Of a buffer, into which a step writes a few rows, only those rows are checked and put back.
    """
    buffers = {
        i: roles.names[i]
        for i, like in enumerate(roles.types)
        if roles.each[i] == "state"
        and not is_key(like)
        and math.prod(like.shape) * like.dtype.itemsize > _LEAST_BUFFER_BYTES
        and is_only_written(step.program, i, i)
    }
    inputs = *jax.tree.leaves((arrays, others)), *step.closed_over
    outputs, log = run_with_log(step.program, buffers, *inputs)
    old = roles.pick(arrays, "state")
    new = cast_like(roles.pick(outputs[: len(arrays)], "state"), old)
    written = {name: new.pop(name) for name in buffers.values()}
    old = {name: old[name] for name in new}
    for before, after in *((old[name], new[name]) for name in new), *changes(written, log):
        # An entry that starts infinite or NaN, such as a best return so far, may stay as it is.
        if is_inexact(before):
            is_halted |= ~(jnp.isfinite(after) | (after == before) | jnp.isnan(before)).all()
    state = select(is_halted, old, new) | undone(is_halted, written, log)
    return state, outputs[len(arrays) :], is_halted


def _refuse_refs(kind: Kind) -> None:
    for path, leaf in zip(kind.structure.key_paths, kind.structure.statics, strict=True):
        if isinstance(leaf, jax.Ref):
            raise TypeError(
                f"states[{kind.members[0]}]{jax.tree_util.keystr(path)} is a Ref, which a run "
                "cannot copy, save or roll back. Give its value, `ref[...]`, and have `step` "
                "return the new one."
            )
