"""The one loop over epochs: progress, failures, callbacks, checkpoints and signals."""

import contextlib
import dataclasses
import datetime
import math
import time
from collections.abc import Callable
from typing import NoReturn

import jax
import numpy as np
from tqdm.auto import tqdm

from abreast.storage import FilePath
from abreast.support import checked_count, warn
from abreast.training._signals import Interruption
from abreast.training.checkpoint import Checkpoints, Description, checked_folder
from abreast.training.driver import Driver, Epoch
from abreast.trees import describe


@dataclasses.dataclass
class Watch:
    """The arguments that say what happens between epochs.

    Attributes:
        naming: names members in a warning.
        checkpoints: the saves in `checkpoint`, once the run has started.
    """

    callback: Callable[[Epoch], object] | None
    progress: bool
    checkpoint: FilePath | None = None
    checkpoint_every: int | datetime.timedelta | None = None
    naming: Callable[[list[int]], str] = "Members {}".format
    checkpoints: Checkpoints | None = None

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"`callback` must be a function, not {describe(self.callback)}.")
        if self.checkpoint is not None:
            checked_folder(self.checkpoint)
        elif self.checkpoint_every is not None:
            raise ValueError("`checkpoint_every` needs `checkpoint`: the folder to save to.")
        if not isinstance(self.checkpoint_every, datetime.timedelta | None):
            checked_count("checkpoint_every", self.checkpoint_every)

    def is_save_due(self, epoch: int, seconds_unsaved: float) -> bool:
        if isinstance(self.checkpoint_every, datetime.timedelta):
            return seconds_unsaved >= self.checkpoint_every.total_seconds()
        return epoch % (self.checkpoint_every or 1) == 0


def start(
    total: int,
    driver: Driver,
    watch: Watch,
    description: Callable[[], Description],
    then: Callable[[], None] = lambda: None,
) -> None:
    """Runs a new driver, from its checkpoint if there is one. `then` may still use its lanes."""
    with contextlib.closing(driver.lanes):
        driver.course.prepare(driver, total)
        if watch.checkpoint is not None:
            watch.checkpoints = Checkpoints(watch.checkpoint, description())
        run_until(total, driver, watch)
        then()


def run_until(total: int, driver: Driver, watch: Watch) -> None:
    """Runs epochs until `total` units are done, or no member is left."""
    interruption, is_interrupted, placement = Interruption(), False, driver.placement
    with contextlib.ExitStack() as stack:
        checkpoints = None
        if watch.checkpoints:
            signals = stack.enter_context(contextlib.ExitStack())
            signals.enter_context(interruption.deferring())
            if stack.enter_context(watch.checkpoints.opened(total)):
                checkpoints = watch.checkpoints
            else:  # nothing will be saved, so a signal has nothing to wait for
                signals.close()
                is_interrupted = interruption.is_requested()
        ledger, every, saved_at = driver.ledger, driver.course.every, time.monotonic()
        ledger.plan(total, every)
        is_shown = watch.progress and jax.process_index() == 0
        bar = stack.enter_context(
            tqdm(total=total, initial=ledger.done, unit=driver.course.unit, disable=not is_shown)
        )

        def must_pause() -> bool:  # hosts can agree only between epochs
            return interruption.is_requested() and not placement.spans_hosts

        def is_over() -> bool:
            return ledger.done >= total or not ledger.is_active.any()

        fastest = np.inf  # of the epochs, since the first one compiles too
        while not is_over() and not is_interrupted:
            if ledger.epoch == len(ledger.ends):
                ledger.plan(total, every)
            began = time.monotonic()
            if _run_epoch(driver, watch, must_pause):
                seconds = time.monotonic() - began
                _show(driver, bar)
                if watch.callback is not None:
                    watch.callback(Epoch(driver))
                if watch.checkpoints:
                    watch.checkpoints.check_streams()
                if not is_over() and not ledger.is_active.all():
                    epochs_left = math.ceil((total - ledger.done) / every)
                    driver.tidy(min(seconds, fastest) * epochs_left if fastest < np.inf else 0)
                fastest = min(seconds, fastest)
            if checkpoints:
                is_due = watch.is_save_due(ledger.epoch, time.monotonic() - saved_at)
                is_interrupted, is_due = placement.on_any_host(interruption.is_requested(), is_due)
                if is_due or is_interrupted or is_over():
                    checkpoints.save()
                    saved_at = time.monotonic()
        ledger.finish(total, every)
    if is_interrupted or interruption.is_requested():
        interruption.act(f"Saved to {watch.checkpoint}; the same call resumes.")


def _run_epoch(driver: Driver, watch: Watch, must_pause: Callable[[], bool]) -> bool:
    """Trains and measures what is left of an epoch, and says whether it got to the end.

    The signal that pauses a run may also end the workers of a loader. The error that follows only
    pauses the run too, so that it is still saved.
    """
    ledger, was_active = driver.ledger, driver.ledger.is_active
    is_trained = ledger.batch > 0 and not driver.course.is_streamed  # it paused while measuring
    is_trained = is_trained or driver.train_epoch(must_pause)
    if failed := np.flatnonzero(was_active & ledger.failed).tolist():
        _warn_of_failures(watch.naming(failed), driver)
    try:
        if watch.checkpoints:
            watch.checkpoints.raise_read_error()
        if not is_trained:
            return False
        measured = driver.course.measure(driver)
    except Exception:
        if must_pause():
            return False
        raise
    ledger.close_epoch(measured, driver.goal)
    return True


def _warn_of_failures(who: str, driver: Driver) -> None:
    ledger = driver.ledger
    when, what = f"epoch {ledger.epoch}", "weights"
    if driver.course.unit == "step":
        when, what = f"steps {ledger.done} to {ledger.done + ledger.length - 1}", "state"
    rest = "the rest go on; see run.failed."
    if ledger.failed.all():
        rest = "none is left. Look for NaN in the data, labels out of range, or too high a rate."
    warn(f"{who} stopped being finite in {when}. They keep their last good {what}, and {rest}")


def _show(driver: Driver, bar: "tqdm[NoReturn]") -> None:
    ledger = driver.ledger
    if not bar.disable:
        medians = {}
        for name, rows in ledger.history.items():
            latest = rows[ledger.epoch - 1]
            if (finite := latest[np.isfinite(latest)]).size:
                medians[f"median_{name}"] = np.median(finite)
        bar.set_postfix({"members": int(ledger.is_active.sum()), **medians}, refresh=False)
    bar.update(ledger.done - bar.n)
