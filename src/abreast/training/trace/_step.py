"""Tracing the programs of `iterate`: the user's step, and a check of the state that it gives."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.checks import Mode
from abreast.programs import refusing_draws
from abreast.support import collector_paused
from abreast.training.state import Named, checked_goal
from abreast.training.trace._hyper import accepted_names, explaining_traces
from abreast.training.trace._job import Job, Program
from abreast.training.trace._loss import checked_report
from abreast.training.trace._roles import arrays_after, find_roles, with_outputs
from abreast.trees import (
    Kind,
    PyTree,
    describe,
    is_inexact,
    kinds_of,
    member_types,
)

StepFunction = Callable[..., tuple[PyTree, Mapping[str, jax.typing.ArrayLike]]]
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
        arrays, report = staged.program.outvars[: len(types)], staged.program.outvars[len(types) :]
        changing = roles.pick(roles.types, "state")
        programs = {
            "step": Program((with_outputs(staged, (roles.pick(arrays, "state"), report)),)),
            "check": Program((job.stage(_checks, changing, changing),)),
        }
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


def _checks(old: Named, new: Named) -> tuple[Named, Named]:
    """For each floating array, whether an entry has turned infinite or NaN, and the rows with one.

    An entry that starts so, such as a best return so far, may stay as it is.
    """

    def has_turned(before: jax.Array, after: jax.Array) -> jax.Array:
        is_kept = (after == before) | jnp.isnan(before)
        return (~jnp.isfinite(after) & ~is_kept).any()

    def count(array: jax.Array) -> jax.Array:  # of rows, since XLA would store a flag as an int32
        return (~jnp.isfinite(array)).any(range(1, array.ndim)).sum(dtype=np.int32)

    floats = {name: x for name, x in new.items() if is_inexact(x)}
    counts = {name: count(x) for name, x in floats.items()}
    return {name: has_turned(old[name], x) for name, x in floats.items()}, counts


def _refuse_refs(kind: Kind) -> None:
    for path, leaf in zip(kind.structure.key_paths, kind.structure.statics, strict=True):
        if isinstance(leaf, jax.Ref):
            raise TypeError(
                f"states[{kind.members[0]}]{jax.tree_util.keystr(path)} is a Ref, which a run "
                "cannot copy, save or roll back. Give its value, `ref[...]`, and have `step` "
                "return the new one."
            )
