"""`iterate`: advances each member's state by the user's own step."""

import dataclasses
import datetime
from collections.abc import Callable, Sequence

import jax

from abreast.checks import Mode
from abreast.mapping import Members, Strategy, checked_options
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training._pipeline import run_pipeline
from abreast.training.checkpoint import Description, describe_iterate
from abreast.training.results import Run
from abreast.training.run import Epoch, Trainer, Watch
from abreast.training.state import Named, checked_goal
from abreast.training.trace import (
    Evaluate,
    Functions,
    Hyper,
    Job,
    Seeds,
    StepFunction,
    check_hyper_size,
    checked_hyper,
    trace_iterate,
)
from abreast.trees import PyTree, listed

_REPORTS = 100


def iterate(
    step: StepFunction,
    states: Members | Sequence[PyTree],
    *,
    steps: int,
    report_every: int | None = None,
    evaluate: Evaluate | None = None,
    rng: Seeds = 0,
    hyper: Hyper | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | datetime.timedelta | None = None,
    callback: Callable[[Epoch], object] | None = None,
    progress: bool = True,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
    pack: bool = True,
) -> Run:
    """Repeats your own step on many states at once, with reports, callbacks and checkpoints.

    Args:
        step: `step(state, key, **hyper)` returns the next state and a dict of scalars to report.
            A NaN there means that there is nothing to report, as when no episode has ended.
        states: a `Members`, or a list with the first state of each member.
        steps: how many to take.
        report_every: the steps in one row of the history; by default a hundredth, or at least 1.
        evaluate: `evaluate(state, key, **hyper)` returns a dict of scalars, which join each report.
            It runs after the report's last step, with a key that no step gets, and changes nothing.
        rng: as for `fit`. Step `t` gets `fold_in(member's key, t)`.
        hyper: for each keyword of `step` or `evaluate`, one value a member.
        monitor: the reported number that ranks members; by default any "loss".
        mode: as for `fit`.
        checkpoint: a folder to save to. The same call resumes from it.
        checkpoint_every: reports or time between saves; by default one report. The last is saved.
        callback: called with an `Epoch` after each report; it may log, stop or replace members.
        progress: whether to show a progress bar.
        chunk: as for `fit`.
        memory: as for `fit`.
        strategy: as for `map`.
        mesh: its first axis splits the members over devices.
        pack: as for `map`.

    Returns:
        A `Run` whose `members` are the last states. One that turns non-finite keeps its last good
        state, and is in `failed`.

    >>> import numpy as np
    >>> def grow(state, key, *, rate):
    ...     return state * (1 + rate), {"size": state}
    >>> run = iterate(grow, [np.float32(1)] * 2, steps=2, hyper={"rate": [1, 2]}, progress=False)
    >>> [state.item() for state in run.members], run.history["size"].tolist()
    ([4.0, 9.0], [[1.0, 1.0], [2.0, 3.0]])
    """
    members = states if isinstance(states, Members) else Members(listed("states", states))
    steps, every = checked_lengths(steps, report_every)
    watch = Watch(callback, progress, checkpoint, checkpoint_every)
    options = checked_options(chunk, memory, strategy, mesh, pack, differentiable=False)
    job = Job.of(members, rng, checked_hyper(hyper), options)
    check_hyper_size(job.hyper, len(members))
    functions = [(step,) if evaluate is None else (step, evaluate)] * len(members)
    return run_steps(job, functions, steps, every, monitor, mode, watch)


def checked_lengths(steps: int, report_every: int | None) -> tuple[int, int]:
    """The steps in all, and those in a report."""
    steps = checked_count("steps", steps, least=0)
    every = max(1, steps // _REPORTS) if report_every is None else report_every
    return steps, checked_count("report_every", every)


def run_steps(
    job: Job,
    functions: Sequence[Functions],
    steps: int,
    every: int,
    monitor: str | None,
    mode: Mode | None,
    watch: Watch,
    call: str = "iterate",
    **settings: object,
) -> Run:
    """A checkpoint must have been written by the same `call`, with the same `settings`."""

    def trace(hyper: Named, scratch: float) -> Job:
        traced = trace_iterate(functions, dataclasses.replace(job, hyper=hyper), every)
        names = list(traced.reported)
        if monitor is None and call != "iterate":
            raise ValueError(f"`{call}` needs `monitor`, to rank the configs: one of {names}.")
        goal = checked_goal(monitor, "loss" if "loss" in names else None, mode, names)
        return dataclasses.replace(traced, goal=goal)

    def describe(trainer: Trainer, metrics: object) -> Description:
        return dataclasses.replace(
            describe_iterate(functions, trainer), call=call, settings=settings
        )

    return run_pipeline(job, trace, steps, watch, describe)[0]
