"""Turning tables, tensors and masked arrays into NumPy arrays."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from abreast.trees import PyTree, is_array

# The names of each table's columns, by the table's path in the data, such as "[0]" or "['x']".
Columns = Mapping[str, Sequence[str]]
# A DataFrame, a Series or a tensor, of a library that abreast does not import.
Foreign = Any

_ID_NAME = re.compile(r"(^|[\W_])(?i:ids?|idx|index|key|code|hash)$|[a-z](Id|ID)s?$")


def columns_of(data: PyTree) -> Columns:
    """The names of the columns of each table in `data`, as strings."""
    pairs = jax.tree.leaves_with_path(data, lambda x: not jax.tree_util.is_tree_node(type(x)))
    return {jax.tree_util.keystr(path): _names(x) for path, x in pairs if _is_table(x)}


def as_numeric(argument: str, data: PyTree, columns: Columns | None = None) -> PyTree:
    """`data` with a NumPy array for each DataFrame, Series, tensor or other leaf with `__array__`.

    A table whose path is in `columns` gives those columns in that order, and no others. A missing
    value becomes NaN.
    """

    def converted(keys: tuple[object, ...], leaf: Foreign) -> object:
        path = jax.tree_util.keystr(keys)
        if isinstance(leaf, np.ma.MaskedArray):
            return _unmasked(argument + path, leaf)
        if isinstance(leaf, np.ndarray | jax.Array) or not hasattr(leaf, "__array__"):
            return leaf
        if _is_table(leaf):
            return _from_table(argument + path, leaf, (columns or {}).get(path))
        if str(getattr(leaf, "dtype", "")).startswith("torch."):
            return _from_tensor(leaf)
        if hasattr(leaf, "name") and np.ndim(leaf) == 1:
            return _from_series(argument + path, leaf)
        return np.asarray(leaf)

    return jax.tree.map_with_path(converted, data)


def is_unnamed(names: Sequence[str]) -> bool:
    """Whether the columns are 0, 1, 2 and so on, as in a table that was made from an array."""
    return list(names) == list(map(str, range(len(names))))


def _is_table(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "__array__")


def _names(table: Foreign) -> list[str]:
    is_arrow = hasattr(type(table), "column_names")  # where `columns` holds the values
    return list(map(str, table.column_names if is_arrow else table.columns))


def _places(where: str, names: list[str], wanted: Sequence[str] | None) -> list[int]:
    """The place among `names` of each wanted column."""
    if wanted is None or names == list(wanted) or _only_one_is_named(names, wanted):
        return list(range(len(names)))
    counts, wanted_counts = Counter(names), Counter(wanted)
    if missing := [name for name in wanted_counts if name not in counts]:
        raise ValueError(
            f"{where} lacks the columns {missing}, which the training data has. Columns are "
            "matched by name, so add or rename them; or give an array, in the training order."
        )
    if repeated := [name for name in wanted_counts if counts[name] + wanted_counts[name] > 2]:
        raise ValueError(
            f"The columns of {where} cannot be matched to those of the training data, since "
            f"several are named {repeated[0]!r}. Give each column a name of its own."
        )
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def _only_one_is_named(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether two tables of one width have no names to match, so that position decides."""
    return len(names) == len(others) and any(
        is_unnamed(one) and not "".join(other).isdigit()
        for one, other in [(names, others), (others, names)]
    )


def _from_table(where: str, table: Foreign, wanted: Sequence[str] | None) -> np.ndarray:
    names = _names(table)
    places = _places(where, names, wanted)
    is_pandas = hasattr(table, "iloc")
    if is_pandas and len(dtypes := set(table.dtypes)) == 1 and isinstance(dtypes.pop(), np.dtype):
        # One call is far quicker than one for each column, and has no types to reconcile.
        whole = np.asarray(table)
        if is_array(whole):
            for place in places:
                _check_ids_survive(where, names[place], whole[:, place], whole.dtype)
            return whole if places == list(range(len(names))) else whole[:, places]
    series = [table.iloc[:, place] if is_pandas else table[names[place]] for place in places]
    return _joined(where, [names[place] for place in places], series)


