"""Checking that the steps which a save has taken are those that this run would have taken."""

import copy
import dataclasses

import numpy as np

from abreast.training.checkpoint._description import Comparison, Description, Record, label
from abreast.training.checkpoint._digests import distance
from abreast.training.checkpoint._identity import tolerance_for
from abreast.training.checkpoint._streams import Seen
from abreast.training.run import History, measure

# Rounding may turn a prediction, and so move a metric that counts by much more than itself.
_METRIC_TOLERANCE_HERE, _METRIC_TOLERANCE_ELSEWHERE = 1e-3, 1e-2
_SCHEDULE = (
    "`optimizer`, within the {} steps that are saved (to train on for longer, build a schedule "
    "for the longest run, not from `epochs`)"
)


def progress(description: Description, history: History) -> Record:
    """What a save holds about the streams and the schedules so far."""
    steps = {kind: each.count_steps(history) for kind, each in description.schedules.items()}
    return {
        "streams": {name: stream.seen._asdict() for name, stream in description.streams.items()},
        "schedules": {
            str(kind): {"steps": steps[kind], "updates": schedule.summaries(steps[kind])}
            for kind, schedule in description.schedules.items()
        },
    }


def changes_in_progress(
    description: Description, comparison: Comparison, saved: Record, first_scores: Record
) -> list[str]:
    """The labels of what differs, for a run that has been restored from a save.

    Args:
        saved: the save's `progress`, which is empty in one of release 0.2.
        first_scores: the manifest's metrics.
    """
    changes = [
        label(name)
        for name, seen in saved.get("streams", {}).items()
        if (comparison.is_here or not description.streams[name].is_computed)
        and not description.streams[name].resumes(Seen(**seen))
    ]
    changes = changes or _changed_functions(description, comparison, saved.get("schedules", {}))
    return changes or _changed_metrics(description, comparison.is_here, first_scores, bool(saved))


def _changed_functions(
    description: Description, comparison: Comparison, saved: Record
) -> list[str]:
    optimizers = {doubt.kind for doubt in comparison.doubts if doubt.name == "optimizer"}
    followed = [kind for kind in sorted(optimizers) if str(kind) in saved]
    for kind in followed:
        steps, old = saved[str(kind)]["steps"], saved[str(kind)]["updates"]
        new = description.schedules[kind].summaries(steps)
        if max(map(distance, old, new)) > tolerance_for(comparison.is_here):
            return [_SCHEDULE.format(steps)]
    changes, repeats = [], description.repeats
    for name, kind, is_reworded in comparison.doubts:
        is_settled = is_reworded or name == "weight_decay" or (name == "optimizer" and followed)
        if not is_settled and not (repeats and repeats(description.trainer, kind)):
            changes.append(f"the numbers or branches in {label(name)}")
    return list(dict.fromkeys(changes))


def _changed_metrics(
    description: Description, is_here: bool, first_scores: Record, may_measure: bool
) -> list[str]:
    """They are measured again on the saved weights, or else compared before any training."""
    if not description.metrics:
        return []
    trainer, history = description.trainer, description.trainer.history
    # The others have been stopped, replaced or trained on since the last row of the history.
    is_as_scored = history.is_active & (history.since < history.epoch) & (history.batch == 0)
    tolerance = _METRIC_TOLERANCE_HERE if is_here else _METRIC_TOLERANCE_ELSEWHERE

    def differ(name: str, old: np.ndarray, new: np.ndarray) -> bool:
        floor = 0 if is_here else np.nan_to_num(np.abs(first_scores[name]), posinf=0).min()
        is_close = np.isclose(new, old, tolerance, tolerance * floor, equal_nan=True)
        return bool(np.mean(~is_close) > 0.25)

    def measured() -> dict[str, np.ndarray]:
        apart = dataclasses.replace(trainer, history=copy.deepcopy(history))  # it may write there
        return {name: scores[is_as_scored] for name, scores in measure(apart).items()}

    old = {name: first_scores[name] for name in description.metrics}
    new = {name: np.array(values) for name, values in description.metrics.items()}
    if may_measure and is_as_scored.any():
        old = {name: history.values[name][history.epoch - 1, is_as_scored] for name in old}
        new = measured()
    names = [name for name in old if differ(name, old[name], new[name])]
    if names and is_as_scored.any():  # a metric that draws random numbers cannot be compared
        once, again = measured(), measured()
        names = [name for name in names if np.allclose(once[name], again[name], equal_nan=True)]
    return [f"metrics[{name!r}]" for name in names]
