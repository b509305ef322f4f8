"""Reading the cells of one column as numbers, dates or texts."""

from typing import Literal

import numpy as np
import pandas as pd

# A column of "mixed" cells is text, most of which spells numbers.
ColumnType = Literal["number", "date", "zoned date", "text", "mixed"]

_NUMBERS = "boolean", "decimal", "floating", "integer", "mixed-integer-float"
_DURATIONS = "timedelta", "timedelta64"
_DATES = "date", "datetime", "datetime64", "period"
_ISO_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?"
_LARGEST = 1e30  # so that a variance is finite, and 32 bits hold every number


def type_of(cells: pd.Series) -> ColumnType:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "text"
    inferred = pd.api.types.infer_dtype(present := cells.dropna())
    if inferred in (*_NUMBERS, *_DURATIONS, "complex"):
        return "number"
    if inferred in _DATES:
        return "zoned date" if _has_zone(present) else "date"
    distinct = pd.Series(texts_of(present.drop_duplicates() if inferred == "string" else present))
    if len(distinct) and distinct.str.fullmatch(_ISO_DATE).all():
        dates = pd.to_datetime(distinct, format="ISO8601", utc=True, errors="coerce")
        if dates.notna().all():
            return "zoned date" if _has_zone(distinct) else "date"
    spell_numbers = pd.to_numeric(distinct, errors="coerce").notna()
    return "mixed" if 2 * spell_numbers.sum() > len(distinct) else "text"


def numbers_of(cells: pd.Series, column_type: ColumnType) -> list[np.ndarray]:
    """The numbers that stand for each cell, with NaN where it is missing. A date has several."""
    if column_type == "text":
        return []
    if column_type in ("date", "zoned date"):
        return _date_parts(cells, column_type == "zoned date")
    if cells.dtype.kind in "cM":
        raise ValueError(f"Column {cells.name!r} must hold real numbers, not {cells.dtype}.")
    if cells.dtype.kind not in "biuf":
        cells = _parsed(cells, may_have_words=column_type == "mixed")
    numbers = cells.to_numpy(float, na_value=np.nan)
    if (is_infinite := np.isinf(numbers)).any():
        raise ValueError(
            f"Column {cells.name!r} has an infinity in row {cells.index[is_infinite][0]}. Put NaN "
            "there if the value is unknown, or else a finite number."
        )
    return [numbers.clip(-_LARGEST, _LARGEST)]


def texts_of(cells: pd.Series) -> np.ndarray:
    """Each cell as a string, which is empty where the cell is missing."""
    try:
        codes, values = pd.factorize(cells)
    except TypeError:  # some are lists or dicts
        codes, values = pd.factorize(cells.map(str, na_action="ignore"))
    return np.array([*map(_text, values.tolist()), ""], object).take(np.asarray(codes, int))


def _text(value: object) -> str:
    # One missing cell makes pandas read a column's 1 as 1.0, and it must stay the same category.
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()


def _parsed(cells: pd.Series, may_have_words: bool) -> pd.Series:
    if pd.api.types.infer_dtype(cells.dropna()) in _DURATIONS:
        return pd.to_timedelta(cells).dt.total_seconds()
    numbers = pd.to_numeric(cells.astype(object), errors="coerce")
    if not may_have_words:
        _check_all_read(cells, numbers, "numbers")
    return numbers


def _date_parts(cells: pd.Series, has_zone: bool) -> list[np.ndarray]:
    """The days since 1970, the month, the day of the month and of the week, and the hour."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    source = cells.astype(object).map(str) if cells.dtype.kind in "biuf" else cells
    dates = pd.to_datetime(source, format="ISO8601", utc=True, errors="coerce")
    _check_all_read(cells, dates, "dates, as in 2024-01-31,")
    if dates.notna().any() and _has_zone(cells[dates.notna().to_numpy()]) != has_zone:
        raise ValueError(
            f"The dates in column {cells.name!r} had {'a' if has_zone else 'no'} time zone in "
            "`fit`. Give these in the same way, with `.dt.tz_localize`."
        )
    when = pd.DatetimeIndex(dates).as_unit("s").tz_localize(None)
    days = (when.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return [np.asarray(x, float) for x in (days, when.month, when.day, when.day_of_week, when.hour)]


def _has_zone(present: pd.Series) -> bool:
    first = present.iloc[0]
    return (
        getattr(pd.Timestamp(first) if isinstance(first, str) else first, "tzinfo", None)
        is not None
    )


def _check_all_read(cells: pd.Series, read: pd.Series, expected: str) -> None:
    unread = cells[read.isna().to_numpy()]
    for row, text in zip(unread.index, texts_of(unread), strict=True):
        if text:
            raise ValueError(
                f"Column {cells.name!r} held {expected} in `fit`, but has {text!r} in row {row}. "
                "Put NaN or None there if the value is unknown."
            )
