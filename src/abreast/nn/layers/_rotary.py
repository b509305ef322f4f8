"""Rotary positions: pairs of features turn by angles that grow with the position."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.nn.layers._linear import along
from abreast.support import widened

# A base, or the angle of each pair at position 1.
Rotary = float | Sequence[float]


def frequencies(rotary: Rotary, head_size: int) -> np.ndarray:
    """The angle by which each pair turns from one position to the next."""
    if head_size % 2:
        raise ValueError(f"`rotary` turns pairs, so `head_size` must be even, not {head_size}.")
    pairs = head_size // 2
    given = np.asarray(rotary)
    is_finite = given.dtype.kind in "iuf" and np.isfinite(given).all()
    if is_finite and not given.ndim and given > 0:
        return np.asarray(float(given) ** -(np.arange(pairs) / pairs))
    if not is_finite or given.shape != (pairs,):
        raise ValueError(
            f"`rotary` must be a positive base, such as 10000.0, or {pairs} frequencies, which is "
            f"half of `head_size`; not {rotary!r}."
        )
    return given


def rotated(x: jax.Array, positions: jax.Array, rotary: Rotary) -> jax.Array:
    """`x`, of shape `(..., tokens, heads, size)`, turned by `positions`, `(..., tokens)`.

    Feature `i` pairs with feature `i + size / 2`.
    """
    first, second = jnp.split(widened(x), 2, axis=-1)
    steps = jnp.asarray(frequencies(rotary, x.shape[-1]), first.dtype)
    angles = along(x, positions.astype(first.dtype)[..., None, None]) * along(x, steps)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
