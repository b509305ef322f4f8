"""Running epochs and recording them: many in one call, or one at a time if the host is needed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

import numpy as np

from abreast.mapping import BlockCall
from abreast.training.data import HeldArrays, Stream
from abreast.training.pack import Block
from abreast.training.run._evaluation import (
    BATCHES_IN_FLIGHT,
    wait_for,
)
from abreast.training.run._gaps import check_gaps, check_validation_gaps
from abreast.training.run._scores import measure
from abreast.training.run._trainer import Started, Trainer
from abreast.training.state import WEIGHT_SCALE, Inputs, Status
from abreast.trees import PyTree

# Gets the members that have just failed.
OnFailure = Callable[[np.ndarray], None]


def run_on_device(trainer: Trainer, epochs: int, on_failure: OnFailure) -> None:
    """Runs that many epochs in one call for each block, or fewer if all members stop."""
    history, names = trainer.history, list(trainer.history.values)
    first, count = history.done, int(history.ends[history.epoch + epochs - 1]) - history.done
    rows, completed = trainer.advance(count)
    # The device has decided all this already. The same rules on the same numbers agree with it.
    for row in rows.transpose(1, 2, 0):
        if not (is_active := history.is_active).any():
            break
        history.is_best &= ~is_active
        has_failed = is_active & (first + completed < history.ends[history.epoch])
        _record_failures(trainer, np.flatnonzero(has_failed), on_failure)
        values = dict(zip(names, row, strict=True))
        if "validation" in trainer.job.measured:
            check_validation_gaps(trainer, values["validation"])
        history.close_epoch(values, trainer.job.goal)


def run_with_host(trainer: Trainer, must_pause: Callable[[], bool], on_failure: OnFailure) -> bool:
    """Runs what is left of one epoch, and says whether it got to the end.

    The signal that pauses a run may also end the workers of a loader. The error that follows only
    pauses the run too, so that it is still saved.
    """
    training: dict[tuple[int, int], Started] = {}  # the latest call for each block and position

    def record(found: Sequence[Status]) -> None:
        for (members, *_), status in zip(training.values(), found, strict=True):
            trainer.history.add(members, np.asarray(status.totals, float)[:, 0] / WEIGHT_SCALE)
        pairs = zip(training.values(), found, strict=True)
        failed = [i for (members, *_), status in pairs for i in members[status.has_failed]]
        training.clear()
        _record_failures(trainer, np.array(sorted(failed), int), on_failure)

    try:
        if not _start_training(trainer, must_pause, training):
            record(trainer.read(list(training.values()))[0])
            return False
        measured = measure(trainer, list(training.values()), record)
    except Exception:
        if not must_pause():
            raise
        record(trainer.read(list(training.values()))[0])
        return False
    trainer.history.close_epoch(measured, trainer.job.goal)
    return True


def _start_training(
    trainer: Trainer, must_pause: Callable[[], bool], latest: dict[tuple[int, int], Started]
) -> bool:
    """Starts what is left of the epoch's training, and says whether it got to the end.

    Each call on a block takes the status that the one before gave, so the host reads none of them.
    """
    history, is_streamed = trainer.history, isinstance(trainer.data, Stream)
    if history.batch and not is_streamed:  # it paused while measuring
        return True
    is_active, flying = history.is_active, []
    trainer.has_trained = True

    def work(
        call: BlockCall, block: Block, before: Status | Future[Status], inputs: Inputs
    ) -> Status:
        status = before if isinstance(before, Status) else before.result()
        block.state, status = call(block.state, block.constants, status, inputs)
        return Status(*status)

    blocks = list(trainer.blocks_of(is_active))
    with _batches(trainer) as batches:
        for index, (_, batch) in enumerate(batches, history.batch):
            for pack, block, rows, done in blocks:
                call, key = pack.train(batch if is_streamed else None), (id(block), done)
                before = latest[key][-1] if key in latest else trainer.status_of(pack, block, rows)
                inputs = pack.inputs(batch, trainer.tables[0], (done, index))
                own = functools.partial(work, call, block, before, inputs)
                latest[key] = block.members[rows], rows, trainer.start(call, block, own)
            history.is_best &= ~is_active
            history.batch += 1
            flying.append(list(latest.values()))
            if len(flying) > BATCHES_IN_FLIGHT:
                wait_for(flying.pop(0))
            if is_streamed and must_pause():
                return False
    return True


def _batches(trainer: Trainer) -> AbstractContextManager[Iterable[tuple[int, PyTree]]]:
    """Those that are left of the epoch. Arrays count as one."""
    data, history, steps = trainer.data, trainer.history, trainer.job.steps_per_epoch
    assert data is not None
    if isinstance(data, HeldArrays):
        return data.one_pass()
    if steps is None:
        return data.one_pass(skip=history.batch)
    lags = np.unique(history.lag[history.is_active])
    if len(lags) > 1:
        raise ValueError(
            "These members have trained for different numbers of epochs, so they are at different "
            "places in the stream. Resume those that are level together, with `only`."
        )
    start = (history.done - int(lags[0])) * steps
    return data.stretch(start + history.batch, start + steps)


def _record_failures(trainer: Trainer, members: np.ndarray, on_failure: OnFailure) -> None:
    if not len(members):
        return
    if trainer.data is not None:
        check_gaps(trainer, "data", int(members[0]))
    trainer.history.failed[members] = True
    on_failure(members)
