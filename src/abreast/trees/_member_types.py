"""The types of one member's arrays, as its functions are traced with them."""

import jax

from abreast.trees._kinds import Kind
from abreast.trees._leaves import is_inexact, signature
from abreast.trees._types import PyTree


def whole_type(array: PyTree) -> jax.ShapeDtypeStruct:
    shape, dtype, is_weak = signature(array)
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)


def type_of_a_row(array: PyTree) -> jax.ShapeDtypeStruct:
    shape, dtype, is_weak = signature(array)
    return jax.ShapeDtypeStruct(shape[1:], dtype, weak_type=is_weak)


def member_types(kind: Kind) -> list[jax.ShapeDtypeStruct]:
    pairs = zip(kind.arrays, kind.shared, strict=True)
    return [whole_type(array) if is_shared else type_of_a_row(array) for array, is_shared in pairs]


def trains_alone(kind: Kind) -> list[bool]:
    """For each array, whether it is a floating weight that belongs to one member."""
    triples = zip(kind.arrays, kind.stacked, kind.structure.is_state, strict=True)
    return [stacked and is_inexact(array) and not is_state for array, stacked, is_state in triples]
