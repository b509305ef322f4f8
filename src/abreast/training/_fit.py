"""`fit`: trains many members at once, each as if it were alone."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from abreast.mapping import Strategy, checked_count, checked_options, summarize
from abreast.training._cohort import Cohort
from abreast.training._data import checked_rows, count_examples, member_keys
from abreast.training._hyper import checked_optimizers
from abreast.training._learner import Learner
from abreast.training._roles import Loss, find_roles
from abreast.training._run import Run
from abreast.trees import (
    Members,
    PathPredicate,
    PyTree,
    check_predicate,
    kinds_of,
    listed,
    with_arrays,
)


def fit(
    members: Members,
    loss: Loss,
    optimizer: Any,
    data: PyTree,
    *,
    epochs: int,
    batch_size: int | None = None,
    rng: Any = 0,
    hyper: Mapping[str, Any] | None = None,
    rows: Any = None,
    trainable: PathPredicate | None = None,
    progress: bool = True,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
) -> Run:
    """Trains all members at once. Each ends where a fit of it alone, with its key, would end.

    Args:
        members: a `Members`, or a list of members.
        loss: `loss(member, batch, key)` returns a scalar, or `(scalar, member)` to carry state.
        optimizer: an optax optimizer; with `hyper`, a factory such as `optax.adam`.
        data: a pytree of arrays with examples on axis 0.
        epochs: passes over the data.
        batch_size: examples a step; the last batch of an epoch may be short. None takes all.
        rng: a seed, a key (member `i` gets `fold_in(key, i)`) or one key a member. It decides
            the member's shuffling and the keys that `loss` gets.
        hyper: for each argument of the factory, one value a member.
        rows: shape `(members, m)`: the examples that each member trains on.
        trainable: a predicate on paths, which narrows the floating weights that train.
        progress: whether to show a progress bar.
        chunk: as for `map`.
        memory: a budget for the scratch of an epoch, as for `map`.
        strategy: as for `map`.

    >>> import optax
    >>> members = Members([{"w": np.float32(0)}] * 2)
    >>> run = fit(members, lambda m, x, key: ((m["w"] - x) ** 2).mean(), optax.sgd, np.ones(4),
    ...           epochs=1, hyper={"learning_rate": [0.25, 0.5]}, progress=False)
    >>> [member["w"].item() for member in run.members]
    [0.5, 1.0]
    """
    options = checked_options(chunk, memory, strategy, differentiable=False)
    members = members if isinstance(members, Members) else Members(listed("members", members))
    epochs = checked_count("epochs", epochs, least=0)
    batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
    check_predicate("trainable", trainable)
    optimizers = checked_optimizers(optimizer, hyper)
    optimizers.check_size(len(members))
    keys = member_keys(rng, len(members))
    examples = count_examples("data", data)
    if rows is not None:
        rows = checked_rows("rows", rows, len(members), examples)
        examples = rows.shape[1]
    data = jax.device_put(data)

    size = min(batch_size or examples, examples)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), data)
    key = jax.ShapeDtypeStruct((), keys.dtype)
    learners = [
        Learner(kind, find_roles(loss, kind, batch, key, trainable), loss, optimizers, batch_size)
        for kind in kinds_of(members)
    ]
    if not any("weight" in learner.roles for learner in learners):
        raise ValueError(
            "Nothing would train: no floating weight that is not shared"
            f"{' passes `trainable`' if trainable else ' was found'}. The paths are "
            f"{', '.join(learners[0].kind.structure.paths) or 'none'}."
        )
    cohorts = [Cohort(learner, keys, rows, options) for learner in learners]

    history = np.full((epochs, len(members)), np.nan, jax.dtypes.canonicalize_dtype(float))
    failed = np.zeros(len(members), bool)
    with tqdm(total=epochs, unit="epoch", disable=not progress) as bar:
        for epoch in range(epochs):
            before = failed.copy()
            for cohort in cohorts:
                history[epoch, cohort.members] = cohort.train(data, epoch)
                failed[cohort.members] = cohort.progress.failed
            if newly := np.flatnonzero(failed & ~before).tolist():
                warnings.warn(
                    f"Members {newly} stopped being finite in epoch {epoch}. They keep their last "
                    "good weights, and the rest go on; see run.failed.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            if failed.all():
                break
            bar.set_postfix(median_loss=np.median(history[epoch, ~failed]), refresh=False)
            bar.update()

    trained = with_arrays(members, [cohort.trained().arrays for cohort in cohorts])
    plans = [plan for cohort in cohorts for plan in cohort.epoch.plans]
    plan = summarize(plans) if plans else None
    return Run(trained, {"loss": history}, np.flatnonzero(failed).tolist(), plan)
