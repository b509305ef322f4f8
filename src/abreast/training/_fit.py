"""`fit`: trains many members at once, each as if it were alone."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from abreast.mapping import Strategy, checked_options, summarize
from abreast.storage import FilePath
from abreast.training._checkpoint import Checkpoints
from abreast.training._epoch import Epoch
from abreast.training._hyper import checked_optimizers
from abreast.training._roles import Loss
from abreast.training._run import Run
from abreast.training._setup import set_up
from abreast.training._training import Training
from abreast.trees import Members, PathPredicate, PyTree, listed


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
    validation: PyTree = None,
    validation_loss: Loss | None = None,
    validation_rows: Any = None,
    patience: int | None = None,
    checkpoint: FilePath | None = None,
    callback: Callable[[Epoch], object] | None = None,
    progress: bool = True,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
) -> Run:
    """Trains all members at once. Each ends where a fit of it alone, with its key, would end.

    Args:
        members: a `Members`, or a list of members.
        loss: `loss(member, batch, key)` returns a scalar, or `(scalar, member)` to carry state.
        optimizer: an optax optimizer; with `hyper`, a factory such as `optax.adam`.
        data: a pytree of arrays with examples on axis 0, or a re-iterable of batches.
        epochs: passes over the data.
        batch_size: examples a step; the last batch of an epoch may be short. None takes all.
        rng: a seed, a key (member `i` gets `fold_in(key, i)`) or one key a member. It decides
            the member's shuffling and the keys that `loss` gets.
        hyper: for each argument of the factory, one value a member.
        rows: shape `(members, m)`: the examples that each member trains on.
        trainable: a predicate on paths, which narrows the floating weights that train.
        validation: data, in either form, on which members are scored after each epoch.
        validation_loss: the score, called as `loss` is; by default, `loss`.
        validation_rows: as `rows`, into `validation`.
        patience: a member stops after this many epochs without a lower score, and keeps its best.
        checkpoint: a folder to save to after each epoch. The same call resumes from it.
        callback: called with an `Epoch` after each epoch; it may log, or replace members.
        progress: whether to show a progress bar.
        chunk: as for `map`.
        memory: a budget for the scratch of an epoch, as for `map`.
        strategy: as for `map`.
        mesh: its first axis splits the members over devices, and a second splits each batch.

    >>> import optax
    >>> members = Members([{"w": np.float32(0)}] * 2)
    >>> run = fit(members, lambda m, x, key: ((m["w"] - x) ** 2).mean(), optax.sgd, np.ones(4),
    ...           epochs=1, hyper={"learning_rate": [0.25, 0.5]}, progress=False)
    >>> [member["w"].item() for member in run.members]
    [0.5, 1.0]
    """
    training = set_up(
        members if isinstance(members, Members) else Members(listed("members", members)),
        loss,
        checked_optimizers(optimizer, hyper),
        data,
        checked_options(chunk, memory, strategy, mesh, differentiable=False),
        epochs=epochs,
        batch_size=batch_size,
        rng=rng,
        rows=rows,
        trainable=trainable,
        validation=validation,
        validation_loss=validation_loss,
        validation_rows=validation_rows,
        patience=patience,
    )
    ledger, interrupted, checkpoints = training.ledger, threading.Event(), None
    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            checkpoints = stack.enter_context(contextlib.closing(Checkpoints(checkpoint, training)))
            stack.enter_context(_deferring_interrupt(interrupted))
        is_shown = progress and jax.process_index() == 0
        bar = stack.enter_context(
            tqdm(total=epochs, initial=ledger.epoch, unit="epoch", disable=not is_shown)
        )
        while ledger.epoch < epochs and ledger.is_active.any() and not interrupted.is_set():
            if training.train_epoch(interrupted.is_set):
                _finish_epoch(training, callback, bar)
            if checkpoints:
                checkpoints.save()
    if interrupted.is_set():
        raise KeyboardInterrupt(f"Saved to {checkpoint}; the same call resumes.")
    return _as_run(training)


def _finish_epoch(training: Training, callback: Callable[[Epoch], object] | None, bar: Any) -> None:
    ledger = training.ledger
    if failed := training.close_epoch():
        warnings.warn(
            f"Members {failed} stopped being finite in epoch {ledger.epoch - 1}. They keep their "
            "last good weights, and the rest go on; see run.failed.",
            RuntimeWarning,
            stacklevel=3,
        )
    if ledger.is_active.any():
        losses = ledger.loss[ledger.epoch - 1, ledger.is_active]
        bar.set_postfix(members=len(losses), median_loss=np.median(losses), refresh=False)
    bar.update()
    if callback is not None:
        callback(Epoch(training))
    for cohort in training.cohorts:
        cohort.shed(ledger.is_active)


@contextlib.contextmanager
def _deferring_interrupt(interrupted: threading.Event) -> Iterator[None]:
    """The first Ctrl-C sets the event, so that the run can save. The second acts at once."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return

    def defer(*_: Any) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _as_run(training: Training) -> Run:
    ledger, history, keeps_best = training.ledger, training.history(), training.patience is not None
    scores = np.full(len(training.initial), np.nan)
    if keeps_best:
        scores = np.where(np.isposinf(ledger.lowest), np.nan, ledger.lowest)
    elif ledger.epoch:
        scores = history.get("validation", history["loss"])[ledger.epoch - 1]
    plans = [cohort.train_map.plans[0] for cohort in training.cohorts if cohort.train_map.plans]
    failed, stopped = (np.flatnonzero(mask).tolist() for mask in (ledger.failed, ledger.stopped))
    plan = summarize(plans) if plans else None
    return Run(
        training.members(keeps_best), history, failed, stopped, training.hyper(), scores, plan
    )
