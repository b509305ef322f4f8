"""Tracing a group's evaluation, in batches wherever those change no score."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from abreast import checks
from abreast.mapping import tracing_for
from abreast.programs import Staged, equations_under, profile
from abreast.training.data import Stream, batch_type, count_of, types_key
from abreast.training.state import Inputs
from abreast.training.trace._evaluation import all_outputs, mean_loss
from abreast.training.trace._job import Group, Job, Program
from abreast.training.trace._setup import Setup
from abreast.trees import ArrayValue, PyTree, in_inference_mode, to_host, whole_type

# The traces and the findings that groups have in common.
Traces = dict[Hashable, PyTree]
_PREDICTED_AT_ONCE = 1024  # where no batch size is given
_LARGE_SCRATCH = 64 << 20  # for one member; a held-out set that needs more is faster in batches
_LEAST_TRIED, _MOST_TRIED = 4, 1024  # examples, in a trial of how a function treats a batch


def evaluation_programs(
    setup: Setup, job: Job, scratch: float, traces: Traces, group: Group, data: PyTree
) -> dict[str, Program]:
    """Any "validate" and "predict" for `data`, each in at most `scratch` bytes if it can be."""
    examples, programs = _examples(job, group, data), {}
    for name, fn in ("validate", group.validation_loss), ("predict", job.predict):
        if fn is None:
            continue
        key = name, group.roles, group.validation_loss, examples, types_key(data)
        if key not in traces:
            traces[key] = _in_batches(setup, job, scratch, traces, group, name, data)
        is_each_epoch = name == "validate" or bool(job.metrics)
        programs[name] = Program((traces[key],), (float(is_each_epoch),))
    return programs


def check_scoring(job: Job, group: Group, batch_size: int | None) -> None:
    """Refuses a validation loss that pairs the wrong examples, or runs in training mode."""
    assert job.validation is not None and group.validation_loss is not None
    examples, argument = (
        _examples(job, group, job.validation.sample),
        group.validation_loss.argument,
    )
    traced = _scoring_trace(job, group, min(batch_size or examples, examples))
    checks.check_loss_pairs_examples(argument, traced)
    if argument == "loss":
        checks.check_scores_in_inference_mode(traced)


def check_stream(job: Job, traces: Traces, groups: Sequence[Group]) -> None:
    """For a `validation` stream of several batches, which each function sees one at a time."""
    assert job.validation is not None
    for group in groups:
        loss, size = group.validation_loss, job.validation.examples
        if loss is not None and _needs_all(job, traces, group, "validate", size):
            raise ValueError(
                f"`{loss.argument}` is no mean over examples, so its values on the batches of "
                "`validation` do not give that of the whole set. Return a mean, compute it in "
                "`metrics`, or give `validation` as arrays."
            )
        if job.predict is not None and _needs_all(job, traces, group, "predict", size):
            raise ValueError(
                "`predict` gives an example an output that depends on the others in its batch, "
                "so the batches of `validation` would decide the scores. Run the model in "
                "inference mode, or give `validation` as arrays."
            )


def _examples(job: Job, group: Group, data: PyTree) -> int:
    rows = job.validation_rows
    return count_of(data) if rows is None else int(rows.lengths[group.members[0]])


def _in_batches(
    setup: Setup, job: Job, scratch: float, traces: Traces, group: Group, name: str, data: PyTree
) -> Staged:
    """It takes all examples at once, unless batches are wanted and change no result."""
    is_streamed, size = isinstance(job.validation, Stream), setup.validation_batch_size
    if name == "predict" and size is None and not is_streamed:
        size = setup.least_batch_size or _PREDICTED_AT_ONCE
    examples = _examples(job, group, data)
    if size is None or size >= examples or _needs_all(job, traces, group, name, size):
        size = examples
    staged = _staged(job, group, name, data, size)
    if is_streamed or setup.validation_batch_size:
        return staged
    # Batches would change the draws of a loss with noise, so they must be needed for that.
    equations = (eqn for outer in staged.program.eqns for eqn in equations_under(outer))
    has_noise = any(eqn.primitive.name == "random_bits" for eqn in equations)
    room = scratch if has_noise else min(scratch, _LARGE_SCRATCH)
    inputs = [i < len(group.roles.names) for i in range(len(staged.program.invars))]
    if (needed := profile(staged.program, inputs).live_bytes) <= room:
        return staged
    smaller = max(1, int(size * room / needed / 4))
    if _needs_all(job, traces, group, name, smaller):
        return staged
    return _staged(job, group, name, data, smaller)


def _staged(job: Job, group: Group, name: str, data: PyTree, size: int) -> Staged:
    roles, start = group.roles, group.types[1].validation_rows
    inputs = jax.tree.map(whole_type, Inputs({}, data, job.tables[1], np.zeros(2, np.uint32)))
    cut = job.example_axis, _examples(job, group, data), size
    if name == "predict" and job.predict:
        outputs = functools.partial(all_outputs, roles.kind, job.predict, *cut)
        return job.stage(outputs, roles.types, start, inputs)
    assert group.validation_loss is not None
    is_streamed = isinstance(job.validation, Stream)
    loss = functools.partial(mean_loss, roles.kind, group.validation_loss, is_streamed, *cut)
    return job.stage(loss, roles.types, *job.argument_types(), start, inputs)


def _scoring_trace(job: Job, group: Group, size: int) -> checks.LossTrace:
    loss, kind = group.validation_loss, group.roles.kind
    assert loss is not None and job.validation is not None

    def call(arrays: list[jax.Array], *others: PyTree) -> tuple[list[jax.Array], jax.Array]:
        return arrays, loss.value(kind, arrays, *others)

    with tracing_for(job.placement.mesh):
        batch = batch_type(job.validation.sample, size)
        return checks.trace_loss(call, kind, batch, *job.argument_types())


def _needs_all(job: Job, traces: Traces, group: Group, name: str, size: int) -> bool:
    """Whether that program gives another result in batches of that size than on all at once."""
    assert job.validation is not None
    is_streamed, structure = isinstance(job.validation, Stream), group.roles.kind.structure
    size = max(size, 2) if is_streamed else min(max(size, _LEAST_TRIED), _MOST_TRIED)
    traced = _scoring_trace(job, group, size) if name == "validate" else None
    if (key := ("needs all", group.roles if traced is None else traced.outline)) in traces:
        return bool(traces[key])
    batch = jax.tree.map(lambda x: to_host(x)[np.arange(size) % len(x)], job.validation.sample)
    arrays = list(job.first_member(group.roles)[0].values())
    if traced is None:
        assert job.predict is not None
        member, tried = in_inference_mode(structure.build(arrays)), traces.setdefault("mixing", {})
        traces[key] = checks.mixes_examples(job.predict, member, batch, tried)
    elif is_streamed and checks.compares_pairs(traced):
        traces[key] = False  # such a loss is defined by the batches that it is given
    else:
        traces[key] = not _is_a_mean(job, group, checks.nudged(arrays, structure.is_state), batch)
    return bool(traces[key])


def _is_a_mean(job: Job, group: Group, arrays: Sequence[ArrayValue], batch: PyTree) -> bool:
    """A term may be off at first, or for some members, so it tries both ends of each keyword."""
    loss, key = group.validation_loss, jax.random.key(0)
    assert loss is not None
    values = {name: to_host(x) for name, x in job.hyper.items()}
    values = {"step": np.array([0, 1 << 20], np.int32), **values}
    for end in (np.min, np.max) if loss.names else (np.min,):
        hyper = {name: end(values[name], axis=0) for name in loss.names}
        score = functools.partial(loss.value, group.roles.kind, key=key, hyper=hyper)
        if not checks.is_a_mean(score, arrays, batch):
            return False
    return True
