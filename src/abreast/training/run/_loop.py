"""The one loop: advance to the next point where the host is needed, and then do its work."""

import contextlib
import dataclasses
import datetime
import functools
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn, Protocol

import jax
import numpy as np
from tqdm.auto import tqdm

from abreast.storage import FilePath
from abreast.support import checked_count, warn
from abreast.training.compile import needs_host
from abreast.training.run._callback import Epoch
from abreast.training.run._epoch import run_on_device, run_with_host
from abreast.training.run._history import History
from abreast.training.run._signals import deferred_signals, end_as_signalled
from abreast.training.run._snapshots import keep_snapshot
from abreast.training.run._trainer import Trainer
from abreast.training.state import Placement
from abreast.trees import describe

# A call takes at most about this long, so that progress and Ctrl-C are answered within a second.
_CALL_SECONDS = 0.8
_MOST_EPOCHS = 1024  # of the epochs in a call, which start at one


class Saves(Protocol):
    """What the loop asks of a checkpoint folder."""

    def opened(self, total: int) -> AbstractContextManager[bool]:
        """Brings the trainer to its last save, and gives whether the run should save."""

    def check_streams(self) -> None:
        """Raises if the last epoch has read other examples than the saved run did."""

    def save(self) -> None: ...

    def resuming(self, trainer: Trainer) -> "Saves":
        """The saves of a `Run.resume`, which goes on with that trainer."""


@dataclasses.dataclass
class Watch:
    """What happens between epochs.

    Attributes:
        naming: names members in a warning.
        pauses: the numbers of epochs after which `at_pause` is called, before any `callback`.
        share_run: the share of the epochs that a member will run on average, given those pauses.
        snapshots: the numbers of epochs after which the members and their outputs are copied.
    """

    callback: Callable[[Epoch], object] | None
    progress: bool
    checkpoint: FilePath | None = None
    checkpoint_every: int | datetime.timedelta | None = None
    naming: Callable[[list[int]], str] = "Members {}".format
    pauses: Collection[int] = ()
    at_pause: Callable[[Epoch], object] = lambda epoch: None
    share_run: float = 1
    snapshots: Sequence[int] = ()
    saves: Saves | None = None

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"`callback` must be a function, not {describe(self.callback)}.")
        if self.checkpoint is None and self.checkpoint_every is not None:
            raise ValueError("`checkpoint_every` needs `checkpoint`: the folder to save to.")
        if not isinstance(self.checkpoint_every, datetime.timedelta | None):
            checked_count("checkpoint_every", self.checkpoint_every)

    def is_save_due(self, epoch: int, seconds_unsaved: float) -> bool:
        if isinstance(self.checkpoint_every, datetime.timedelta):
            return seconds_unsaved >= self.checkpoint_every.total_seconds()
        return epoch % (self.checkpoint_every or 1) == 0

    def free_epochs(self, epoch: int, saves: bool) -> float:
        """How many may follow that many, before anything here is due."""
        counts = [pause - epoch for pause in (*self.pauses, *self.snapshots) if pause > epoch]
        if saves and not isinstance(every := self.checkpoint_every or 1, datetime.timedelta):
            counts.append(every - epoch % every)
        return 1 if self.callback is not None else min(counts, default=math.inf)


def run_until(total: int, trainer: Trainer, watch: Watch) -> None:
    """Runs epochs until `total` units are done, or no member is left."""
    signals: list[int] = []
    with contextlib.ExitStack() as stack:
        saves = None
        if watch.saves:
            deferring = stack.enter_context(contextlib.ExitStack())
            signals = deferring.enter_context(deferred_signals())
            if stack.enter_context(watch.saves.opened(total)):
                saves = watch.saves
            else:  # nothing will be saved, so a signal has nothing to wait for
                deferring.close()
        is_shown = watch.progress and jax.process_index() == 0
        done, unit = trainer.history.done, trainer.job.unit
        bar = stack.enter_context(tqdm(total=total, initial=done, unit=unit, disable=not is_shown))
        is_interrupted = bool(signals) and not saves
        is_interrupted = is_interrupted or _loop(total, trainer, watch, saves, signals, bar)
        trainer.history.finish(total, trainer.job.every)
    if is_interrupted or signals:
        end_as_signalled(signals, f"Saved to {watch.checkpoint}; the same call resumes.")


