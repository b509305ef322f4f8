"""The user's metrics, which are plain Python on a whole validation set."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from abreast.training.learning._examiner import Predict
from abreast.trees import PyTree, describe, is_array, is_number

Metric = Callable[[PyTree, PyTree], float | np.number | np.ndarray | jax.Array]


class Predictions(NamedTuple):
    """The outputs of `predict` for some held-out examples, and those examples, on the host."""

    outputs: PyTree
    data: PyTree


def checked_metrics(
    metrics: Mapping[str, Metric] | None, predict: Predict | None, keeps_predictions: bool
) -> dict[str, Metric]:
    are_functions = isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
    if metrics is not None and not are_functions:
        raise TypeError(
            "`metrics` must be a dict of functions of (outputs, data), such as "
            f"{{'accuracy': accuracy}}, not {describe(metrics)}."
        )
    if bool(metrics or keeps_predictions) != callable(predict):
        raise ValueError(
            "`predict` and `metrics` go together: predict(member, batch) gives the outputs, and "
            "each metric scores them."
        )
    for name in metrics or ():
        if name in ("loss", "validation") or not isinstance(name, str):
            raise ValueError(f"`metrics` cannot have an entry {name!r}. Give it another name.")
    return dict(metrics or {})


def score(name: str, metric: Metric, predictions: Predictions, whose: str) -> float:
    """NaN if the metric refuses outputs that have overflowed, so that other members go on."""
    try:
        value = metric(*jax.tree.map(_read_only, predictions))
    except Exception as error:
        outputs = jax.tree.leaves(predictions.outputs)
        if isinstance(error, ValueError) and not all(np.isfinite(x).all() for x in outputs):
            return np.nan
        error.add_note(f"This was raised for {whose} by metrics[{name!r}](outputs, data).")
        raise
    is_scalar = is_number(value) or (hasattr(value, "__array__") and np.ndim(value) == 0)
    if not is_scalar or not is_array(np.asarray(value)) or np.iscomplexobj(value):
        raise TypeError(
            f"metrics[{name!r}] must return one real number, but for {whose} it gives "
            f"{describe(value)}. Take the mean, or give each part a name of its own."
        )
    return float(value)


def _read_only(array: np.ndarray) -> np.ndarray:
    """So that one metric cannot change what the next one sees."""
    view = array.view()
    view.flags.writeable = False
    return view
