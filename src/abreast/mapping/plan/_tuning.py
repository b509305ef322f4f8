"""`strategy="tune"`: timing the few best candidates of each task, on made-up inputs."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from abreast.mapping._job import Job, Piece, Result, Task
from abreast.mapping.plan._budget import scratch_budget
from abreast.mapping.plan._candidates import usual_form
from abreast.mapping.plan._hazards import why_not_to_try
from abreast.mapping.plan._plan import Schedule, Timing
from abreast.mapping.plan._planner import Planner
from abreast.mapping.plan._probe import (
    CompilerOptions,
    Runner,
    compiled,
    compiles_alone,
    lowered,
    scratch_of,
)
from abreast.mapping.plan._winners import Seconds, file_for, recalled, remember
from abreast.programs import count_cores
from abreast.trees import PyTree, is_inexact, is_key

_MOST_TIMED = 6
_HOPELESS = 2  # times the best: as predicted on a CPU, and as measured
_TIE = 1.02  # within this, the order of the predictions decides, and not the noise
_ROUNDS = 12
_TURN_SECONDS, _SECONDS_A_CANDIDATE = 0.01, 0.8
_MADE_UP_VALUES = 4099  # a prime, so that rows differ


def tuned(
    planner: Planner, moved: Set[int], run_job: Runner, options: CompilerOptions
) -> tuple[Schedule, ...]:
    """For each task, the schedule that ran fastest; or the predicted one, if none may be tried."""
    tuner = _Tuner(planner, moved, run_job, options)
    return tuple(map(tuner.winner, planner.job.tasks, planner.choices(moved)))


@dataclasses.dataclass(frozen=True)
class _Tuner:
    planner: Planner
    moved: Set[int]
    run_job: Runner
    options: CompilerOptions

    def winner(self, task: Task, ranked: Sequence[Schedule]) -> Schedule:
        shortlist, job = self._shortlist(ranked), _alone(self.planner.job, task)

        def untimed(cause: str) -> Schedule:
            return ranked[0].because(f"{ranked[0].reason}; not timed, since {cause}")

        if len(ranked) == 1:
            return ranked[0]
        if obstacle := self._obstacle(job):
            return untimed(obstacle)
        if len(shortlist) < 2:
            return untimed("no other would fit")
        labels = [schedule.label for schedule in shortlist]
        file = file_for(job, self.planner.hardware, (sorted(self.moved), labels, self.options))
        if not (seconds := recalled(file, labels)):
            with _unless_out_of_memory():
                seconds = self._timed(job, shortlist)
            if not seconds:
                return untimed("there is no room to")
            remember(file, seconds)
        good_enough = _TIE * min(seconds.values())
        best = next(s for s in shortlist if seconds.get(s.label, math.inf) <= good_enough)
        timings = tuple(Timing(s.label, s.seconds, seconds.get(s.label)) for s in shortlist)
        return dataclasses.replace(best, reason=f"timed fastest: {best.label}", candidates=timings)

    @property
    def _budget(self) -> float:
        return scratch_budget(self.planner.options, self.planner.hardware)

    def _shortlist(self, ranked: Sequence[Schedule]) -> list[Schedule]:
        """The best of each family, since neighbours differ by less than a clock can tell."""
        best: dict[Hashable, Schedule] = {}
        for schedule in ranked:
            if schedule.bytes <= self._budget:
                best.setdefault(_family(schedule), schedule)
        found, hardware = list(best.values()), self.planner.hardware
        # What users would write by hand is always among them.
        plain = [s for s in found if (s.unroll, s.convolutions) == (1, usual_form(hardware))]
        by_hand = [s for s in plain if s.is_one_step or s.chunk == 1]
        # Elsewhere than on a CPU, the rates are only estimates.
        near = [
            s for s in found if not hardware.is_cpu or s.seconds <= _HOPELESS * found[0].seconds
        ]
        kept = list(dict.fromkeys([*found[:1], *by_hand, *near]))[:_MOST_TIMED]
        return [schedule for schedule in found if schedule in kept]

    def _obstacle(self, job: Job) -> str | None:
        if jax.process_count() > 1:
            return "hosts could choose differently"
        if obstacle := why_not_to_try(job.programs[0], bool(self.moved)):
            return obstacle
        return None if compiles_alone(job) else "it cannot run by itself"

    def _timed(self, job: Job, shortlist: Sequence[Schedule]) -> Seconds:
        hardware = self.planner.hardware
        with ThreadPoolExecutor(count_cores()) as pool:  # XLA compiles while Python traces
            probes = (lowered(job, [s], self.moved, hardware, self.run_job) for s in shortlist)
            compiling = [pool.submit(compiled, probe, self.options) for probe in probes]
        fitting = {}
        for schedule, future in zip(shortlist, compiling, strict=True):
            with _unless_out_of_memory():
                if (scratch_of(future.result()) or 0) <= self._budget:
                    fitting[schedule.label] = future.result()
        first = next(iter(fitting.values()), None)
        if first is None or _bytes_around(first) > hardware.memory / 2:
            return {}
        with jax.debug_nans(False), jax.debug_infs(False), jax.default_device(hardware.device):
            with jax.ensure_compile_time_eval():
                args = jax.tree.map(_made_up, first.in_avals[0])
                places = first.input_shardings[0] if job.mesh is not None else None
                args = jax.device_put(args, places)
            return _race(fitting, args)


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise


def _bytes_around(compiled: jax.stages.Compiled) -> int:
    """Of its arguments and results, on one device."""
    sizes = compiled.memory_analysis()
    return 0 if sizes is None else int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes)


def _family(schedule: Schedule) -> Hashable:
    size = "all" if schedule.is_one_step else math.ceil(math.log(schedule.chunk, 4))
    return size, schedule.unroll > 1, schedule.convolutions


def _alone(job: Job, task: Task) -> Job:
    outputs = range(len(task.program.outvars))
    return job._replace(tasks=(task,), results=tuple(Result((Piece(0, i),), None) for i in outputs))


def _made_up(like: jax.ShapeDtypeStruct) -> jax.Array | np.ndarray:
    """Small floats of both signs. All else is zero, which is an index into anything."""
    if is_key(like):
        return jax.numpy.zeros(like.shape, like.dtype)
    values = np.zeros(_MADE_UP_VALUES)
    if is_inexact(like):
        values = np.random.default_rng(0).normal(0, 0.1, _MADE_UP_VALUES)
    return np.resize(values.astype(like.dtype), like.shape)


def _race(runs: Mapping[str, Callable[..., PyTree]], args: Sequence[PyTree]) -> Seconds:
    """The best seconds of each. They take turns, so that a busy spell favours none."""

    def once(run: Callable[..., PyTree]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(run(*args))
        return time.perf_counter() - start

    times = {label: [once(run)] for label, run in runs.items()}  # which also sets each up
    for _ in range(_ROUNDS):
        best = min(map(min, times.values()))
        for label, taken in times.items():
            is_hopeless = len(taken) > 3 and min(taken) > _HOPELESS * best
            if len(taken) < 2 or not (is_hopeless or sum(taken[1:]) > _SECONDS_A_CANDIDATE):
                end = sum(taken) + _TURN_SECONDS
                while sum(taken) < end:
                    taken.append(once(runs[label]))
    return {label: min(taken) for label, taken in times.items()}
