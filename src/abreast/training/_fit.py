"""`fit`: trains many members at once, each as if it were alone."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Mapping, Sequence

import jax

from abreast.checks import Mode
from abreast.mapping import Members, Strategy, checked_options
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training._pipeline import run_pipeline
from abreast.training.checkpoint import Description, describe_fit
from abreast.training.data import GivenRows
from abreast.training.results import Run
from abreast.training.run import Epoch, Predictions, Snapshots, Trainer, Watch
from abreast.training.trace import (
    Hyper,
    LossFunction,
    Metric,
    OptimizerLike,
    Predict,
    Seeds,
    Setup,
    trace_fit,
)
from abreast.trees import PathPredicate, PyTree, listed


def fit(
    members: Members | Sequence[PyTree],
    loss: LossFunction,
    optimizer: OptimizerLike,
    data: PyTree,
    *,
    epochs: int,
    batch_size: int | Sequence[int] | None = None,
    drop_last: bool = False,
    steps_per_epoch: int | None = None,
    has_aux: bool = False,
    rng: Seeds = 0,
    hyper: Hyper | None = None,
    rows: GivenRows | None = None,
    trainable: PathPredicate | None = None,
    validation: PyTree = None,
    validation_loss: LossFunction | None = None,
    validation_rows: GivenRows | None = None,
    validation_batch_size: int | None = None,
    predict: Predict | None = None,
    metrics: Mapping[str, Metric] | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    patience: int | None = None,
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
    """Trains many models at once, with the result that each would have if trained alone.

    Args:
        members: a `Members`, or a list of members.
        loss: `loss(member, batch, key)` returns a scalar, or `(scalar, member)` to carry state.
            A parameter named `training` gets True when it trains, and False when it scores. A
            keyword-only one named `step` gets the member's count of earlier batches.
        optimizer: an optax optimizer; with `hyper`, a factory such as `optax.adam`.
        data: a pytree of arrays or DataFrames with examples on axis 0, or a re-iterable of batches.
        epochs: passes over the data.
        batch_size: examples a step, for all members or for each. The last batch of a pass may be
            short. None takes all.
        drop_last: whether to leave out the last batch of each pass, if it is short.
        steps_per_epoch: makes an epoch this many steps. Arrays are cycled and reshuffled, and a
            stream goes on from where it was.
        has_aux: whether the last result of `loss` is a dict of scalars, as in `(scalar, dict)` or
            `(scalar, member, dict)`. The history gets the mean of each over an epoch.
        rng: a seed, a key (member `i` gets `fold_in(key, i)`) or one key a member. It decides
            the member's shuffling and the keys that `loss` gets.
        hyper: for each name, one value a member. It goes to the factory if that takes it, and to
            a loss that has it as a keyword-only parameter with no default.
        rows: for each member, the indices of the examples that it trains on.
        trainable: a predicate on paths, which narrows the floating weights that train. Without
            it, a member that has adapters trains only those and a classifier's head.
        validation: data, in either form, on which members are scored after each epoch.
        validation_loss: called as `loss` is. By default `loss`, or none if there are `metrics`.
        validation_rows: as `rows`, into `validation`.
        validation_batch_size: the examples that are scored at once, where that changes no score.
        predict: `predict(member, batch)` gives one output an example, for `metrics`.
        metrics: each `metric(outputs, data)` gives a number, from NumPy arrays of a member's whole
            validation set.
        monitor: the entry of the history that stops and ranks members. By default the validation
            loss, or else the only metric; with no `validation`, "loss".
        mode: whether the "min" or the "max" of `monitor` is best. It is needed unless the name
            plainly says so, as "rmse" and "accuracy" do.
        patience: a member stops after this many epochs without a better score, and keeps its best.
        checkpoint: a folder to save to. The same call resumes from it.
        checkpoint_every: epochs or time between saves; by default one epoch. The last is saved.
        callback: called with an `Epoch` after each epoch; it may log, stop or replace members.
        progress: whether to show a progress bar.
        chunk: as for `map`. On a CPU it also leaves the cores to XLA.
        memory: a budget for the scratch of an epoch, as for `map`.
        strategy: as for `map`.
        mesh: its first axis splits the members over devices, and a second splits each batch.
        pack: as for `map`.

    Returns:
        A `Run`, with the trained members, their history of shape `(epochs, members)`, and their
        scores.

    >>> import numpy as np
    >>> import optax
    >>> members = Members([{"w": np.float32(0)}] * 2)
    >>> run = fit(members, lambda m, x, key: ((m["w"] - x) ** 2).mean(), optax.sgd, np.ones(4),
    ...           epochs=1, hyper={"learning_rate": [0.25, 0.5]}, progress=False)
    >>> [member["w"].item() for member in run.members]
    [0.5, 1.0]
    """
    members = members if isinstance(members, Members) else Members(listed("members", members))
    watch = Watch(callback, progress, checkpoint, checkpoint_every)
    setup = Setup(
        members=members,
        losses=[loss] * len(members),
        optimizers=[optimizer] * len(members),
        data=data,
        epochs=checked_count("epochs", epochs, least=0),
        batch_size=batch_size,
        drop_last=drop_last,
        steps_per_epoch=steps_per_epoch,
        has_aux=has_aux,
        rng=rng,
        hyper=hyper,
        rows=rows,
        trainable=trainable,
        validation=validation,
        validation_losses=None if validation_loss is None else [validation_loss] * len(members),
        validation_rows=validation_rows,
        validation_batch_size=validation_batch_size,
        predict=predict,
        metrics=metrics,
        monitor=monitor,
        mode=mode,
        patience=patience,
        options=checked_options(chunk, memory, strategy, mesh, pack, differentiable=False),
    )
    return train(setup, watch)[0]


def train(
    setup: Setup, watch: Watch, call: str = "fit", **settings: object
) -> tuple[Run, list[Predictions], Snapshots]:
    """The run, and each member's predictions and the snapshots if they are kept.

    A checkpoint must have been written by the same `call`, with the same `settings`.
    """

    def describe(trainer: Trainer, metrics: dict[str, list[float]]) -> Description:
        plain = describe_fit(setup, trainer, metrics)
        if call == plain.call:
            return plain
        all_settings = {**plain.settings, **settings}
        return dataclasses.replace(plain, call=call, settings=all_settings, in_format_1=None)

    trace = functools.partial(trace_fit, setup)
    return run_pipeline(setup.job, trace, setup.epochs, watch, describe, setup.keeps_predictions)
