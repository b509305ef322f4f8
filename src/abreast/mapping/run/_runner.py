"""Running a job the way its schedules say."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.mapping._job import AnyFeed, Feed, Job, Joined, Piece, Result, Table, Task
from abreast.mapping.plan import Schedule, copies_leave_a_trace
from abreast.mapping.run._chunk_loop import ChunkLoop, only_if
from abreast.mapping.run._fused_gradient import with_fused_gradient
from abreast.mapping.run._sharding import on_auto_axes, resplit, spread
from abreast.mapping.run._sweep import Sweep
from abreast.programs import (
    Effect,
    FlatFunction,
    effects_of,
    evaluate,
    has_checks,
    is_debug_output,
    profile,
    rewrite,
    type_of,
)
from abreast.programs.packs import resized
from abreast.programs.passes import (
    hoist_shared_work,
    with_convolutions_as,
    with_fast_random_bits,
    with_fast_weight_gradients,
    with_rules_aligned,
    with_rules_kept,
)
from abreast.support import covers, wide_dtype, widened
from abreast.trees import interleave, is_inexact, take_rows


def run_job(
    job: Job, schedules: Sequence[Schedule], backend: str, *sources: jax.Array
) -> list[jax.Array]:
    def run(*sources: jax.Array) -> list[jax.Array]:
        # JAX cannot slice an axis that is split over Explicit devices, so that is gathered first.
        splits = job.split_of(job.tasks[0])
        must_gather = any(splits) and not (len(schedules) == 1 and schedules[0].strategy == "vmap")
        outputs = []
        for task, schedule in zip(job.tasks, schedules, strict=True):
            inputs = [_fed(feed, sources, must_gather) for feed in task.feeds]
            outputs.append(_run_task(task, schedule, job, backend, inputs))
        results = [_assembled(result, job, outputs) for result in job.results]
        if must_gather and job.mesh is None:
            results = [_split_again(y, r, job) for y, r in zip(results, job.results, strict=True)]
        return results

    return run(*sources) if job.mesh is None else list(on_auto_axes(run, job.mesh, *sources))


def _split_again(array: jax.Array, result: Result, job: Job) -> jax.Array:
    if not isinstance(result.axis, int) or (len(job.tasks) > 1 and not result.pieces[0].members):
        return array  # it has no axis for all members
    task, output = result.pieces[0][:2]
    pairs = zip(job.split_of(job.tasks[task]), job.tasks[task].reductions[output], strict=True)
    return resplit(array, dict(enumerate((s for s, how in pairs if how == "stack"), result.axis)))


def _fed(feed: AnyFeed, sources: Sequence[jax.Array], gathered: bool) -> jax.Array:
    """A program's input, with the mapped axes first."""
    if isinstance(feed, Table):
        return jnp.asarray(feed.values)
    if isinstance(feed, Joined):
        pairs = zip(feed.parts, feed.counts, strict=True)
        return lax.concatenate([_padded(part, (n, *feed.shape), sources) for part, n in pairs], 0)
    array, axes = sources[feed.source], [axis for axis in feed.axes if axis is not None]
    if gathered and axes:
        array = resplit(array, dict.fromkeys(axes))
    if axes != list(range(len(axes))):
        array = jnp.moveaxis(array, axes, range(len(axes)))
    return array if feed.rows is None else take_rows(array, feed.rows)


def _padded(feed: Feed, shape: tuple[int, ...], sources: Sequence[jax.Array]) -> jax.Array:
    """One kind's rows of a pack's input."""
    array = _fed(feed, sources, False)
    if feed.axes == (None,):  # its gradient is summed in the wide type
        array = lax.broadcast(widened(array), shape[:1]).astype(array.dtype)
    return resized(array, shape)


def _run_task(
    task: Task, schedule: Schedule, job: Job, backend: str, inputs: list[jax.Array]
) -> list[jax.Array]:
    effects = effects_of(task.program)
    only_reports = effects <= {Effect.PRINT} and bool(effects or has_checks(task.program))
    is_plain = not schedule.has_loop and schedule.backward != "recomputed"
    if is_plain or not (only_reports and schedule.has_gradient):
        return _swept(task, schedule, job, backend, inputs)
    # The derivative of a loop could drop or repeat prints and checks, so they get a pass of their
    # own, which is not differentiated. XLA keeps only the work of that pass that they need.
    forward = dataclasses.replace(schedule, backward="stored", has_gradient=False)
    _swept(task, forward, job, backend, list(map(_without_gradient, inputs)))
    silent = rewrite(task.program, lambda eqn: None if is_debug_output(eqn) else eqn)
    return _swept(dataclasses.replace(task, program=silent), schedule, job, backend, inputs)


