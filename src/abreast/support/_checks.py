"""Checks of plain arguments."""

import operator
from typing import SupportsIndex, cast

import jax
import numpy as np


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


def check_integers_fit(where: str, array: object) -> None:
    """Refuses NumPy integers, such as timestamps and ids, that would wrap in JAX's 32 bits."""
    if not (isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "iu" and array.size):
        return
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if kept.bits == 8 * array.itemsize:
        return
    for extreme in array.max(), array.min():
        if not kept.min <= extreme <= kept.max:
            raise ValueError(
                f"{where} holds {extreme}, which JAX's {kept.dtype} cannot hold. Convert it to "
                "floats if it is a quantity, renumber it from 0 if it is an id, or use "
                "jax.enable_x64."
            )
