"""Short stand-ins for arrays: exact digests, and summaries that rounding barely changes.

Arrays are read a piece at a time, so that a large or memory-mapped one is never copied whole.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees import PyTree, is_inexact, to_host

# For each array, its projection and its norm; or a digest, if it does not hold floats.
Summary = list[list[float] | str]
_PIECE = 1 << 16  # numbers
_SMALLEST_NORM = 1e-3  # as a share of the largest in a summary


def digest(arrays: Iterable[jax.Array | np.ndarray], is_by_value: bool = False) -> str:
    """A hash of the arrays' shapes and bytes.

    If it `is_by_value`, floats are first rounded as JAX rounds them, and widths do not count.
    """
    hashed = hashlib.blake2b(digest_size=8)
    for array in arrays:
        values = to_host(array)
        hashed.update(f"{np.shape(values if is_by_value else array)}".encode())
        for piece in _pieces(values):
            hashed.update((_widened(piece) if is_by_value else piece).tobytes())
    return hashed.hexdigest()


def text_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def projection(
    values: np.ndarray, scale: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> list[float]:
    """The product of an array's numbers, after `scale`, with a fixed wave; and their norm."""
    found, start = np.zeros(2), 0
    for part in (values.real, values.imag) if np.iscomplexobj(values) else (values,):
        for piece in _pieces(part):
            found += wave_and_squares(scale(piece.astype(float)), start)
            start += len(piece)
    return [float(found[0]), float(found[1] ** 0.5)]


def wave_and_squares(values: np.ndarray, start: int) -> np.ndarray:
    """The two sums of a projection, along the last axis, for numbers from position `start` on."""
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, posinf=1, neginf=-1)
    # The wave is sin(position + 1). The sum of angles spares a sine for each number.
    wave = values @ _circle()[: values.shape[-1]] @ [np.sin(start + 1), np.cos(start + 1)]
    return np.stack([wave, np.vecdot(values, values)], axis=-1)


def summary(tree: PyTree, scale: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Summary:
    def of_one(x: jax.Array) -> list[float] | str:
        return projection(to_host(x), scale) if is_inexact(x) else digest([x], is_by_value=True)

    arrays = jax.tree.leaves(tree)  # a shared backbone is among them once for each kind
    found = {key: of_one(x) for key, x in {id(x): x for x in arrays}.items()}
    return [found[id(x)] for x in arrays]


def levelled_summary(tree: PyTree) -> Summary:
    """A summary in which huge numbers, such as timestamps, do not hide a change of the others."""
    return summary(tree, np.arcsinh)


def distance(old: Summary | None, new: Summary | None) -> float:
    """The largest relative change between two summaries."""
    if old is None or new is None or len(old) != len(new):
        return np.inf
    norms = [each[1] for each in old if isinstance(each, list)]
    # An array that is zero in theory, as some gradients are, holds only rounding.
    floor = max(norms, default=0) * _SMALLEST_NORM
    largest = 0.0
    for before, after in zip(old, new, strict=True):
        if before != after:
            if not (isinstance(before, list) and isinstance(after, list)):
                return np.inf
            change = np.abs(np.subtract(before, after)).max()
            largest = max(largest, change / max(before[1], after[1], floor))
    return largest


@functools.cache
def _circle() -> np.ndarray:
    """The cosine and the sine of each position in a piece."""
    positions = np.arange(_PIECE, dtype=float)
    return np.column_stack([np.cos(positions), np.sin(positions)])


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    """Its numbers in row-major order, whatever its layout in memory."""
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    return (flat[start : start + _PIECE] for start in range(0, values.size, _PIECE))


def _widened(piece: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(piece.dtype, np.inexact):
        return piece.astype(np.int64)
    seen = jax.dtypes.canonicalize_dtype(piece.dtype.newbyteorder("="))
    return piece.astype(seen).astype(complex if np.iscomplexobj(piece) else float)