def _without_gradient(array: jax.Array) -> jax.Array:
    is_float = is_inexact(array) and not isinstance(array, jax.Ref)
    return lax.stop_gradient(array) if is_float else array


def _swept(
    task: Task, schedule: Schedule, job: Job, backend: str, inputs: list[jax.Array]
) -> list[jax.Array]:
    program = with_convolutions_as(schedule.convolutions, task.program)
    if backend == "cpu":
        program = with_fast_weight_gradients(with_fast_random_bits(program))
    if schedule.has_gradient and schedule.chunk > 1:
        program = with_rules_aligned(program)
    if schedule.has_loop:
        program = with_rules_kept(program, schedule.has_gradient)
    has_axis = [[axis is not None for axis in feed.axes] for feed in task.feeds]
    if not schedule.is_one_step and profile(program, task.own_inputs).shared_flops:
        once, program = hoist_shared_work(program, task.own_inputs)
        shared = [x for x, own in zip(inputs, task.own_inputs, strict=True) if not own]
        inputs = [*inputs, *evaluate(once, *shared)]
        has_axis += [[False] * len(task.sizes)] * len(once.outvars)

    # JAX cannot tell how to split an update of an array that is split over Explicit devices.
    can_write_rows = not any(any(type_of(var).sharding.spec) for var in program.outvars)
    keeps_effects = bool(effects_of(program) - {Effect.PRINT, Effect.WRITE})
    fn: FlatFunction = functools.partial(evaluate, program)
    for axis in reversed(range(len(task.sizes))):
        size, chunk = schedule.sizes[axis], schedule.chunks[axis]
        recompute = schedule.backward == "recomputed" and (axis == 0 or not covers(chunk, size))
        loop = ChunkLoop(
            size, chunk, schedule.unroll, recompute, recompute and can_write_rows, keeps_effects
        )
        reductions = [of_output[axis] for of_output in task.reductions]
        sweep = Sweep(fn, [flags[axis] for flags in has_axis], reductions, loop, job.axis_name)
        fn = sweep

    def wrap(sweep: Sweep) -> FlatFunction:
        if schedule.backward == "fused":
            return with_fused_gradient(sweep)
        if schedule.backward == "recomputed" and schedule.is_one_step:
            # XLA would overlap the kinds, but it runs a branch on its own, as it does a loop.
            return functools.partial(only_if, lax.optimization_barrier(jnp.array(True)), sweep)
        return sweep

    if job.mesh is None:
        return wrap(sweep)(*inputs)
    return spread(sweep, wrap, task.members, job.mesh, inputs, copies_leave_a_trace(task.program))


def _cut(array: jax.Array, piece: Piece) -> jax.Array:
    if piece.corner is None:
        return array
    start, (count, *shape) = piece.corner
    return lax.slice(array, [start] + [0] * len(shape), [start + count, *shape])


def _assembled(result: Result, job: Job, outputs: Sequence[list[jax.Array]]) -> jax.Array:
    arrays = [_cut(outputs[piece.task][piece.output], piece) for piece in result.pieces]
    if result.axis is None:
        return arrays[0]
    if isinstance(result.axis, int):
        positions = [piece.members or () for piece in result.pieces]
        stacked = interleave(arrays, positions) if any(positions) else arrays[0]
        return jnp.moveaxis(stacked, 0, result.axis) if result.axis else stacked

    total = sum(arrays[1:], start=arrays[0])
    if result.axis == "mean":
        count = sum(job.tasks[piece.task].members for piece in result.pieces)
        total = total / count
    outvars = [job.tasks[piece.task].program.outvars[piece.output] for piece in result.pieces]
    dtype = jnp.result_type(*map(type_of, outvars))
    was_widened = jnp.issubdtype(dtype, np.floating) and wide_dtype(dtype) != dtype
    return total.astype(dtype) if was_widened else total
