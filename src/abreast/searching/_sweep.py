"""`sweep`: one `iterate` of every config, from every seed."""

import datetime
import math
from collections.abc import Callable

import jax

from abreast.checks import Mode
from abreast.mapping import Strategy, checked_options
from abreast.searching._grid import Grid, may_share_traces, until_alike
from abreast.searching._halving import SuccessiveHalving
from abreast.searching._result import Search
from abreast.searching.configs import (
    GivenConfigs,
    Taker,
    checked_configs,
    defaults_of,
    names_by_argument,
    with_entries,
)
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training import Epoch, Run, Watch, checked_lengths, run_steps
from abreast.training.trace import Evaluate, Job, StepFunction, checked_hyper
from abreast.trees import PathPredicate, PyTree, as_key

_STEP_ARGUMENTS = "state", "key"
_FOR_ALL_CONFIGS = "steps", "seeds", "report_every"


def sweep(
    make: Callable[..., PyTree],
    step: StepFunction,
    configs: GivenConfigs,
    *,
    steps: int,
    monitor: str | None = None,
    mode: Mode | None = None,
    seeds: int = 1,
    report_every: int | None = None,
    evaluate: Evaluate | None = None,
    halving: int | None = None,
    rng: int | jax.Array = 0,
    shared: PathPredicate | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | datetime.timedelta | None = None,
    callback: Callable[[Epoch], object] | None = None,
    progress: bool = True,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
    pack: bool = True,
) -> Search:
    """Repeats your own step for every config and seed at once, and ranks the configs.

    An entry of a config goes to each of `make`, `step` and `evaluate` that has a parameter of its
    name, as in `search`.

    Args:
        make: `make(key, **entries)` gives the first state of one member.
        step: `step(state, key, **entries)`, as for `iterate`.
        configs: an iterable of dicts, or a DataFrame with a row for each.
        steps: the most that a member takes.
        monitor: the reported number that ranks configs. It must be given. A member's score is its
            last report of this that has a value, and a config's is the mean over its seeds.
        mode: as for `fit`.
        seeds: the members of each config.
        report_every: as for `iterate`.
        evaluate: `evaluate(state, key, **entries)`, as for `iterate`.
        halving: keeps the best `1 / halving` of the configs after `1 / halving ** 2` of the
            reports, and again after `1 / halving` of them.
        rng: a seed or a key. Member `i` of every config is made and run with `fold_in(key, i)`.
        shared: as for `search`.
        checkpoint: a folder to save to. The same call resumes from it.
        checkpoint_every: as for `iterate`.
        callback: as for `iterate`. It sees members, by config and then by seed.
        progress: whether to show a progress bar.
        chunk: as for `fit`.
        memory: as for `fit`.
        strategy: as for `map`.
        mesh: as for `iterate`.
        pack: as for `map`.

    Returns:
        A `Search`, with the score of each config and the `Run` of all members.

    >>> import numpy as np
    >>> def grow(state, key, *, rate):
    ...     return state * (1 + rate), {"size": state}
    >>> found = sweep(lambda key: np.float32(1), grow, [{"rate": 1.0}, {"rate": 2.0}], steps=3,
    ...               monitor="size", mode="max", progress=False)
    >>> found.scores.tolist(), found.ranking
    ([4.0, 9.0], [1, 0])
    """
    configs = checked_configs(configs, defaults_of(make, step, evaluate))
    grid = Grid(configs, as_key("rng", rng), checked_count("seeds", seeds))
    steps, every = checked_lengths(checked_count("steps", steps), report_every)
    factor = None if halving is None else checked_count("halving", halving, least=2)
    cuts = SuccessiveHalving(len(configs), math.ceil(steps / every), factor, report_every=every)
    options = checked_options(chunk, memory, strategy, mesh, pack, differentiable=False)
    watch = grid.watched(Watch(callback, progress, checkpoint, checkpoint_every), cuts)
    takers = [Taker.of("make", make, ["key"]), Taker.of("step", step, _STEP_ARGUMENTS)]
    if evaluate is not None:
        takers.append(Taker.of("evaluate", evaluate, _STEP_ARGUMENTS))
    names, may_share = (
        names_by_argument(configs, takers, _FOR_ALL_CONFIGS),
        may_share_traces(checkpoint),
    )
    variants = [
        with_entries(t.argument, t.fn, configs, names[t.argument], may_share) for t in takers[1:]
    ]
    members = grid.members(make, names["make"], shared)
    settings = grid.settings(factor and [factor, every, *cuts.rungs, monitor, mode])

    def attempt() -> Run:
        job = Job.of(members, grid.keys, checked_hyper(grid.hyper(variants)), options)
        functions = list(zip(*(grid.for_members(v.functions()) for v in variants), strict=True))
        return run_steps(job, functions, steps, every, monitor, mode, watch, "sweep", **settings)

    return grid.result(until_alike(variants, attempt), cuts)
