"""The types in which sums and statistics are kept."""

import jax
import jax.numpy as jnp
import numpy as np


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """A floating type that is at least as wide as float32, and holds `dtype`."""
    if jnp.issubdtype(dtype, np.floating):  # with no promotion, which a user may have forbidden
        return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    return jnp.promote_types(dtype, np.float32)


def widened(array: jax.Array) -> jax.Array:
    """A narrow float as float32, and anything else as it is."""
    if not jnp.issubdtype(array.dtype, np.floating) or array.dtype == wide_dtype(array.dtype):
        return array
    return array.astype(wide_dtype(array.dtype))
