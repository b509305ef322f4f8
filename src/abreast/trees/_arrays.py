"""Stacking and picking along the member axis, without a compilation for each member."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from abreast.support import check_integers_fit
from abreast.trees._leaves import describe, is_array, is_key, is_number, signature
from abreast.trees._types import ArrayValue

A = TypeVar("A", bound=jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _is_on_host(value: object) -> bool:
    if not isinstance(value, jax.Array):
        return True
    if isinstance(value, jax.core.Tracer) or is_key(value):
        return False
    return not value.committed and all(d.platform == "cpu" for d in value.devices())


def stack_arrays(values: Sequence[Any]) -> jax.Array:
    """`jnp.stack` of arrays and numbers, keeping weak types. Shapes stack to a shape."""
    first = values[0]
    if isinstance(first, jax.ShapeDtypeStruct):
        return cast(jax.Array, jax.ShapeDtypeStruct((len(values), *first.shape), first.dtype))
    if not all(map(_is_on_host, values)):
        return jnp.stack(values)
    dtype = jnp.result_type(*{type(v) if is_number(v) else signature(v)[1] for v in values})
    stacked: jax.Array = jax.device_put(np.array([np.asarray(value, dtype) for value in values]))
    return as_weak(stacked) if all(is_number(v) or signature(v)[2] for v in values) else stacked


def check_column_fits(path: str, members: Iterable[int], values: Sequence[object]) -> None:
    """Refuses integers that would wrap when the members' values at `path` are stacked."""
    if float in map(type, values):  # then all become floats
        return
    for member, value in zip(members, values, strict=True):
        if type(value) is int and abs(value) >= 1 << 31:
            value = np.asarray(value)
        if isinstance(value, np.ndarray | np.integer):
            check_integers_fit(f"Member {member}{' at ' + path if path else ''}", value)


def owned(array: ArrayValue) -> jax.Array:
    """A copy of a NumPy array, which its owner may change later; any other array as it is."""
    if not isinstance(array, np.ndarray):
        return cast(jax.Array, array)
    with jax.core.eval_context():
        return cast(jax.Array, jax.device_put(array.copy()))


def repeat_rows(array: jax.Array, count: int) -> jax.Array:
    """`count` copies along a new axis 0."""
    array = jax.device_put(array)  # a tracer inside jit, which must not hold the copies
    if not _is_on_host(array) or array.weak_type:
        return jax.lax.broadcast(array, (count,))
    return cast(jax.Array, jax.device_put(np.repeat(np.asarray(array)[None], count, axis=0)))


def as_weak(array: ArrayValue) -> jax.Array:
    """JAX has no public cast to a weak type, but an update keeps the weak type of its target."""
    return jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)


def take_rows(array: A, rows: Sequence[int] | np.ndarray, axis: int = 0) -> A:
    """The given positions of an axis, as a slice where they are consecutive."""
    if isinstance(array, jax.ShapeDtypeStruct):
        shape = (*array.shape[:axis], len(rows), *array.shape[axis + 1 :])
        return cast(A, jax.ShapeDtypeStruct(shape, array.dtype))
    index: Any = np.asarray(rows, dtype=np.int32)
    if len(index) and np.array_equal(index, np.arange(index[0], index[0] + len(index))):
        if len(index) == array.shape[axis]:
            return cast(A, array)
        index = slice(int(index[0]), int(index[-1]) + 1)
    at = (slice(None),) * axis + (index,)
    if isinstance(array, jax.Array) and _is_on_host(array) and not array.weak_type:
        return cast(A, jax.device_put(np.array(np.asarray(array)[at])))  # JAX would compile
    return cast(A, array[at])


def take_traced_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows that are out of range are NaN, or some filler of their type."""
    taken = array.at[rows].get(mode="clip" if is_key(array) else "fill")
    return as_weak(taken) if signature(array)[2] and not taken.weak_type else taken


def take_row(array: A, row: int) -> A:
    if isinstance(array, jax.ShapeDtypeStruct):
        return cast(A, jax.ShapeDtypeStruct(array.shape[1:], array.dtype))
    return cast(A, array[row])


def interleave(pieces: Sequence[jax.Array], positions: Sequence[Sequence[int]]) -> jax.Array:
    """Joins `pieces` on axis 0, ordering the rows by the positions given for them."""
    if len(pieces) == 1:
        joined = pieces[0]
    elif all(_is_on_host(piece) and not signature(piece)[2] for piece in pieces):
        joined = jax.device_put(np.concatenate(pieces))  # JAX would compile
    else:
        joined = jnp.concatenate(pieces)
    return take_rows(joined, np.argsort(np.concatenate(positions)))


def as_key(argument: str, rng: Any, members: int | None = None) -> jax.Array:
    """A typed key from a seed, a raw key or a key; or, given `members`, perhaps one for each."""
    key: jax.Array = rng
    is_integer_scalar = is_array(rng) and not rng.ndim and jnp.issubdtype(rng.dtype, np.integer)
    if type(rng) is int or is_integer_scalar:
        key = jax.random.key(rng)
    elif is_array(rng) and rng.dtype == np.uint32:
        key = jax.random.wrap_key_data(rng)
    if not (is_array(key) and is_key(key) and key.shape in ((), (members,))):
        each = f", or one key for each of the {members} members" if members else ""
        raise ValueError(f"`{argument}` must be a seed or a key{each}, not {describe(rng)}.")
    return key
