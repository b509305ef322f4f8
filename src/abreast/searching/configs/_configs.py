"""Configs as users give them, and as dicts of plain Python values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from abreast.trees import describe

if TYPE_CHECKING:
    from pandas import DataFrame

Config = dict[str, Any]
GivenConfigs: TypeAlias = "Iterable[Mapping[str, object]] | DataFrame"
_EXAMPLE = "[{'width': 32}, {'width': 64}]"


def checked_configs(configs: GivenConfigs, defaults: Mapping[str, object]) -> list[Config]:
    """`defaults` are those of the parameters that entries may go to."""
    if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
        raise TypeError(
            f"`configs` must be a list of dicts, such as {_EXAMPLE}, or a DataFrame; not "
            f"{describe(configs)}. For a grid, use scikit-learn's ParameterGrid."
        )
    listed = _records(configs, defaults) if hasattr(configs, "columns") else list(configs)
    if not listed:
        raise ValueError(f"`configs` is empty. Give at least one dict, as in {_EXAMPLE}.")
    for index, config in enumerate(listed):
        if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
            raise TypeError(f"Config {index} must be a dict with names as keys, not {config!r}.")
    return [{str(name): _plain(value) for name, value in config.items()} for config in listed]


def entry_names(configs: Sequence[Config]) -> list[str]:
    """Of all that any config has, in order."""
    return list(dict.fromkeys(name for config in configs for name in config))


def _records(frame: "DataFrame", defaults: Mapping[str, object]) -> list[Mapping[str, object]]:
    """An empty cell, such as NaN, is an entry that its config lacks. None is a value."""
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"`configs` has two columns named {name!r}. Drop one.")
    records: list[dict[str, object]] = [{} for _ in range(len(frame))]
    for name, column in frame.items():
        # Empty cells have turned a column of whole numbers into floats.
        may_be_whole = column.hasnans and not isinstance(defaults.get(name), float)
        cells = column.convert_dtypes() if may_be_whole else column
        for record, given, cell, is_empty in zip(records, column, cells, cells.isna(), strict=True):
            if given is None or not is_empty:
                record[name] = None if given is None else cell
    return list(records)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        return value.item()
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value
