"""Masks of document numbers, for rows into which several documents are packed.

Such a mask has an integer for each token. Zero marks padding, and tokens with one number are one
document, so a mask of zeros and ones is a single document with its padding.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def may_see(queries: Array, keys: Array) -> Array:
    """`(..., queries, keys)` booleans, from the document numbers of the queries and the keys."""
    queries, keys = queries[..., :, None], keys[..., None, :]
    # A query on padding sees every real key, as it does under a boolean mask.
    return (keys != 0) & ((queries == keys) | (queries == 0))


def token_positions(tokens: int, mask: Array | None) -> Array:
    """Each token's position: `(..., tokens)` for document numbers, and otherwise `(tokens,)`.

    Each document counts from 0. A row of only zeros and ones counts from its start, padding
    included, as it does under a boolean mask.
    """
    if mask is None or mask.dtype == bool:
        return jnp.arange(tokens, dtype=np.int32)
    axis = mask.ndim - 1
    # Added to zeros like the mask, so that it is split over devices as the mask is.
    places = jnp.zeros_like(mask, np.int32) + lax.broadcasted_iota(np.int32, mask.shape, axis)
    numbers, order = lax.sort((mask, places), axis, is_stable=True)
    starts = lax.cummax(jnp.where(numbers != jnp.roll(numbers, 1, axis), places, 0), axis)
    _, in_document = lax.sort((order, places - starts), axis)
    is_packed = ((mask != 0) & (mask != 1)).any(axis, keepdims=True)
    return jnp.where(is_packed, in_document, places)
