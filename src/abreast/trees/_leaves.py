"""Questions about one leaf of a pytree."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees._types import ArrayOrShape


def is_array(value: object) -> bool:
    """Whether `value` is an array that JAX could hold, or a shape that stands for one."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OUSMm"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float, complex)


def is_inexact(value: object) -> bool:
    """Whether `value` is an array of a type that has gradients."""
    return isinstance(value, ArrayOrShape) and jnp.issubdtype(value.dtype, np.inexact)


def is_inexact_type(aval: jax.core.AbstractValue) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, np.inexact)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def unwrapped(array: Any) -> jax.Array | np.ndarray:
    """The data of a key, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def signature(array: ArrayOrShape | jax.core.ShapedArray) -> tuple[tuple[int, ...], np.dtype, bool]:
    """Shape, dtype and weakness: all that a trace can see of an array."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return array.shape, cast(np.dtype, dtype), getattr(array, "weak_type", False)


def describe(value: Any) -> str:
    """A short account of a leaf, for error messages."""
    if is_array(value) or isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"
