"""Which rows each network trains on, and which score it."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.model_selection import BaseCrossValidator, GroupKFold, check_cv

Fold = tuple[np.ndarray, np.ndarray]
GivenCV: TypeAlias = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] | None
_FOLDS = 5
# From this size on, one held-out set is enough, and the time is better spent on longer training.
_LARGE, _HELD_OUT = 100_000, 20_000


def folds_for(
    cv: GivenCV,
    table: pd.DataFrame,
    y: np.ndarray,
    groups: ArrayLike | None,
    is_used: np.ndarray,
    generator: np.random.Generator,
) -> list[Fold]:
    """Drawn folds have an even share of each class, or of each range of a numeric `y`."""
    rows = np.flatnonzero(is_used)
    if cv is not None and not isinstance(cv, int | np.integer):
        return _without_unused(check_cv(cv).split(table, y, groups), is_used)
    if cv is not None and not 2 <= cv <= len(rows):
        raise ValueError(f"`cv` is {cv}, but must be between 2 and the {len(rows)} rows.")
    is_large = cv is None and len(rows) >= _LARGE
    count = len(rows) // _HELD_OUT if is_large else int(cv or min(_FOLDS, len(rows)))
    if groups is not None:
        if np.size(groups) != len(is_used):
            raise ValueError(
                f"`groups` has shape {np.shape(groups)}, but needs one label for each row. To join "
                "columns, give `frame.groupby(columns).ngroup()`."
            )
        codes = pd.factorize(pd.Series(np.ravel(groups)[rows]), use_na_sentinel=False)[0]
        if codes.max() == 0:
            raise ValueError("`groups` has only one group, so none can be held out.")
        splitter = GroupKFold(count if cv else min(count, int(codes.max()) + 1))
        parts = [rows[held_out] for _, held_out in splitter.split(rows, groups=codes)]
    else:
        order = rows[np.lexsort([generator.random(len(rows)), y[rows]])]
        parts = [np.sort(order[i::count]) for i in range(count)]
    return [(np.setdiff1d(rows, part, True), part) for part in parts[-1 if is_large else 0 :]]


def _without_unused(
    pairs: Iterable[tuple[ArrayLike, ArrayLike]], is_used: np.ndarray
) -> list[Fold]:
    rows = np.arange(len(is_used))
    folds = []
    for number, pair in enumerate(pairs):
        try:
            training, held_out = (rows[part][is_used[part]] for part in map(np.asarray, pair))
        except (IndexError, ValueError) as error:
            raise ValueError(
                f"Split {number} of `cv` must be two arrays of positions below {len(rows)}."
            ) from error
        if not len(training) or not len(held_out) or np.isin(held_out, training).any():
            raise ValueError(
                f"Split {number} of `cv` needs training rows and other, held-out rows, each with "
                "some `sample_weight`."
            )
        folds.append((training, held_out))
    if not folds:
        raise ValueError("`cv` gives no splits. If it is a generator that was used, make a list.")
    return folds
