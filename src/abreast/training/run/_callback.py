"""What a callback sees, and may change, between two epochs."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np

from abreast.checks import Mode
from abreast.mapping import Members
from abreast.training.run._members import members_of
from abreast.training.run._replacing import replace_member
from abreast.training.run._trainer import Trainer
from abreast.trees import PyTree


class Epoch:
    """The state of a run after an epoch of `fit` or a report of `iterate`, for its `callback`.

    The run makes it, and it always shows the run as it is now, so use it inside the callback.

    >>> import abreast as ab
    >>> def count(state, key):
    ...     return state + 1, {"count": state}
    >>> run = ab.iterate(count, [np.float32(0)] * 2, steps=3, progress=False,
    ...                  callback=lambda epoch: epoch.stop(0))
    >>> [state.item() for state in run.members], run.stopped
    ([1.0, 3.0], [0])
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def number(self) -> int:
        """The number of the epoch that has just ended, counted from 0."""
        return self._trainer.history.epoch - 1

    @property
    def members(self) -> Members:
        """A copy of the members as they are now."""
        return members_of(self._trainer)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The recorded values by name, each with a row for each epoch so far."""
        history = self._trainer.history.values
        return {name: rows[: self.number + 1].copy() for name, rows in history.items()}

    @property
    def failed(self) -> list[int]:
        """The members that have stopped being finite so far."""
        return [int(member) for member in np.flatnonzero(self._trainer.history.failed)]

    @property
    def lengths(self) -> np.ndarray:
        """How many epochs, or in `iterate` steps, each member has completed so far."""
        return self._trainer.history.lengths.copy()

    @property
    def monitor(self) -> str | None:
        """The name of the entry of `history` that ranks the members."""
        return self._trainer.job.goal.monitor

    @property
    def mode(self) -> Mode:
        """Whether the "min" or the "max" of the monitored value is best."""
        return self._trainer.job.goal.mode

    @property
    def hyper(self) -> dict[str, np.ndarray]:
        """Each member's current hyperparameters.

        For each name, a copy on the host with a row for each member.
        """
        return self._trainer.hyper()

    def stop(self, indices: int | Iterable[int] | None = None) -> None:
        """Stops the members that indices or a mask select, or else all. They keep their scores.

        Args:
            indices: one index, many, a mask of shape `(members,)`, or None for all.
        """
        history = self._trainer.history
        history.stopped |= self._trainer.mask("indices", indices) & history.is_active

    def replace(
        self,
        index: int,
        member: PyTree = None,
        *,
        source: int | None = None,
        hyper: Mapping[str, jax.typing.ArrayLike] | None = None,
    ) -> None:
        """Puts another member of the same kind at `index`, which trains on even if it had stopped.

        It keeps the key, rows and batch size of `index`, and has no score until its next epoch.
        With `hyper` alone, the member stays, with its score and its best weights.

        Args:
            index: the place.
            member: a new member, which starts with fresh optimizer state.
            source: instead, the member whose weights, optimizer state and hyperparameters to copy.
            hyper: new values for some of its hyperparameters.
        """
        replace_member(self._trainer, index, member, source, hyper or {})
