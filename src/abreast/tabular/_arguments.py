"""Checking what users give an estimator."""

import collections
import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_array, column_or_1d

Table: TypeAlias = pd.DataFrame | ArrayLike


def has_names(given: Table) -> bool:
    return hasattr(given, "columns")


def as_table(given: Table) -> pd.DataFrame:
    """A DataFrame that shares the cells, and whose column names are strings if it had any."""
    if isinstance(given, np.ma.MaskedArray):
        return pd.DataFrame(given)
    if not has_names(given):
        dtype = object if isinstance(given, list) else None  # or one text makes text of all cells
        array = check_array(given, dtype=dtype, ensure_all_finite=False, input_name="X")
        return pd.DataFrame(array, dtype=array.dtype if array.dtype == object else None, copy=False)
    table: pd.DataFrame = given
    if hasattr(type(table), "column_names"):  # PyArrow's, which knows its categories and index
        table = table.to_pandas()
    elif not isinstance(table, pd.DataFrame):  # as from Polars
        table = pd.DataFrame({name: np.asarray(table[name]) for name in table.columns})
    if 0 in table.shape:
        raise ValueError(f"`X` has shape {table.shape}, but needs at least one row and column.")
    table = table.copy(deep=False)
    table.columns = list(map(str, table.columns))
    return table


def with_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Those columns in that order. Others are left out."""
    counts = collections.Counter(table.columns)
    if missing := [name for name in names if not counts[name]]:
        raise ValueError(f"`X` lacks the columns {missing}, which it had in `fit`.")
    if repeated := sorted({name for name in names if counts[name] > 1}):
        raise ValueError(f"`X` has several columns for each of the names {repeated}. Rename them.")
    return table if list(table.columns) == list(names) else table[list(names)]


def checked_target(y: ArrayLike | None, rows: int, is_numeric: bool) -> np.ndarray:
    if y is None:
        raise ValueError("`fit` requires y to be passed, but the target y is None.")
    name = f"The target {y.name!r}" if isinstance(y, pd.Series) and y.name else "The target `y`"
    is_typed = hasattr(y, "__array__") and not isinstance(y, pd.Series | pd.DataFrame)
    cells = column_or_1d(np.asarray(y, None if is_typed else object), warn=True)
    if len(cells) != rows:
        raise ValueError(f"`X` has {rows} rows, but `y` has {len(cells)}.")
    labels = y.index if isinstance(y, pd.Series | pd.DataFrame) else range(rows)

    def refuse(is_bad: np.ndarray, fault: str) -> None:
        if is_bad.any():
            raise ValueError(
                f"{name} {fault} in {is_bad.sum()} of its rows, first in row "
                f"{labels[is_bad.argmax()]}. Drop or mend those rows."
            )

    is_masked = np.ma.getmaskarray(y).ravel() if isinstance(y, np.ma.MaskedArray) else False
    refuse(pd.isna(cells) | is_masked, "is missing (NaN)")
    if is_numeric:
        cells = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
        refuse(np.isnan(cells), "is not a number")
    elif cells.dtype.kind in "OT":  # the second is NumPy's text of any length
        cells = pd.Series(cells.astype(object)).infer_objects().to_numpy()
    if cells.dtype.kind == "f":
        refuse(np.isinf(cells), "has an infinity")
    return np.asarray(cells)


def checked_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    """Those that are not zero have a mean of 1."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, float)
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"`sample_weight` has shape {weights.shape}, but `X` has {rows} rows.")
    weights = np.broadcast_to(weights, rows)
    for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0)):
        raise ValueError(
            f"`sample_weight` is {weights[row]} at position {row}, but must be finite and not "
            "negative."
        )
    if (used := np.count_nonzero(weights)) < 2:
        raise ValueError(
            f"`fit` has {used} sample{'s' * (not used)} with a weight other than zero, but needs "
            "at least 2: one to train on and one to hold out."
        )
    return np.asarray(weights * (used / weights.sum()))


def check_positive(name: str, value: object, is_whole: bool) -> None:
    is_typed = isinstance(value, numbers.Integral if is_whole else numbers.Real)
    if isinstance(value, bool) or not is_typed or not np.greater(np.asarray(value), 0):
        kind = "a whole number" if is_whole else "a number"
        raise ValueError(f"`{name}` must be {kind} above 0, not {value!r}.")
