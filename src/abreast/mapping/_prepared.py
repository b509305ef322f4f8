"""A job with its plans and its compiled code: for the call alone, and for each gradient taken."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.core import ShapedArray

from abreast.mapping._job import Job
from abreast.mapping._options import Options
from abreast.mapping.describe import pack_job
from abreast.mapping.plan import (
    OverBudget,
    Plan,
    Planner,
    Schedule,
    can_stand_in_a_rule,
    hold_to_budget,
    needs_probe,
    summarize,
    tuned,
)
from abreast.mapping.run import run_job, tracing_for
from abreast.programs import FlatFunction, Hardware, cached_for, is_checking_values, size_in_bytes
from abreast.programs.packs import can_pack_now
from abreast.programs.passes import with_derivative_from
from abreast.support import guessed
from abreast.trees import is_inexact_type, member_devices

# The sources whose gradient is taken.
Moved = frozenset[int]
# Options for the compiler, as pairs of name and value.
CompilerOptions = tuple[tuple[str, str | int], ...]


class Planned(NamedTuple):
    """A plan, and the jitted function from a job's sources to its results.

    Attributes:
        calls: the jitted functions that have been built around `run`, which last as long as it.
    """

    plan: Plan
    run: jax.stages.Wrapped
    calls: dict[Hashable, jax.stages.Wrapped]


def prepare(
    job: Job, options: Options, hardware: Hardware, flags: CompilerOptions | None = None
) -> "Prepared":
    """A caller that gives `flags` compiles with them, and has counted the job's arrays itself."""
    if options.pack and not can_pack_now():
        options = dataclasses.replace(options, pack=False)
    if is_checking_values():  # which would look at the padding too
        options = dataclasses.replace(options, pack=False, checked=True)
    settings = options, hardware, flags
    key = job.outline, jax.enable_x64.value, *settings
    return cached_for(job.programs, key, lambda same: Prepared(job.with_programs(same), *settings))


class Prepared:
    """Each plan is made when it is first needed, since that may compile, or refuse a budget."""

    def __init__(
        self, job: Job, options: Options, hardware: Hardware, flags: CompilerOptions | None
    ) -> None:
        is_spread = member_devices(options.mesh) > 1 and all(t.members != 0 for t in job.tasks)
        self._job = job._replace(mesh=options.mesh if is_spread else None)
        self._options, self._flags = options, flags or ()
        self._hardware = hardware.holding(_resident_bytes(self._job)) if flags is None else hardware
        packed, self._apart = self._packed()
        self._planner = Planner(packed, options, self._hardware)
        self._is_x64 = jax.enable_x64.value
        self._plans: dict[Moved, Planned] = {}
        types = enumerate(job.source_types if options.differentiable else ())
        self._movable = frozenset(i for i, aval in types if is_inexact_type(aval))

    def __call__(self, *sources: jax.Array) -> list[jax.Array]:
        if any(isinstance(source, jax.core.Tracer) for source in sources):
            return self._when_traced(*sources)
        return list(self.planned().run(*sources))

    def planned(self, moved: Moved = frozenset()) -> Planned:
        if moved not in self._plans:
            self._plans[moved] = self._plan(moved)
        return self._plans[moved]

    def explained(self, note: Callable[[Plan], None]) -> FlatFunction:
        """The same call. `note` gets its plan, and another if it is differentiated later."""
        return self._switching(note) if self._can_wait else self._run(note, self._movable)

    def _switching(self, note: Callable[[Plan], None]) -> FlatFunction:
        run = functools.partial(self._run, note)
        return with_derivative_from(run(frozenset()), run)

    def _run(self, note: Callable[[Plan], None], moved: Moved) -> FlatFunction:
        def run(*sources: jax.Array) -> list[jax.Array]:
            with jax.enable_x64(self._is_x64):  # a rule runs after the caller's context has ended
                plan, jitted, _ = self.planned(moved)
                note(plan)
                return list(jitted(*sources))

        return run

    @functools.cached_property
    def _can_wait(self) -> bool:
        """Whether a gradient's plan can be left until one is taken."""
        if self._options.checked:  # `checkify` adds no checks to a derivative rule
            return False
        are_arrays = all(type(aval) is ShapedArray for aval in self._job.source_types)
        return (
            bool(self._movable) and are_arrays and all(map(can_stand_in_a_rule, self._job.programs))
        )

    @functools.cached_property
    def _when_traced(self) -> FlatFunction:
        if not self._can_wait or self._one_plan_suits_all():
            return self.planned(self._movable).run
        return self._switching(lambda plan: None)

    def _one_plan_suits_all(self) -> bool:
        """Then the trace is plainer, and quicker to differentiate."""
        planner, tasks = self._planner, self._job.tasks
        of_all = planner.fastest(self._movable)
        if self._options.strategy == "tune" or needs_probe(planner, of_all):
            return False
        feeds = [pair for task in tasks for pair in zip(task.feeds, task.own_inputs, strict=True)]
        own = self._movable & {i for feed, is_own in feeds if is_own for i in feed.sources}
        alone = zip(planner.fastest(frozenset()), of_all, strict=True)
        is_same = all(dataclasses.replace(a, backward=b.backward) == b for a, b in alone)
        return is_same and planner.fastest(own or self._movable) == of_all

    def _packed(self) -> tuple[Job, str]:
        """The job as it will run, and what keeps its tasks apart."""
        job, options = self._job, self._options
        if len(job.tasks) == 1 or job.axis_name is not None:
            return job, ""
        if not options.pack:
            return job, "checkify would check the padding" if options.checked else "packing is off"
        with tracing_for(job.mesh):
            packed, apart = pack_job(job, options.differentiable, self._hardware)
        return packed if len(packed.tasks) < len(job.tasks) else job, apart

    def _plan(self, moved: Moved) -> Planned:
        if self._planner.job is self._job:
            return self._planned_by(self._planner, moved, self._apart)
        with contextlib.suppress(OverBudget):
            return self._planned_by(self._planner, moved, self._apart)
        unpacked = Planner(self._job, self._options, self._hardware)
        return self._planned_by(unpacked, moved, "padded copies would not fit `memory`")

    def _planned_by(self, planner: Planner, moved: Moved, apart: str) -> Planned:
        job, backend = planner.job, self._hardware.backend
        if self._options.strategy == "tune":
            fastest = tuned(planner, moved, run_job, dict(self._flags))
        else:
            fastest = planner.fastest(moved)
        schedules: Sequence[Schedule] = hold_to_budget(planner, moved, fastest, run_job)

        def abreast_map(*sources: jax.Array) -> list[jax.Array]:
            return run_job(job, schedules, backend, *sources)

        members, kinds = sum(task.members for task in job.tasks), len(self._job.tasks)
        plan = dataclasses.replace(summarize(schedules), members=members, kinds=kinds, apart=apart)
        return Planned(plan, jax.jit(abreast_map), {})


def _resident_bytes(job: Job) -> float:
    """Of the arguments and the results, on one device."""
    size = 0.0
    for task in job.tasks:
        members, program = math.prod(guessed(task.sizes)) / member_devices(job.mesh), task.program
        own = [*task.own_inputs, *("stack" in how for how in task.reductions)]
        pairs = zip([*program.invars, *program.outvars], own, strict=True)
        size += sum(size_in_bytes(atom) * (members if is_own else 1) for atom, is_own in pairs)
    return size
