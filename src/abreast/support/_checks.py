"""Checks of plain arguments."""

import operator
from typing import SupportsIndex, cast


def checked_count(argument: str, value: object, least: int = 1) -> int:
    try:
        count = operator.index(cast(SupportsIndex, value))
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"`{argument}` must be a whole number of at least {least}, not {value!r}.")
    if count < least:
        raise ValueError(f"`{argument}` must be at least {least}, not {count}.")
    return count
