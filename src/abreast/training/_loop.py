"""The one loop over epochs: progress, failures, callbacks, checkpoints and signals."""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Callable
from typing import NoReturn

import jax
import numpy as np
from tqdm.auto import tqdm

from abreast.storage import FilePath, resolve
from abreast.support import checked_count, warn
from abreast.training._signals import Interruption
from abreast.training.checkpoint import Checkpoints, Description
from abreast.training.driver import Driver, Epoch
from abreast.trees import describe


@dataclasses.dataclass(frozen=True)
class Watch:
    """The arguments that say what happens between epochs. `naming` names members in a warning."""

    callback: Callable[[Epoch], object] | None
    progress: bool
    checkpoint: FilePath | None = None
    checkpoint_every: int | datetime.timedelta | None = None
    naming: Callable[[list[int]], str] = "Members {}".format

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"`callback` must be a function, not {describe(self.callback)}.")
        if self.checkpoint is not None:
            resolve(self.checkpoint)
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
        checkpoints = None
        if watch.checkpoint is not None:
            checkpoints = Checkpoints(watch.checkpoint, description())
        run_until(total, driver, watch, checkpoints)
        then()


def run_until(
    total: int, driver: Driver, watch: Watch, checkpoints: Checkpoints | None = None
) -> None:
    """Runs epochs until `total` units are done, or no member is left."""
    interruption, is_interrupted, placement = Interruption(), False, driver.placement
    with contextlib.ExitStack() as stack:
        if checkpoints:
            stack.enter_context(interruption.deferring())
            stack.enter_context(checkpoints.opened(total))
        ledger, saved_at = driver.ledger, time.monotonic()
        ledger.plan(total, driver.course.every)
        is_shown = watch.progress and jax.process_index() == 0
        bar = stack.enter_context(
            tqdm(total=total, initial=ledger.done, unit=driver.course.unit, disable=not is_shown)
        )

        def must_pause() -> bool:  # hosts can agree only between epochs
            return interruption.is_requested() and not placement.spans_hosts

        def is_over() -> bool:
            return ledger.epoch == len(ledger.ends) or not ledger.is_active.any()

        fastest = np.inf  # of the epochs, since the first one compiles too
        while not is_over() and not is_interrupted:
            began, was_active = time.monotonic(), ledger.is_active
            is_complete = driver.train_epoch(must_pause)
            if failed := np.flatnonzero(was_active & ledger.failed).tolist():
                _warn_of_failures(watch.naming(failed), driver)
            if is_complete:
                ledger.close_epoch(driver.course.measure(driver), driver.goal)
                seconds = time.monotonic() - began
                _show(driver, bar)
                if watch.callback is not None:
                    watch.callback(Epoch(driver))
                if not is_over() and not ledger.is_active.all():
                    epochs_left = len(ledger.ends) - ledger.epoch
                    driver.tidy(min(seconds, fastest) * epochs_left if fastest < np.inf else 0)
                fastest = min(seconds, fastest)
            if checkpoints:
                is_due = watch.is_save_due(ledger.epoch, time.monotonic() - saved_at)
                is_interrupted, is_due = placement.on_any_host(interruption.is_requested(), is_due)
                if is_due or is_interrupted or is_over():
                    checkpoints.save()
                    saved_at = time.monotonic()
    if is_interrupted or interruption.is_requested():
        interruption.act(f"Saved to {watch.checkpoint}; the same call resumes.")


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
