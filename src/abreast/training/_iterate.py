"""`iterate`: advances each member's state by the user's own step."""

import datetime
import functools
from collections.abc import Callable, Sequence

import jax

from abreast.mapping import Members, Strategy, checked_options
from abreast.programs import refusing_draws
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training._iterate_identity import describe_iterate
from abreast.training._loop import Watch, start
from abreast.training._run import Run, finished
from abreast.training._stepper import StepCourse, StepFunction, Stepper, call_step
from abreast.training.checks import checked_goal
from abreast.training.driver import (
    Cohort,
    Driver,
    Epoch,
    Ledger,
    Mode,
    Roster,
    Seeds,
    find_roles,
)
from abreast.training.learning import Hyper, accepted_names, check_hyper_size, checked_hyper
from abreast.trees import Kind, PyTree, describe, kinds_of, listed

_REPORTS = 100


def iterate(
    step: StepFunction,
    states: Members | Sequence[PyTree],
    *,
    steps: int,
    report_every: int | None = None,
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
    """Repeats a step on every member's state, with all that `fit` has around its own.

    Args:
        step: `step(state, key, **hyper)` returns the next state and a dict of scalars to report.
            A NaN there means that there is nothing to report, as when no episode has ended.
        states: a `Members`, or a list with the first state of each member.
        steps: how many to take.
        report_every: the steps in one row of the history; by default a hundredth, or at least 1.
        rng: as for `fit`. Step `t` gets `fold_in(member's key, t)`.
        hyper: for each keyword of `step`, one value a member.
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
    steps = checked_count("steps", steps, least=0)
    every = max(1, steps // _REPORTS) if report_every is None else report_every
    watch = Watch(callback, progress, checkpoint, checkpoint_every)
    options = checked_options(chunk, memory, strategy, mesh, pack, differentiable=False)
    roster = Roster(members, rng, checked_hyper(hyper), options)
    check_hyper_size(roster.hyper, len(members))
    steppers = _steppers(step, roster)
    names = steppers[0].names
    goal = checked_goal(monitor, "loss" if "loss" in names else None, mode, names)

    cohorts = [Cohort(roster, s.roles, range(len(s.roles.kind.members))) for s in steppers]
    course = StepCourse(steppers, checked_count("report_every", every))
    driver = Driver(roster, cohorts, course, Ledger.empty(len(members), names, []), goal)
    start(steps, driver, watch, functools.partial(describe_iterate, driver, steppers))
    return finished(driver, watch)


def _steppers(step: StepFunction, roster: Roster) -> list[Stepper]:
    if not callable(step):
        raise TypeError(f"`step` must be a function of (state, key), not {describe(step)}.")
    for name in roster.hyper.keys() - set(accepted_names(step, roster.hyper)):
        raise TypeError(f"Nothing takes hyper[{name!r}]. Give `step` a parameter of that name.")
    types = roster.types()
    names: list[str] = []

    def call(kind: Kind, *args: PyTree) -> PyTree:
        arrays, report = call_step(refusing_draws("`step`", step), kind, *args)
        names[:] = report  # in the user's order, which a traced dict loses
        return arrays, report

    steppers: list[Stepper] = []
    for kind in kinds_of(roster.members):
        _refuse_refs(kind)
        roles = find_roles("step", functools.partial(call, kind), kind, types, lambda _: False)
        first = steppers[0].names if steppers else list(names)
        if set(names) != set(first):
            raise ValueError(
                f"`step` reports {names} for member {kind.members[0]}, but {first} for member 0. "
                "All members must report the same names."
            )
        steppers.append(Stepper(roles, step, first))
    return steppers


def _refuse_refs(kind: Kind) -> None:
    for path, leaf in zip(kind.structure.key_paths, kind.structure.statics, strict=True):
        if isinstance(leaf, jax.Ref):
            raise TypeError(
                f"states[{kind.members[0]}]{jax.tree_util.keystr(path)} is a Ref, which a run "
                "cannot copy, save or roll back. Give its value, `ref[...]`, and have `step` "
                "return the new one."
            )
