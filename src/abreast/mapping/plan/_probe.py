"""Compiling a job by itself, on the types of its sources, to learn its scratch or its time."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import jax
from jax.core import ShapedArray
from jax.experimental import checkify

from abreast.mapping._job import Job
from abreast.mapping.plan._hazards import can_stand_in_a_rule
from abreast.mapping.plan._plan import Schedule
from abreast.programs import FlatFunction, Hardware, has_checks, pull_back
from abreast.programs.passes import with_derivative_from
from abreast.support import is_symbolic
from abreast.trees import is_inexact

# Takes a job, its schedules, the backend and the sources.
Runner = Callable[..., list[jax.Array]]
CompilerOptions = Mapping[str, str | int | bool]


def compiles_alone(job: Job) -> bool:
    """Whether it needs no Ref or symbolic size, and no `shard_map` or named `vmap` around it."""
    if not all(type(t) is ShapedArray and not is_symbolic(*t.shape) for t in job.source_types):
        return False
    effects = [effect for program in job.programs for effect in program.effects]
    names = {getattr(effect, "name", job.axis_name) for effect in effects}
    return not (names - {job.axis_name} or jax.sharding.get_abstract_mesh().manual_axes)


def lowered(
    job: Job, schedules: Sequence[Schedule], moved: Set[int], hardware: Hardware, run_job: Runner
) -> jax.stages.Lowered:
    """The job, with the gradient of the `moved` sources if it has one."""
    run: FlatFunction = functools.partial(run_job, job, schedules, hardware.backend)
    types = job.source_types
    sources = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    if any(map(has_checks, job.programs)):
        run = _with_checks_as_results(run)
    jitted = jax.jit(run)  # traced once for the cotangents' shapes and the derivative
    with jax.default_device(hardware.device), jax.disable_jit(False):
        if moved:
            # With a while loop or a callback, say, there is no reverse derivative.
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                return _with_gradient(job, jitted, sources, sorted(moved))
        return jitted.lower(*sources)


def compiled(probe: jax.stages.Lowered, options: CompilerOptions) -> jax.stages.Compiled:
    numbers_too: Any = dict(options) or None  # which JAX 0.10 takes, but leaves out of its type
    return probe.compile(numbers_too)


def scratch_of(program: jax.stages.Compiled) -> int | None:
    analysis = program.memory_analysis()
    return None if analysis is None else int(analysis.temp_size_in_bytes)


def _with_gradient(
    job: Job, jitted: jax.stages.Wrapped, sources: Sequence[object], moved: Sequence[int]
) -> jax.stages.Lowered:
    outputs = jax.eval_shape(jitted, *sources)
    cotangents = {i: y for i, y in enumerate(outputs) if is_inexact(y)}
    run: FlatFunction = jitted
    if all(map(can_stand_in_a_rule, job.programs)):  # as the real call takes it
        run = with_derivative_from(jitted, lambda _: jitted)
    both = jax.jit(lambda sources, cotangents: pull_back(run, sources, moved, cotangents))
    return both.lower(sources, cotangents)


def _with_checks_as_results(run: FlatFunction) -> FlatFunction:
    return lambda *sources: jax.tree.leaves(checkify.checkify(run)(*sources))
