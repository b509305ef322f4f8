"""Data that would spoil a run: values that are not finite, and held-out rows that also train."""

import bisect
import itertools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from abreast.trees import PyTree, is_inexact, to_host

_SCANNED_AT_ONCE = 1 << 22  # values
_ADVICE = "Drop those examples, or fill in their values before they reach the model."


def check_rows_are_held_out(
    data: PyTree, validation: PyTree, folds: Mapping[int, tuple[np.ndarray | None, np.ndarray]]
) -> None:
    """Refuses held-out rows that their member trains on, if both index the same examples.

    `folds` has, for some members, the training rows if there are any, and the held-out ones.
    """
    ours, theirs = jax.tree.leaves(data), jax.tree.leaves(validation)
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return
    for member, (rows, held_out) in folds.items():
        is_trained_on = np.full(len(ours[0]), rows is None)
        is_trained_on[[] if rows is None else rows] = True
        if (both := held_out[is_trained_on[held_out]]).size:
            if not all(map(_are_equal, ours, theirs)):
                return
            raise ValueError(
                f"Member {member} trains on example {both[0]} and is scored on it too, so its "
                "score would be too good. Give `rows` and `validation_rows` that have none in "
                "common; or, to score on training examples, pass just those as `validation`."
            )


def _are_equal(one: np.ndarray | jax.Array, other: np.ndarray | jax.Array) -> bool:
    return one is other or np.array_equal(to_host(one), to_host(other), is_inexact(one))


def rows_with_gaps(data: PyTree) -> np.ndarray:
    """The examples that have a NaN or an infinity."""
    found = [np.zeros(0, int)]
    for array in map(to_host, filter(is_inexact, jax.tree.leaves(data))):
        step = max(1, _SCANNED_AT_ONCE // max(1, array[0].size))
        for start in range(0, len(array), step):
            is_finite = np.isfinite(array[start : start + step])
            found.append(start + np.flatnonzero(~is_finite.all(tuple(range(1, array.ndim)))))
    return np.unique(np.concatenate(found))


def check_gaps_are_masked(
    argument: str, data: PyTree, rows: np.ndarray, size: int, fn: Callable[[PyTree], PyTree]
) -> None:
    """Refuses `data` if the gaps in those `rows` are what keeps `fn(batch)` from being finite.

    `fn` takes batches of that `size`, and uses weights that have not had time to diverge.
    """
    pairs, tree = jax.tree.flatten_with_path(data)
    for start in range(0, len(rows), size):
        chosen = np.resize(rows[start : start + size], size)
        batch = [to_host(array)[chosen] for _, array in pairs]
        if gap := _first_harmful_gap(batch, lambda arrays: fn(jax.tree.unflatten(tree, arrays))):
            leaf, row = gap
            raise ValueError(
                f"{argument}{jax.tree_util.keystr(pairs[leaf][0])} has a NaN or an infinity in "
                f"example {chosen[row]}, and it reaches the loss or its gradient. {_ADVICE}"
            )


def _first_harmful_gap(
    batch: list[np.ndarray], fn: Callable[[list[np.ndarray]], PyTree]
) -> tuple[int, int] | None:
    """The array and the row of the gap that does harm once those before it are left in too."""
    gaps = [(i, int(row)) for i, x in enumerate(batch) for row in rows_with_gaps(x)]

    def is_spoiled(kept: int) -> bool:
        arrays = [np.array(x) for x in batch]
        for i, row in itertools.islice(gaps, kept, None):
            arrays[i][row] = np.where(np.isfinite(arrays[i][row]), arrays[i][row], 1)
        return not all(np.isfinite(x).all() for x in jax.tree.leaves(fn(arrays)))

    if not is_spoiled(len(gaps)) or is_spoiled(0):
        return None
    return gaps[bisect.bisect_left(range(len(gaps) + 1), True, key=is_spoiled) - 1]


def check_metric_masks_gaps(
    name: str, score: Callable[[PyTree, PyTree], float], outputs: PyTree, data: PyTree
) -> None:
    """For a metric that was not finite. Refuses if it is finite without the examples with gaps."""
    gaps = rows_with_gaps(data)
    if not 0 < len(gaps) < len(jax.tree.leaves(data)[0]):
        return
    if np.isfinite(score(*jax.tree.map(lambda x: np.delete(x, gaps, 0), (outputs, data)))):
        raise ValueError(
            f"metrics[{name!r}] is not finite, since {len(gaps)} of the held-out examples have a "
            f"NaN or an infinity. {_ADVICE}"
        )
