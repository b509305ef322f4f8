"""A random permutation without a sort, which on a CPU can cost as much as the training."""

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS = 24  # two positions keep their distance with probability 2**-_ROUNDS


def shuffled(key: jax.Array, positions: jax.Array, size: int | jax.Array) -> jax.Array:
    """What a permutation of `range(size)` has at `positions`.

    It is the swap-or-not shuffle: each round pairs positions around a pivot and swaps some pairs.
    """
    seeds = jax.random.key_data(key)
    length = jnp.asarray(size, np.uint32)

    def swap(step: jax.Array, position: jax.Array) -> jax.Array:
        salt = _mix(_mix(seeds[0] + step) ^ seeds[-1])
        pivot = salt % length
        partner = jnp.where(position <= pivot, pivot - position, pivot + length - position)
        coin = _mix(jnp.maximum(position, partner) ^ _mix(~salt)) >> 31
        return jnp.where(coin == 1, partner, position)

    start = positions.astype(np.uint32)
    order: jax.Array = jax.lax.fori_loop(np.uint32(0), np.uint32(_ROUNDS), swap, start)
    return order.astype(np.int32)


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: every input bit flips each output bit about half the time."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
