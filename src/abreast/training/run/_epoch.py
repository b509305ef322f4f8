"""Running epochs and recording them: many in one call, or one at a time if the host is needed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

import jax
import numpy as np

from abreast import checks
from abreast.mapping import BlockCall
from abreast.training.data import HeldArrays, Stream, count_of
from abreast.training.pack import Block
from abreast.training.run._cross_fitting import keep_outputs, kept_outputs
from abreast.training.run._evaluation import (
    BATCHES_IN_FLIGHT,
    Predictions,
    checked_score,
    each_members_predictions,
    mean_losses,
    scores_on_halves,
    start_evaluation,
    wait_for,
)
from abreast.training.run._trainer import Started, Trainer
from abreast.training.state import WEIGHT_SCALE, Inputs, Named, Status
from abreast.trees import PyTree

# Gets the members that have just failed.
OnFailure = Callable[[np.ndarray], None]


def run_on_device(trainer: Trainer, epochs: int, on_failure: OnFailure) -> None:
    """Runs that many epochs in one call for each block, or fewer if all members stop."""
    history, names = trainer.history, list(trainer.history.values)
    first, count = history.done, int(history.ends[history.epoch + epochs - 1]) - history.done
    rows, completed = trainer.advance(history.is_active, 0, count)
    for pack in (each.pack for each in trainer.packs if each.has_buffers):
        for step in np.unique(completed[pack.members][completed[pack.members] < count]).tolist():
            _replay(trainer, trainer.mask("", pack.members) & (completed == step), step)
    # The device has decided all this already. The same rules on the same numbers agree with it.
    for row in rows.transpose(1, 2, 0):
        if not (is_active := history.is_active).any():
            break
        history.is_best &= ~is_active
        has_failed = is_active & (first + completed < history.ends[history.epoch])
        _record_failures(trainer, np.flatnonzero(has_failed), on_failure)
        values = dict(zip(names, row, strict=True))
        if "validation" in trainer.job.measured:
            _check_validation_gaps(trainer, values["validation"])
        history.close_epoch(values, trainer.job.goal)


def _replay(trainer: Trainer, is_chosen: np.ndarray, step: int) -> None:
    """Brings members from where their call began to their last good state.

    They were found to have failed in that step, and were good when its report began.
    """

    def bisect(is_chosen: np.ndarray, good: int, bad: int) -> None:
        if is_chosen.any() and (middle := (good + bad) // 2) > good:
            has_failed = trainer.advance(is_chosen, good, middle)[1] < middle
            bisect(is_chosen & has_failed, good, middle)
            bisect(is_chosen & ~has_failed, middle, bad)

    if start := step - step % trainer.job.every:
        trainer.advance(is_chosen, 0, start)
    bisect(is_chosen, start, step + 1)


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


def measure(
    trainer: Trainer,
    training: Sequence[Started] = (),
    record: Callable[[Sequence[Status]], None] = lambda found: None,
) -> dict[str, np.ndarray]:
    """The validation loss and the metrics of the active members.

    `record` gets what the calls in `training` gave, so that the host waits only once for it all.
    """
    job, history, count = trainer.job, trainer.history, len(trainer.job.members)
    monitor, is_active = str(job.goal.monitor), history.is_active
    is_halved = job.cross_fits and isinstance(job.validation, HeldArrays)
    calls, batches = start_evaluation(trainer, is_active) if job.validation else ([], [])
    halves = (0, 1) if is_halved and monitor == "validation" else ()
    on_halves = [call for i in halves for call in start_evaluation(trainer, is_active, half=i)[0]]
    found, batches = trainer.read([*training, *calls, *on_halves], batches)
    results = iter(found)
    record(list(itertools.islice(results, len(training))))
    whole, *parts = (list(itertools.islice(results, len(calls))) for _ in range(1 + len(halves)))

    scores = {name: np.zeros(count) for name in job.metrics}
    if "validation" in job.measured:
        scores["validation"] = mean_losses(count, calls, whole)
        _check_validation_gaps(trainer, scores["validation"])
    half_losses = np.array([mean_losses(count, calls, part) for part in parts])
    predictions = each_members_predictions(trainer, calls, whole, batches)
    for member, given in predictions if job.metrics or is_halved else ():
        if history.failed[member]:
            continue
        for name, metric in job.metrics.items():
            scores[name][member] = checked_score(name, metric, given, member)
        if halves:
            keep_outputs(history, member, given.outputs, job.goal.sign * half_losses[:, member])
        elif is_halved:
            each = scores_on_halves(monitor, job.metrics[monitor], given)
            keep_outputs(history, member, given.outputs, job.goal.sign * each)
    return scores


def try_metrics(trainer: Trainer) -> dict[str, list[float]]:
    """Each metric for the first member of each group, so that a bad one costs no training."""
    if not (metrics := trainer.job.metrics):
        return {}
    firsts = [int(group.members[0]) for group in trainer.job.groups]
    scores: dict[str, dict[int, float]] = {name: {} for name in metrics}
    for member, given in _predictions(trainer, trainer.mask("members", firsts), None):
        for name, metric in metrics.items():
            if not scores[name]:
                checks.check_metric_pairs_examples(name, metric, *given)
            scores[name][member] = checked_score(name, metric, given, member)
    return {name: [each[i] for i in firsts] for name, each in scores.items()}


def predictions_of(trainer: Trainer) -> list[Predictions]:
    """Those of each member as the run ends: at its best, if that is kept, and cross-fitted."""
    # A stream may reorder its examples, and so has no halves. Its last epoch was not chosen.
    is_last = trainer.job.cross_fits and isinstance(trainer.validation, Stream)
    at_best = trainer.is_past_best & (not is_last)
    found = dict(_predictions(trainer, trainer.mask("", None), at_best))
    return [
        Predictions(kept_outputs(trainer.history, member, outputs), data)
        for member, (outputs, data) in sorted(found.items())
    ]


def _predictions(
    trainer: Trainer, is_chosen: np.ndarray, at_best: np.ndarray | None
) -> Iterator[tuple[int, Predictions]]:
    calls, batches = start_evaluation(trainer, is_chosen, at_best)
    return each_members_predictions(trainer, calls, *trainer.read(calls, batches))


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
        _check_gaps(trainer, "data", int(members[0]))
    trainer.history.failed[members] = True
    on_failure(members)


def _check_validation_gaps(trainer: Trainer, losses: np.ndarray) -> None:
    for member in np.flatnonzero(trainer.history.is_active & ~np.isfinite(losses))[:1]:
        _check_gaps(trainer, "validation", int(member))


def _check_gaps(trainer: Trainer, argument: str, member: int) -> None:
    """Refuses that data if a NaN or an infinity in it is why the member's loss is not finite."""
    job, group, is_training = trainer.job, trainer.group_of("", member), argument == "data"
    dataset, table = (job.data, job.rows) if is_training else (job.validation, job.validation_rows)
    loss, roles = group.loss if is_training else group.validation_loss, group.roles
    assert dataset is not None and loss is not None and group.batches is not None

    def results(arrays: Named, hyper: Named, batch: PyTree) -> PyTree:
        def value(weights: Named) -> jax.Array:
            every = roles.ordered(arrays, weights)
            return loss.value(roles.kind, every, batch, jax.random.key(0), hyper)

        weights = {name: arrays[name] for name in roles.named("weight")}
        return jax.value_and_grad(value)(weights) if is_training else value(weights)

    for where, data, gaps in dataset.gaps:
        if len(gaps := gaps if table is None else np.intersect1d(gaps, table.of_member(member))):
            size = count_of(data) if table is None else int(table.lengths[member])
            size = group.batches.size if is_training and isinstance(dataset, HeldArrays) else size
            fn = functools.partial(jax.jit(results), *job.first_member(roles))
            checks.check_gaps_are_masked(where, data, gaps, size, fn)
