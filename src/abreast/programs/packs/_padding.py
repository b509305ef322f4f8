"""Padded arrays. A kind's true array is the leading corner, and the rest may be anything."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from abreast.programs._jaxprs import Atom, shape_of
from abreast.programs.passes import unfused
from abreast.trees import is_key

Shape = tuple[int, ...]
# One axis: its true length in each kind.
Sizes = tuple[int, ...]
Bounds = Mapping[Sizes, int]
_TABLE_ROWS = 1024  # tables are inputs, and this hides the number of kinds from the compiler


def sizes_of(atoms: Sequence[Atom]) -> list[Sizes]:
    """The axes of one value, given its atom in each kind."""
    return list(zip(*map(shape_of, atoms), strict=True))


def is_ragged(sizes: Sizes) -> bool:
    return min(sizes) != max(sizes)


def bound_of(sizes: Sizes, bounds: Bounds) -> int:
    """The padded length. Axes with equal sizes get equal bounds, so shapes that fitted still do."""
    return bounds.get(sizes, max(sizes)) if is_ragged(sizes) else sizes[0]


def padded_shape(shapes: Iterable[Shape], bounds: Bounds) -> Shape:
    """That of a value with one of these shapes in each kind."""
    return tuple(bound_of(sizes, bounds) for sizes in zip(*shapes, strict=True))


def bounds_among(bounds: Bounds, kinds: Sequence[int]) -> Bounds:
    found: dict[Sizes, int] = {}
    for sizes, bound in bounds.items():
        own = tuple(sizes[kind] for kind in kinds)
        found[own] = max(bound, found.get(own, 0))
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Padding:
    """What a packed program knows while it is written.

    Attributes:
        kind: the running member's place among all the kinds of the pack.
        places: those of the kinds that this part of the program is for.
        is_differentiated: whether cotangents will flow back through it. Their padding may be
            anything too, so a result is masked wherever its transpose would mix that in.
        derivatives: how many more are taken, for which custom rules must be kept.
    """

    kind: jax.Array
    places: tuple[int, ...]
    bounds: Bounds
    is_differentiated: bool
    derivatives: float
    tables: dict[tuple[np.dtype, bytes], np.ndarray] = dataclasses.field(default_factory=dict)

    def among(self, kinds: Sequence[int]) -> "Padding":
        if len(kinds) == len(self.places):
            return self
        places = tuple(self.places[kind] for kind in kinds)
        return dataclasses.replace(self, places=places, bounds=bounds_among(self.bounds, kinds))

    def shape(self, axes: Iterable[Sizes]) -> Shape:
        return tuple(bound_of(sizes, self.bounds) for sizes in axes)

    def own(self, values: Sequence[object], dtype: DTypeLike = np.int32) -> jax.Array:
        """The running member's among one number for each kind; a constant if they are equal."""
        column = np.array(values, dtype)
        if column.tobytes() == column[:1].tobytes() * len(column):
            return cast(jax.Array, column[0])
        table = np.full(_TABLE_ROWS * (1 + max(self.places) // _TABLE_ROWS), column[0])
        table[list(self.places)] = column
        table = self.tables.setdefault((table.dtype, table.tobytes()), table)
        return looked_up(table, self.kind)

    def flat_positions(self, axes: Sequence[Sizes]) -> jax.Array:
        """For each entry of a padded array, its flat position in the member's own."""
        shape = self.shape(axes)
        flat = positions(shape, 0)
        for axis in range(1, len(shape)):
            flat = lax.add(lax.mul(flat, self.own(axes[axis])), positions(shape, axis))
        return flat

    def mask(
        self, shape: Shape, sizes: Sequence[Sizes], axes: Iterable[int] | None = None
    ) -> jax.Array | None:
        """Where an array is real along `axes`, or along all. None if that is everywhere."""
        masks = [
            lax.lt(positions(shape, axis), self.own(sizes[axis]))
            for axis in (range(len(shape)) if axes is None else axes)
            if min(sizes[axis]) < shape[axis]
        ]
        return functools.reduce(lax.bitwise_and, masks) if masks else None

    def filled(
        self,
        array: jax.Array,
        sizes: Sequence[Sizes],
        axes: Iterable[int] | None = None,
        value: ArrayLike = 0,
    ) -> jax.Array:
        """With `value` in the padding. A selection, since a product would keep a NaN."""
        mask = self.mask(array.shape, sizes, axes)
        if mask is None:
            return array
        return lax.select(mask, array, lax.full(array.shape, value, array.dtype))


def row_of(table: np.ndarray, row: jax.Array) -> jax.Array:
    found = lax.dynamic_index_in_dim(table, row, keepdims=False, allow_negative_indices=False)
    return cast(jax.Array, found)


# Fused, it would be read again for each entry of a mask.
looked_up = unfused(row_of)


def positions(shape: Shape, axis: int) -> jax.Array:
    return lax.broadcasted_iota(np.int32, shape, axis)


def filler(dtype: np.dtype) -> np.ndarray:
    """For new padding. No result depends on it, which tests show by putting NaN here."""
    return np.zeros((), dtype)


def resized(array: jax.Array, shape: Shape) -> jax.Array:
    """Cut or padded at the end of each axis."""
    if array.shape == shape:
        return array
    if is_key(array):
        data, impl = jax.random.key_data(array), jax.random.key_impl(array)
        data = resized(data, shape + data.shape[array.ndim :])
        keys: jax.Array = jax.random.wrap_key_data(data, impl=impl)
        return keys
    changes = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return lax.pad(array, filler(array.dtype), changes)


def resized_on_host(array: np.ndarray, shape: Shape) -> np.ndarray:
    if array.shape == shape:
        return array
    corner = tuple(map(slice, map(min, array.shape, shape)))
    result = np.full(shape, filler(array.dtype))
    result[corner] = array[corner]
    return result


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def window(array: jax.Array, axis: int, start: jax.Array, length: int) -> jax.Array:
    """`length` entries from `start`, which is from 0 to the array's own length."""
    if isinstance(start, np.generic):
        enough = resized(array, with_length(array.shape, axis, int(start) + length))
        return lax.slice_in_dim(enough, int(start), None, axis=axis)
    # With too little room, JAX would move the window back.
    roomy = resized(array, with_length(array.shape, axis, array.shape[axis] + length))
    return lax.dynamic_slice_in_dim(roomy, start, length, axis, allow_negative_indices=False)


def shifted(array: jax.Array, axis: int, start: jax.Array, length: int) -> jax.Array:
    """`length` entries, of which the one at `start` is the array's first."""
    room = [(length * (each == axis), 0, 0) for each in range(array.ndim)]
    return window(lax.pad(array, filler(array.dtype), room), axis, np.int32(length) - start, length)