def _loop(
    total: int,
    trainer: Trainer,
    watch: Watch,
    saves: Saves | None,
    signals: list[int],
    bar: "tqdm[NoReturn]",
) -> bool:
    """Says whether a signal has ended it."""
    history, every, placement = trainer.history, trainer.job.every, trainer.job.placement
    on_failure = functools.partial(_warn_of_failures, trainer, watch)
    saved_at = time.monotonic()
    fastest = None  # the seconds of an epoch, leaving out the first, which compiles

    def must_pause() -> bool:  # hosts can agree only between epochs
        return bool(signals) and not placement.spans_hosts

    def is_over() -> bool:
        return history.done >= total or not history.is_active.any()

    history.plan(total, every)
    while not is_over():
        if history.epoch == len(history.ends):
            history.plan(total, every)
        began, before = time.monotonic(), history.epoch
        if needs_host(trainer.job):
            run_with_host(trainer, must_pause, on_failure)
        else:
            free = watch.free_epochs(before, bool(saves)), len(history.ends) - before
            count = min(*free, trainer.stride, *(pack.capacity for pack in trainer.packs))
            run_on_device(trainer, int(count), on_failure)
        if epochs := history.epoch - before:
            seconds = time.monotonic() - began
            trainer.stride = _next_stride(epochs, trainer.stride, seconds, placement)
            if watch.saves:
                watch.saves.check_streams()
            _show(history, bar)
            if history.epoch in watch.snapshots:
                keep_snapshot(trainer)
            if history.epoch in watch.pauses:
                watch.at_pause(Epoch(trainer))
            if watch.callback is not None:
                watch.callback(Epoch(trainer))
            if not is_over() and not history.is_active.all():
                left = math.ceil((total - history.done) / every)
                trainer.regroup(0 if fastest is None else min(fastest, seconds / epochs) * left)
            fastest = min(seconds / epochs, fastest or math.inf)
        if saves:
            is_due = watch.is_save_due(history.epoch, time.monotonic() - saved_at)
            is_interrupted, is_due = placement.on_any_host(bool(signals), is_due)
            if is_due or is_interrupted or is_over():
                saves.save()
                saved_at = time.monotonic()
            if is_interrupted:
                return True
    return False


def _next_stride(epochs: int, stride: int, seconds: float, placement: Placement) -> int:
    """The most epochs in the next call. The results do not depend on it, but hosts must agree."""
    counts = [min(max(1, stride * factor // 2), _MOST_EPOCHS) for factor in (16, 8, 4, 2, 1)]
    too_long = placement.on_any_host(*(n * seconds / epochs > _CALL_SECONDS for n in counts))
    return next((count for count, flag in zip(counts, too_long, strict=True) if not flag), 1)


def _warn_of_failures(trainer: Trainer, watch: Watch, members: np.ndarray) -> None:
    history = trainer.history
    when, what = f"epoch {history.epoch}", "weights"
    if trainer.job.unit == "step":
        when, what = f"steps {history.done} to {history.done + history.length - 1}", "state"
    rest = "the rest go on; see run.failed."
    if history.failed.all():
        rest = "none is left. Look for labels out of range, or too high a rate."
    who = watch.naming(members.tolist())
    warn(f"{who} stopped being finite in {when}. They keep their last good {what}, and {rest}")


def _show(history: History, bar: "tqdm[NoReturn]") -> None:
    if not bar.disable:
        medians = {}
        for name, rows in history.values.items():
            latest = rows[history.epoch - 1]
            if (finite := latest[np.isfinite(latest)]).size:
                medians[f"median_{name}"] = np.median(finite)
        bar.set_postfix({"members": int(history.is_active.sum()), **medians}, refresh=False)
    bar.update(history.done - bar.n)
