"""Reading the cells of one column as numbers, dates or texts."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd

# A column of "mixed" cells is text, most of which spells numbers.
ColumnType = Literal["empty", "number", "duration", "date", "zoned date", "text", "mixed"]

_NUMBERS = "boolean", "complex", "decimal", "floating", "integer", "mixed-integer-float"
_DURATIONS = "timedelta", "timedelta64"
_DATES = "date", "datetime", "datetime64", "period"
_ISO_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d.*)?"
_ZONE = r":\d\d[\d.]* ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_LAST_YEAR = 2261  # later dates, such as 9999-12-31, stand for "never"
_LARGEST = 1e150  # so that a variance is finite


def type_of(cells: pd.Series) -> ColumnType:
    if (present := cells.dropna()).empty:
        return "empty"
    if cells.dtype.type is pd.CategoricalDtype.type:  # so is that of Arrow's dictionaries
        return "text"
    inferred = pd.api.types.infer_dtype(present)
    if inferred in (*_NUMBERS, *_DURATIONS):
        return "number" if inferred in _NUMBERS else "duration"
    if cells.dtype.kind == "M":
        return "zoned date" if _have_zones(present).any() else "date"
    distinct = pd.Series([text for text in pd.unique(texts_of(present)) if text], dtype=object)
    is_date = distinct.str.fullmatch(_ISO_DATE).astype(bool)
    is_dated = (
        is_date.sum() >= max(1, len(distinct) / 2) and not _has_digits(distinct[~is_date]).any()
    )
    if inferred in _DATES or is_dated:
        return "zoned date" if _have_zones(distinct).any() else "date"
    spell_numbers = pd.to_numeric(distinct, errors="coerce").notna()
    return "mixed" if 2 * spell_numbers.sum() > len(distinct) else "text"


def numbers_of(cells: pd.Series, column_type: ColumnType) -> list[np.ndarray]:
    """The numbers that stand for each cell, with NaN where it is missing. A date has several."""
    if column_type in ("empty", "text"):
        return []
    if column_type in ("date", "zoned date"):
        return _date_parts(cells, column_type == "zoned date")
    if column_type == "duration" or cells.dtype.kind not in "biuf":
        cells = _parsed(cells, column_type)
    numbers = cells.to_numpy(float, na_value=np.nan)
    if (is_infinite := np.isinf(numbers)).any():
        raise ValueError(
            f"Column {cells.name!r} has an infinity in row {cells.index[is_infinite][0]}. Put NaN "
            "there if the value is unknown, or else a finite number."
        )
    return [numbers.clip(-_LARGEST, _LARGEST)]


def texts_of(cells: pd.Series, spellings: Mapping[str, str] | None = None) -> np.ndarray:
    """Each cell as a string, which is empty where the cell is missing.

    Args:
        spellings: from `spellings_of`, for the cells that are not strings.
    """
    try:
        codes, values = pd.factorize(cells)
    except (TypeError, NotImplementedError):  # some are lists or dicts
        codes, values = pd.factorize(cells.astype(object).map(str, na_action="ignore"))
    known, texts = spellings or {}, np.full(len(values) + 1, "", object)
    for i, value in enumerate(np.asarray(values) if values.dtype.kind == "f" else values):
        texts[i] = value.strip() if isinstance(value, str) else known.get(t := _text(value), t)
    return np.asarray(texts[codes])


def spellings_of(categories: Iterable[str]) -> dict[str, str]:
    """Each category by its value, since pandas reads "1.50" or "true" as text only beside words."""
    found = {}
    for text in categories:
        found[text] = text
        if text.lower() in ("true", "false"):
            found.setdefault(text.capitalize(), text)
        with contextlib.suppress(ValueError):
            found.setdefault(_text(int(text) if text.isdecimal() else float(text)), text)
    return found


def _text(value: object) -> str:
    # One missing cell makes pandas read a column's 1 as 1.0, and it must stay the same category.
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value).removesuffix(" 00:00:00")


def _parsed(cells: pd.Series, column_type: ColumnType) -> pd.Series:
    if cells.isna().all():
        return pd.Series(np.nan, cells.index)
    if column_type == "duration":
        is_typed = pd.api.types.infer_dtype(cells.dropna()) in _DURATIONS
        source = cells if is_typed else cells.where(cells.map(lambda x: isinstance(x, str)), None)
        durations = pd.to_timedelta(source.astype(object), errors="coerce")
        _check_all_read(cells, durations.isna(), "durations")
        return durations.dt.total_seconds()
    if cells.dtype.kind in "cmM":
        raise ValueError(f"Column {cells.name!r} must hold real numbers, not {cells.dtype}.")
    numbers = pd.to_numeric(cells.astype(object), errors="coerce").astype(float)
    if column_type == "mixed":  # a code such as "12E456" is no infinity
        return numbers.mask(np.isinf(numbers) & ~np.isin(texts_of(cells), ["inf", "-inf"]))
    _check_all_read(cells, numbers.isna(), "numbers")
    return numbers


def _date_parts(cells: pd.Series, has_zone: bool) -> list[np.ndarray]:
    """The days since 1970, the month, the day of the month and of the week, and the hour."""
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind != "M":
        cells = pd.Series(texts_of(cells), cells.index, object, cells.name)
        # Cells such as "?" and "0000-00-00" are missing, but "31/01/2024" would be misread.
        is_date = cells.str.fullmatch(_ISO_DATE).astype(bool)
        _check_all_read(cells, _has_digits(cells) & ~is_date, "dates, as in 2024-01-31,")
        cells = cells.where(is_date, "").str.replace(" UTC", "Z")
    dates = pd.DatetimeIndex(pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce"))
    if dates.notna().any() and (_have_zones(cells[dates.notna()]) != has_zone).any():
        raise ValueError(
            f"Some dates in column {cells.name!r} had {'a' if has_zone else 'no'} time zone in "
            "`fit`, so all must be like that. Use `.dt.tz_localize`."
        )
    when = dates.where(dates.year <= _LAST_YEAR).as_unit("s").tz_localize(None)
    days = (when.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return [np.asarray(x, float) for x in (days, when.month, when.day, when.day_of_week, when.hour)]


def _have_zones(dates: pd.Series) -> np.ndarray:
    if dates.dtype.kind == "M":
        return np.array([getattr(dates.iloc[0], "tzinfo", None) is not None])
    return np.asarray(dates.str.contains(_ZONE), bool)


def _has_digits(texts: pd.Series) -> pd.Series:
    return texts.str.contains(r"\d").astype(bool)


def _check_all_read(cells: pd.Series, is_unread: pd.Series, expected: str) -> None:
    unread = cells[is_unread.to_numpy()]
    for row, text in zip(unread.index, texts_of(unread), strict=True):
        if text:
            raise ValueError(
                f"Column {cells.name!r} held {expected} in `fit`, but has {text!r} in row {row}. "
                "Put NaN or None there if the value is unknown."
            )
