"""What ranks members, and when they stop early."""

from typing import NamedTuple, TypeVar

import jax
import numpy as np

from abreast.checks import Mode, mode_of

Array = TypeVar("Array", np.ndarray, jax.Array)


class Goal(NamedTuple):
    """Which entry of the history ranks members, which way, and how long they may stall."""

    monitor: str | None
    mode: Mode = "min"
    patience: int | None = None

    @property
    def sign(self) -> int:
        """-1 if higher scores are better, else 1."""
        return -1 if self.mode == "max" else 1

    def judge(
        self, scores: Array, is_active: Array, best: Array, waited: Array
    ) -> tuple[Array, Array, Array]:
        """One epoch of early stopping, on the device or on the host.

        Args:
            best: each member's best score so far, times `sign`; infinity if it has none.
            waited: the epochs since then.

        Returns:
            Which members have improved, and the new `best` and `waited`.
        """
        where = scores.__array_namespace__().where
        improved = is_active & (self.sign * scores < best)
        longer = waited + is_active.astype(waited.dtype)
        return improved, where(improved, self.sign * scores, best), where(improved, 0, longer)


def checked_goal(
    monitor: str | None, default: str | None, mode: Mode | None, names: list[str]
) -> Goal:
    """`names` are those that the history will hold, and `default` ranks without a `monitor`."""
    if monitor is not None and monitor not in names:
        raise ValueError(
            f"`monitor` is {monitor!r}, but the history will hold {names}. Name one of those."
        )
    if monitor is None and mode == "max" and default in (None, "loss", "validation"):
        raise ValueError(f'mode="max" needs `monitor`: one of {names}.')
    monitor = monitor or default
    return Goal(monitor, mode_of(monitor or "loss", mode))
