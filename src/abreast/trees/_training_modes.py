"""Lets a trace learn whether the layers that have a training mode ran in it."""

import contextlib
import contextvars
from collections.abc import Iterator

_noted = contextvars.ContextVar[set[tuple[str, bool]] | None]("modes", default=None)


def note_mode(layer: str, training: bool) -> None:
    if (noted := _noted.get()) is not None:
        noted.add((layer, training))


@contextlib.contextmanager
def noting_modes() -> Iterator[set[tuple[str, bool]]]:
    """Collects each such layer's name, with whether it was training."""
    noted: set[tuple[str, bool]] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
