"""Stacking and picking along the member axis, without a compilation for each member."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees._structure import describe, is_array, is_number, signature


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_on_host(value: Any) -> bool:
    if not isinstance(value, jax.Array):
        return True
    if isinstance(value, jax.core.Tracer) or is_key(value):
        return False
    return not value.committed and all(d.platform == "cpu" for d in value.devices())


def stack_arrays(values: Sequence[Any]) -> Any:
    """`jnp.stack`, keeping weak types. Shapes stack to a shape."""
    first = values[0]
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((len(values), *first.shape), first.dtype)
    if not all(map(_is_on_host, values)):
        return jnp.stack(values)
    dtype = jnp.result_type(*{type(v) if is_number(v) else signature(v)[1] for v in values})
    stacked = jax.device_put(np.array([np.asarray(value, dtype) for value in values]))
    return as_weak(stacked) if all(is_number(v) or signature(v)[2] for v in values) else stacked


def repeat_rows(array: jax.Array, count: int) -> jax.Array:
    """`count` copies along a new axis 0."""
    array = jax.device_put(array)  # a tracer inside jit, which must not hold the copies
    if not _is_on_host(array) or array.weak_type:
        return jax.lax.broadcast(array, (count,))
    copies: jax.Array = jax.device_put(np.repeat(np.asarray(array)[None], count, axis=0))
    return copies


def as_weak(array: Any) -> Any:
    """JAX has no public cast to a weak type, but an update keeps the weak type of its target."""
    return jnp.full(array.shape, np.zeros((), array.dtype).item()).at[...].set(array)


def take_rows(array: Any, rows: Sequence[int], axis: int = 0) -> Any:
    """The given positions of an axis, as a slice where they are consecutive."""
    if isinstance(array, jax.ShapeDtypeStruct):
        shape = (*array.shape[:axis], len(rows), *array.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, array.dtype)
    index: Any = np.asarray(rows, dtype=np.int32)
    if len(index) and np.array_equal(index, np.arange(index[0], index[0] + len(index))):
        if len(index) == array.shape[axis]:
            return array
        index = slice(int(index[0]), int(index[-1]) + 1)
    return array[(slice(None),) * axis + (index,)]


def take_row(array: Any, row: int) -> Any:
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)
    return array[row]


def interleave(pieces: Sequence[Any], positions: Sequence[Sequence[int]]) -> Any:
    """Joins `pieces` on axis 0, ordering the rows by the positions given for them."""
    joined = pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)
    order = np.argsort(np.concatenate(positions))
    return take_rows(joined, order.tolist())


def as_key(argument: str, rng: Any, members: int | None = None) -> Any:
    """A typed key from a seed, a raw key or a key; or, given `members`, perhaps one for each."""
    key = rng
    if is_array(rng) and rng.dtype == np.uint32 and rng.ndim:
        key = jax.random.wrap_key_data(rng)
    elif type(rng) is int or (
        is_array(rng) and not rng.ndim and jnp.issubdtype(rng.dtype, np.integer)
    ):
        key = jax.random.key(rng)
    if not (is_array(key) and is_key(key) and key.shape in ((), (members,))):
        each = f", or one key for each of the {members} members" if members else ""
        raise ValueError(f"`{argument}` must be a seed or a key{each}, not {describe(rng)}.")
    return key