def _from_series(where: str, series: Foreign) -> np.ndarray:
    return _joined(where, [str(series.name)], [series])[:, 0]


def _joined(where: str, names: Sequence[str], series: Sequence[Foreign]) -> np.ndarray:
    """The columns side by side, in a type that is common to them."""
    if not series:
        raise ValueError(f"{where} has no columns. Leave it out, or give None in its place.")
    columns = [_column(where, name, each) for name, each in zip(names, series, strict=True)]
    array = np.column_stack([_filled(column) for column in columns])
    for name, column, each in zip(names, columns, series, strict=True):
        is_category = str(getattr(each, "dtype", "")) == "category"
        _check_ids_survive(where, name, column.compressed(), array.dtype, is_category)
    return array


def _column(where: str, name: str, series: Foreign) -> np.ma.MaskedArray:
    """The values in their own type, with a mask for those that are missing."""
    if not hasattr(series, "isna") or isinstance(series.dtype, np.dtype):
        present = np.asarray(series)
        is_missing = np.zeros(len(present), bool)
    else:
        # Categories and nullable types give their own type only where nothing is missing.
        present, is_missing = np.asarray(series.dropna()), np.asarray(series.isna())
    if not is_array(present):
        raise TypeError(
            f"Column {name!r} of {where} has dtype {getattr(series, 'dtype', present.dtype)}, but "
            "must hold plain numbers. Drop it, convert it with astype, or encode it, as with "
            "pandas.get_dummies."
        )
    values = np.zeros(len(is_missing), present.dtype)
    values[~is_missing] = present
    return np.ma.MaskedArray(values, is_missing)


def _unmasked(where: str, masked: np.ma.MaskedArray) -> np.ndarray:
    if not is_array(masked):
        return np.asarray(masked)
    array = _filled(masked)
    if masked.dtype != array.dtype:
        _check_ids_survive(where, None, masked.compressed(), array.dtype)
    return array


def _filled(masked: np.ma.MaskedArray) -> np.ndarray:
    """With NaN for each masked value, which makes floats of integers and flags."""
    if not np.ma.getmaskarray(masked).any():
        return np.asarray(masked)
    return np.where(np.ma.getmaskarray(masked), np.nan, np.asarray(masked))


def _check_ids_survive(
    where: str, name: str | None, values: np.ndarray, dtype: np.dtype, is_category: bool = False
) -> None:
    """Refuses ids that would be rounded as floats of `dtype`. A quantity may be rounded."""
    is_id = is_category or bool(name and _ID_NAME.search(name))
    if dtype.kind != "f" or not (is_id or values.dtype.kind in "iu"):
        return
    kept = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    limit = 2 ** (np.finfo(kept).nmant + 1)  # every whole number up to here is held exactly
    large = np.unique(values[np.isfinite(values) & (np.abs(values.astype(float)) >= limit)])
    rounded = large.astype(kept)
    # Python compares an integer with a float exactly, where NumPy would round the integer first.
    changed = [(x, y) for x, y in zip(large.tolist(), rounded.tolist(), strict=True) if x != y]
    if changed and (is_id or _loses_detail(values, large, rounded)):
        value, nearest = changed[0]
        raise ValueError(
            f"{where if name is None else f'Column {name!r} of {where}'} holds {value}, which "
            f"would become {nearest:.0f} as {kept}. If it is an id, renumber it from 0, or give "
            f"it as an array of integers of its own. If it may be rounded, use astype('{kept}')."
        )


def _loses_detail(values: np.ndarray, large: np.ndarray, rounded: np.ndarray) -> bool:
    """Whether rounding merges many of the `large` values, or is coarse beside their whole range.

    That is so for ids, which lie close together, and not for counts or prices, which spread out.
    """
    spread = float(values.max()) - float(values.min())
    is_coarse = 0 < spread < 100 * np.spacing(np.abs(rounded).max())
    return bool(is_coarse or len(np.unique(rounded)) < 0.9 * len(large) - 1)


def _from_tensor(tensor: Foreign) -> np.ndarray:
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # PyTorch does not know NumPy's form of these types
        return np.asarray(tensor.detach().float()).astype(name)
    return np.asarray(tensor.detach())
