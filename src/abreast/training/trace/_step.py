"""Tracing the programs of `iterate`: the user's step with a guard, and any evaluation."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs import Staged, refusing_draws
from abreast.programs.passes import changes, is_only_written, run_with_log, undone
from abreast.support import collector_paused
from abreast.training.state import ROW_OF, Named, cast_like, select
from abreast.training.trace._hyper import accepted_names, explaining_traces
from abreast.training.trace._job import Group, Job, Program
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
    positions_of_equals,
    whole_type,
)

StepFunction = Callable[..., tuple[PyTree, Mapping[str, jax.typing.ArrayLike]]]
Evaluate = Callable[..., Mapping[str, jax.typing.ArrayLike]]
# One member's `step`, and then any `evaluate`. Members that have the same objects share traces.
Functions = Sequence[Callable[..., PyTree]]
_LEAST_BUFFER_BYTES = 32 << 10
_ADVICE = "Make each number that changes an array, as in jnp.asarray(0), from the first state on."


@collector_paused()
def trace_iterate(functions: Sequence[Functions], job: Job, every: int) -> Job:
    """`job` with its groups, given each member's functions, and a report after `every` steps."""
    _check_functions(functions, job.hyper)
    names: dict[str, list[str]] = {}  # in the user's order, which a traced dict loses

    alike = _arrays_of_one_shape(kinds_of(job.members))

    def in_order(argument: str, member: int, report: Named) -> list[jax.Array]:
        if set(report) != set(first := names.setdefault(argument, list(report))):
            raise ValueError(
                f"`{argument}` reports {list(report)} for member {member}, but {first} for "
                "member 0. All members must report the same names."
            )
        return [report[name] for name in first]

    def group(kind: Kind, places: Sequence[int]) -> Group:
        member, types, others = kind.members[places[0]], member_types(kind), job.argument_types()
        step, *evaluate = functions[member]

        def stepped(*args: PyTree) -> PyTree:
            arrays, report = refusing_draws("`step`", functools.partial(call_step, step, kind))(
                *args
            )
            return arrays, in_order("step", member, report)

        def evaluated(*args: PyTree) -> list[jax.Array]:
            call = functools.partial(call_evaluate, evaluate[0], kind)
            return in_order("evaluate", member, refusing_draws("`evaluate`", call)(*args))

        staged = job.stage(stepped, types, *others)
        roles = find_roles("step", staged.program, kind, [False] * len(types))
        if roles.types != types:
            staged = job.stage(stepped, roles.types, *others)
        guarded = functools.partial(_guarded, roles, staged, alike[kind.structure.paths])
        flag = whole_type(np.False_)
        programs = {"step": Program((job.stage(guarded, flag, roles.types, *others),))}
        if evaluate:
            programs["evaluate"] = Program(
                (job.stage(evaluated, roles.types, *others),), (1 / every,)
            )
        return dataclasses.replace(job.group(roles, places), programs=programs)

    groups = []
    for kind in kinds_of(job.members):
        _refuse_refs(kind)
        identities = (tuple(map(id, functions[member])) for member in kind.members)
        groups += [group(kind, places) for places in positions_of_equals(identities)]
    for name in set(names["step"]).intersection(names.get("evaluate", ())):
        raise ValueError(f"`step` and `evaluate` both report {name!r}. Rename one.")
    reported = [name for each in names.values() for name in each]
    return job.with_groups(groups, reported=reported, unit="step", every=every)


def _check_functions(functions: Sequence[Functions], hyper: Named) -> None:
    taken: set[str] = set()
    for own in {tuple(map(id, each)): each for each in functions}.values():
        for argument, fn in zip(("step", "evaluate"), own, strict=False):
            if not callable(fn):
                raise TypeError(
                    f"`{argument}` must be a function of (state, key), not {describe(fn)}."
                )
            taken.update(accepted_names(fn, hyper))
    for name in (name for name in hyper if name not in taken and not name.startswith(ROW_OF)):
        raise TypeError(f"Nothing takes hyper[{name!r}]. Give `step` a parameter of that name.")


def _arrays_of_one_shape(kinds: Sequence[Kind]) -> dict[Sequence[str], list[Sequence[int]]]:
    """For the kinds with some paths, the positions of arrays that match in every one of them."""
    shapes = collections.defaultdict(list)
    for kind in kinds:
        shapes[kind.structure.paths].append([like.shape for like in member_types(kind)])
    return {
        paths: list(positions_of_equals(zip(*own, strict=True))) for paths, own in shapes.items()
    }


def evaluation_key(key: jax.Array, steps: jax.Array) -> jax.Array:
    """That of `evaluate` after that many steps, which is apart from every step's."""
    return jax.random.fold_in(key, ~jnp.asarray(steps, np.uint32))


def call_evaluate(
    evaluate: Evaluate, kind: Kind, arrays: Sequence[object], key: jax.Array, hyper: Named
) -> Named:
    report = _called("evaluate", evaluate, kind.structure.build(arrays), key, hyper)
    if not isinstance(report, Mapping):
        raise TypeError(
            "`evaluate` must return {'name': scalar, ...}, and no state, but for member "
            f"{kind.members[0]} it gives {describe(report)}."
        )
    return checked_report("evaluate", kind, report)


def call_step(
    step: StepFunction, kind: Kind, arrays: Sequence[object], key: jax.Array, hyper: Named
) -> tuple[list[jax.Array], Named]:
    """The member's arrays after one step, and the numbers that it reports."""
    result = _called("step", step, kind.structure.build(arrays), key, hyper)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(
            "`step` must return (state, {'name': scalar, ...}), with an empty dict to report "
            f"nothing, but for member {kind.members[0]} it gives {describe(result)}."
        )
    state, report = result
    reported = checked_report("step", kind, report)
    return arrays_after("step", kind, state, _ADVICE, may_widen=False), reported


def _called(
    argument: str, fn: Callable[..., PyTree], state: PyTree, key: jax.Array, hyper: Named
) -> PyTree:
    names = accepted_names(fn, hyper)
    with explaining_traces(argument, names, "Use jnp.where or lax.cond in place of `if`"):
        return fn(state, key, **{name: hyper[name] for name in names})


def _guarded(
    roles: Roles,
    step: Staged,
    alike: Sequence[Sequence[int]],
    is_halted: jax.Array,
    arrays: list[jax.Array],
    *others: PyTree,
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
    # Arrays of one shape share a reduction, since each would be two more kernels to compile.
    names = ([roles.names[i] for i in each if roles.names[i] in new] for each in alike)
    pairs = [[(old[name], new[name]) for name in each] for each in names]
    for each in *pairs, *([pair] for pair in changes(written, log)):
        if flags := [_has_turned(before, after) for before, after in each if is_inexact(before)]:
            is_halted |= functools.reduce(operator.or_, flags).any()
    kept = select(is_halted, old, new)
    return kept | undone(is_halted, written, log), outputs[len(arrays) :], is_halted


def _has_turned(before: jax.Array, after: jax.Array) -> jax.Array:
    """An entry that starts infinite or NaN, such as a best return so far, may stay as it is."""
    return ~(jnp.isfinite(after) | (after == before) | jnp.isnan(before))


def _refuse_refs(kind: Kind) -> None:
    for path, leaf in zip(kind.structure.key_paths, kind.structure.statics, strict=True):
        if isinstance(leaf, jax.Ref):
            raise TypeError(
                f"states[{kind.members[0]}]{jax.tree_util.keystr(path)} is a Ref, which a run "
                "cannot copy, save or roll back. Give its value, `ref[...]`, and have `step` "
                "return the new one."
            )
