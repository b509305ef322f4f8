"""Held-out outputs under `patience`, where each example's epoch was chosen by other examples.

The epoch with the best score on a fold is best there partly by luck. So each half of a fold keeps
its outputs from the epoch in which the other half scored best.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from abreast.training.run._history import History
from abreast.trees import PyTree

# In `History.kept`: each half's best score, and each member's outputs as bytes.
_SCORES, _OUTPUTS = "half_scores", "cross_fitted_outputs"


@functools.lru_cache(maxsize=16)
def halves(examples: int) -> list[np.ndarray]:
    """The positions in each half. They are drawn, since examples may be sorted or periodic."""
    order = np.random.default_rng(0).permutation(examples)
    return [np.sort(half) for half in np.array_split(order, 2)]


def keep_outputs(history: History, member: int, outputs: PyTree, badness: np.ndarray) -> None:
    """Takes an epoch's outputs, and its score on each half, of which lower is better."""
    count, arrays = len(history.scored), jax.tree.leaves(outputs)
    lowest = history.kept.setdefault(_SCORES, np.full((count, 2), np.nan))[member]
    store = history.kept.setdefault(_OUTPUTS, np.zeros((count, 0), np.uint8))
    if (lack := sum(x.nbytes for x in arrays) - store.shape[1]) > 0:
        history.kept[_OUTPUTS] = np.pad(store, ((0, 0), (0, lack)))
    if history.scored[member] < 0 or np.isnan(lowest).any():  # a new member
        lowest[:] = np.inf
    for half, rows in enumerate(reversed(halves(len(arrays[0])))):
        # A half that has no score, such as an AUC of one class, chooses the latest epoch.
        if badness[half] < lowest[half] or lowest[half] == np.inf:
            lowest[half] = np.fmin(badness[half], lowest[half])
            for kept, new in zip(_views(history, member, arrays), arrays, strict=True):
                kept[rows] = new[rows]


def kept_outputs(history: History, member: int, outputs: PyTree) -> PyTree:
    """The member's cross-fitted outputs; or those given, if it has none."""
    if _SCORES not in history.kept or np.isnan(history.kept[_SCORES][member]).any():
        return outputs
    arrays, tree = jax.tree.flatten(outputs)
    return jax.tree.unflatten(tree, [view.copy() for view in _views(history, member, arrays)])


def views_of(content: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Those bytes as arrays with the shapes and dtypes of `like`, one after another."""
    parts = np.split(content, np.cumsum([x.nbytes for x in like], dtype=int))
    return [part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, like, strict=False)]


def _views(history: History, member: int, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    return views_of(history.kept[_OUTPUTS][member], like)
