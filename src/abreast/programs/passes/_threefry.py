"""JAX's default random generator, Threefry-2x32, written out in plain integer operations.

Each function takes the data of keys, of shape `(..., 2)`, and gives exactly what JAX gives.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Words = TypeVar("Words", jax.Array, np.ndarray)

IMPL = "threefry2x32"
_CACHED_WORDS = 1 << 15
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def as_keys(data: jax.Array) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(data, impl=IMPL)
    return keys


def fold_in(key: jax.Array, number: jax.Array) -> jax.Array:
    return _new_keys(key, number.astype(np.uint32))


def split(key: jax.Array, count: int) -> jax.Array:
    """Shape `(..., count, 2)`."""
    if jax.threefry_partitionable.value:
        return _new_keys(key[..., None, :], lax.iota(np.uint32, count))
    return _words(key, 2 * count).reshape(*key.shape[:-1], count, 2)


def bits(key: jax.Array, count: int, width: int) -> jax.Array:
    """Shape `(..., count)`, of unsigned integers with `width` bits."""
    dtype, position = np.dtype(f"uint{width}"), lax.iota(np.uint32, count)
    if jax.threefry_partitionable.value:
        return bits_at(key, position, width)
    if width == 64:
        return _joined(*_encrypt(key, position, position + count))
    per_word = 32 // width
    words = _words(key, (count + per_word - 1) // per_word)
    pieces = lax.bitcast_convert_type(words, dtype)
    return pieces.reshape(*key.shape[:-1], words.shape[-1] * per_word)[..., :count]


def bits_at(key: jax.Array, position: jax.Array, width: int) -> jax.Array:
    """Those of the partitionable stream, where a draw depends only on its key and position."""
    high, low = _encrypt(key, jnp.zeros_like(position), position)
    return _joined(high, low) if width == 64 else (high ^ low).astype(f"uint{width}")


def words_on_host(keys: np.ndarray, count: int) -> np.ndarray:
    """Shape `(keys, count)`: the 32-bit stream that is not partitionable."""
    half = (count + 1) // 2
    first = np.arange(half, dtype=np.uint32)
    second = np.where(first + half < count, first + half, 0)
    batches = np.array_split(keys, min(len(keys), 1 + len(keys) * half // _CACHED_WORDS))
    return np.vstack([np.hstack(_encrypt(batch, first, second))[:, :count] for batch in batches])


def bits_on_host(keys: np.ndarray, count: int) -> np.ndarray:
    """Shape `(keys, count)`: the 32-bit stream that is partitionable."""
    positions = np.arange(count, dtype=np.uint32)
    batches = np.array_split(keys, min(len(keys), 1 + len(keys) * count // _CACHED_WORDS))
    return np.vstack(
        [np.bitwise_xor(*_encrypt(each, 0 * positions, positions)) for each in batches]
    )


def fold_in_on_host(key: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Shape `(numbers, 2)`, from one key."""
    return np.stack(_encrypt(key, np.zeros_like(numbers), numbers), axis=-1)


def _joined(high: jax.Array, low: jax.Array) -> jax.Array:
    return (high.astype(np.uint64) << 32) | low.astype(np.uint64)


def _new_keys(key: jax.Array, number: jax.Array) -> jax.Array:
    high, low = _encrypt(key, jnp.zeros(1, np.uint32), number[..., None])
    return jnp.concatenate([high, low], axis=-1)


def _words(key: jax.Array, count: int) -> jax.Array:
    """The stream that is not partitionable: counter `i` shares a block with `i + count / 2`."""
    half, position = (count + 1) // 2, lax.iota(np.uint32, count)
    first = jnp.where(position < half, position, position - half)
    second = jnp.where(first + half < count, first + half, 0)  # an odd count is padded with 0
    high, low = _encrypt(key, first, second)
    return jnp.where(position < half, high, low)  # joining the halves would compile two ciphers


def _encrypt(key: Words, high: Words, low: Words) -> tuple[Words, Words]:
    """Encrypts a row of blocks, each of two words, with each key."""
    schedule = key[..., :1], key[..., 1:], key[..., :1] ^ key[..., 1:] ^ _PARITY
    high, low = high + schedule[0], low + schedule[1]
    for step in range(1, 6):
        for distance in _ROTATIONS[(step - 1) % 2]:
            high = high + low
            low = high ^ ((low << distance) | (low >> (32 - distance)))
        high, low = high + schedule[step % 3], low + (schedule[(step + 1) % 3] + step)
    return high, low
