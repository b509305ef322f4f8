"""The scores and the held-out predictions that a run takes from its evaluations."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from abreast import checks
from abreast.training.data import HeldArrays, Stream
from abreast.training.run._cross_fitting import keep_outputs, kept_outputs
from abreast.training.run._evaluation import (
    Predictions,
    checked_score,
    each_members_predictions,
    mean_losses,
    scores_on_halves,
    start_evaluation,
)
from abreast.training.run._gaps import check_validation_gaps
from abreast.training.run._trainer import Started, Trainer
from abreast.training.state import Status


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
        check_validation_gaps(trainer, scores["validation"])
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


def current_predictions(trainer: Trainer) -> list[Predictions]:
    """Those of each member with the weights that it has now."""
    found = dict(_predictions(trainer, trainer.mask("", None), None))
    return [found[member] for member in sorted(found)]


def _predictions(
    trainer: Trainer, is_chosen: np.ndarray, at_best: np.ndarray | None
) -> Iterator[tuple[int, Predictions]]:
    calls, batches = start_evaluation(trainer, is_chosen, at_best)
    return each_members_predictions(trainer, calls, *trainer.read(calls, batches))
