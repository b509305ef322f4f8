"""Sizes that may be symbolic, as they are under `jax.export`."""

from collections.abc import Iterable

import jax

_GUESS = 32


def is_symbolic(*sizes: int) -> bool:
    return any(jax.export.is_symbolic_dim(size) for size in sizes)


def guessed(sizes: Iterable[int]) -> tuple[int, ...]:
    """For predictions of cost, which need numbers."""
    return tuple(_GUESS if is_symbolic(size) else size for size in sizes)


def covers(chunk: int, size: int) -> bool:
    """Whether one step of `chunk` is sure to take all of `size`."""
    return chunk == size if is_symbolic(chunk, size) else chunk >= size
