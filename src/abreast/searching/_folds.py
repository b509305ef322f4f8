"""Cutting examples into folds, and checking those that users give."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from abreast.support import checked_count
from abreast.trees import describe

GivenFolds = int | Iterable[tuple[ArrayLike, ArrayLike]]


class Fold(NamedTuple):
    """The indices of the examples that its members train on, and of those that score them."""

    training: np.ndarray
    held_out: np.ndarray


def checked_folds(folds: GivenFolds, examples: int, key: jax.Array) -> list[Fold]:
    if hasattr(folds, "get_n_splits"):
        raise TypeError(
            "`folds` is a splitter. Give its pairs, as in `folds=splitter.split(x, y)`."
        )
    if not isinstance(folds, Iterable) or getattr(folds, "ndim", 1) == 0:
        return _drawn(checked_count("folds", folds, least=2), examples, key)
    checked = [_checked_fold(number, pair, examples) for number, pair in enumerate(folds)]
    if not checked:
        raise ValueError(
            "`folds` is empty. If it is a generator that was used before, make a list."
        )
    return checked


def _drawn(count: int, examples: int, key: jax.Array) -> list[Fold]:
    if count > examples:
        raise ValueError(f"`folds` is {count}, but `data` has only {examples} examples.")
    order = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(examples)
    numbers = np.empty(examples, np.int32)
    for number, part in enumerate(np.array_split(order, count)):
        numbers[part] = number
    return [Fold(np.flatnonzero(numbers != i), np.flatnonzero(numbers == i)) for i in range(count)]


def _checked_fold(number: int, pair: object, examples: int) -> Fold:
    parts = [np.array(part) for part in pair] if isinstance(pair, Iterable) else []
    if len(parts) != 2 or any(part.ndim != 1 for part in parts):
        raise TypeError(
            f"Fold {number} of `folds` must be a pair of index arrays, (training, held out), but "
            f"is {describe(pair)}."
        )
    for name, rows in zip(("training", "held-out"), parts, strict=True):
        if not rows.size:
            raise ValueError(f"Fold {number} of `folds` has no {name} examples.")
        if rows.dtype.kind not in "iu":
            raise TypeError(
                f"Fold {number} of `folds` must hold integer indices, but has {describe(rows)}. "
                "For a mask, give np.flatnonzero(mask)."
            )
        for index in rows[(rows < 0) | (rows >= examples)]:
            raise IndexError(
                f"Fold {number} of `folds` has the {name} index {index}, which is out of range: "
                f"`data` has examples 0 to {examples - 1}."
            )
    for index in np.intersect1d(parts[0], parts[1]):
        raise ValueError(
            f"Fold {number} of `folds` both trains on example {index} and holds it out, so its "
            "score would be too good. Keep the two apart."
        )
    return Fold(*parts)
