"""Running a job the way its schedules say."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping._job import Feed, Job, Result, Task
from abreast.mapping.plan import Schedule
from abreast.mapping.run._chunk_loop import ChunkLoop
from abreast.mapping.run._fused_gradient import with_fused_gradient
from abreast.mapping.run._sharding import on_auto_axes, spread
from abreast.mapping.run._sweep import Sweep
from abreast.programs import FlatFunction, evaluate, profile, type_of
from abreast.programs.passes import (
    hoist_shared_work,
    with_fast_convolutions,
    with_fast_random_bits,
    with_fast_weight_gradients,
)
from abreast.support import wide_dtype
from abreast.trees import interleave, take_rows


def run_job(
    job: Job, schedules: Sequence[Schedule], backend: str, *sources: jax.Array
) -> list[jax.Array]:
    def run(*sources: jax.Array) -> list[jax.Array]:
        outputs = [
            _run_task(task, schedule, job, backend, [_fed(feed, sources) for feed in task.feeds])
            for task, schedule in zip(job.tasks, schedules, strict=True)
        ]
        return [_assembled(result, job, outputs) for result in job.results]

    return run(*sources) if job.mesh is None else list(on_auto_axes(run, job.mesh, *sources))


def _fed(feed: Feed, sources: Sequence[jax.Array]) -> jax.Array:
    """A program's input, with the mapped axes first."""
    array, axes = sources[feed.source], [axis for axis in feed.axes if axis is not None]
    if axes != list(range(len(axes))):
        array = jnp.moveaxis(array, axes, range(len(axes)))
    return array if feed.rows is None else take_rows(array, feed.rows)


def _run_task(
    task: Task, schedule: Schedule, job: Job, backend: str, inputs: list[jax.Array]
) -> list[jax.Array]:
    program = task.program
    if backend == "cpu":
        program = with_fast_weight_gradients(with_fast_random_bits(with_fast_convolutions(program)))
    has_axis = [[axis is not None for axis in feed.axes] for feed in task.feeds]
    has_steps = schedule.chunk < task.members
    if has_steps and profile(program, task.own_inputs).shared_flops:
        once, program = hoist_shared_work(program, task.own_inputs)
        shared = [x for x, own in zip(inputs, task.own_inputs, strict=True) if not own]
        inputs = [*inputs, *evaluate(once, *shared)]
        has_axis += [[False] * len(task.sizes)] * len(once.outvars)

    fn: FlatFunction = functools.partial(evaluate, program)
    for axis in reversed(range(len(task.sizes))):
        size, chunk = schedule.sizes[axis], schedule.chunks[axis]
        recompute = schedule.backward == "recomputed" and (axis == 0 or chunk < size)
        loop = ChunkLoop(size, chunk, schedule.unrolled, recompute, in_place=recompute)
        reductions = [of_output[axis] for of_output in task.reductions]
        sweep = Sweep(fn, [flags[axis] for flags in has_axis], reductions, loop, job.axis_name)
        fn = sweep

    def wrap(sweep: Sweep) -> FlatFunction:
        is_fused = schedule.backward == "fused"
        return with_fused_gradient(sweep, schedule.forward_chunk) if is_fused else sweep

    if job.mesh is None:
        return wrap(sweep)(*inputs)
    return spread(sweep, wrap, task.members, job.mesh, inputs)


def _assembled(result: Result, job: Job, outputs: Sequence[list[jax.Array]]) -> jax.Array:
    arrays = [outputs[piece.task][piece.output] for piece in result.pieces]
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
