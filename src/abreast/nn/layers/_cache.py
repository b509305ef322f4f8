"""The keys and values of earlier tokens, for decoding."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from abreast.support import checked_count


class KVCache(NamedTuple):
    """The keys and values of a decoder's attention layers, with a slot for each position.

    It is a plain value that goes into an `Attention` with `cached=True`, and comes out of it with
    the new tokens written. One cache serves a whole decoder, whose layers take their parts in turn.

    Args:
        keys: `(layers, batch, num_kv_heads, head_size, slots)`.
        values: the same shape.
        layer: whose part comes next. After the last it is 0 again, ready for the next tokens.

    >>> KVCache.empty(layers=2, batch=1, slots=10, num_kv_heads=4, head_size=8).keys.shape
    (2, 1, 4, 8, 10)
    """

    keys: Array
    values: Array
    layer: Array

    @classmethod
    def empty(
        cls,
        layers: int,
        batch: int,
        slots: int,
        num_kv_heads: int,
        head_size: int,
        dtype: DTypeLike = np.float32,
    ) -> "KVCache":
        """A cache that holds no tokens yet.

        Args:
            layers: how many attention layers it passes through in one call of the decoder.
            batch: the number of rows.
            slots: it holds the positions from 0 to `slots - 1`.
            num_kv_heads: as for `Attention`.
            head_size: as for `Attention`.
            dtype: in which keys and values are stored.
        """
        names = "layers", "batch", "num_kv_heads", "head_size", "slots"
        shape = tuple(map(checked_count, names, (layers, batch, num_kv_heads, head_size, slots)))
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((), np.int32))

    @property
    def slots(self) -> int:
        """How many positions it holds."""
        return self.keys.shape[-1]


def extended(cache: KVCache, k: Array, v: Array, positions: Array) -> tuple[Array, Array, KVCache]:
    """The keys and values of all slots, with the new ones written in; and the next layer's cache.

    Keys and values have the shape `(batch, tokens, heads, size)` on the way in and on the way out.
    """
    found, needed = cache.keys.shape[1:4], (len(k), *k.shape[2:])
    if found != needed:
        raise ValueError(
            f"The cache is for a batch, heads and head size of {found}, but this layer needs "
            f"{needed}."
        )
    at = cache.layer, np.arange(len(k))[:, None], slice(None), slice(None), positions
    keys, values = (
        old.at[at].set(new.astype(old.dtype), mode="drop", wrap_negative_indices=False)
        for old, new in ((cache.keys, k), (cache.values, v))
    )
    # Attention moves the slots to the last axis again, so XLA moves nothing.
    k, v = (jnp.moveaxis(each[cache.layer], -1, 1).astype(k.dtype) for each in (keys, values))
    return k, v, KVCache(keys, values, (cache.layer + 1) % len(keys))


def up_to(positions: Array, slots: int, mask: Array | None) -> Array:
    """`(batch, tokens, slots)` booleans: what `mask` allows, up to each token's own position."""
    is_earlier = jnp.arange(slots, dtype=positions.dtype)[None, None] <= positions[..., None]
    if mask is None:
        return is_earlier
    return is_earlier & (mask[:, None] if mask.ndim == 2 else mask).astype(bool)
