"""What a callback sees, and may change, between two epochs."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from abreast.training._cohort import Cohort, Rows
from abreast.training._training import Training
from abreast.trees import Members, PyTree, kinds_of, to_host


class Epoch:
    """The state of a fit after an epoch. Only `fit` makes one, for its `callback`."""

    def __init__(self, training: Training) -> None:
        self._training = training

    @property
    def number(self) -> int:
        """The epoch that has just ended, from 0."""
        return self._training.ledger.epoch - 1

    @property
    def members(self) -> Members:
        """The members as they are now."""
        return self._training.members(best=False)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """As `Run.history`, with one row for each epoch so far."""
        return {name: rows[: self.number + 1] for name, rows in self._training.history().items()}

    @property
    def hyper(self) -> dict[str, np.ndarray]:
        """Each member's current hyperparameters."""
        return self._training.hyper()

    def replace(
        self,
        index: int,
        member: PyTree = None,
        *,
        source: int | None = None,
        hyper: Mapping[str, Any] | None = None,
    ) -> None:
        """Puts another member of the same kind at `index`, which trains on even if it had stopped.

        It keeps the key and the rows of `index`.

        Args:
            index: the place.
            member: a new member, which starts with fresh optimizer state.
            source: instead, the member whose weights, optimizer state and hyperparameters to copy.
            hyper: new values for some of its hyperparameters.
        """
        cohort, row = self._locate("index", index)
        origin, source_row = (cohort, row) if source is None else self._locate("source", source)
        if origin is not cohort or (member is not None and source is not None):
            raise ValueError(
                f"Replace member {index} by `member` or by a `source` of its own kind."
            )
        if source is not None and not self._training.ledger.is_active[source]:
            raise ValueError(
                f"`source` {source} has stopped or failed, so its optimizer state is gone. Pass "
                f"epoch.members[{source}] as `member` instead."
            )
        rows = cohort.to_host()
        old, new = (jax.tree.map(operator.itemgetter(r), rows) for r in (row, source_row))
        if unknown := set(hyper or {}) - set(new.given.hyper):
            raise ValueError(
                f"`hyper` has {sorted(unknown)}, but the fit has {list(new.given.hyper)}."
            )
        given = old.given._replace(
            frozen=new.given.frozen, hyper={**new.given.hyper, **(hyper or {})}
        )
        progress = new.progress
        if member is not None:
            progress, frozen = _started(cohort, index, member, given.hyper)
            given = given._replace(frozen=frozen)
        progress = progress._replace(failed=np.False_)
        new = Rows(progress, given, None if new.best is None else progress[:2])

        def with_row(array: np.ndarray, value: Any) -> np.ndarray:
            changed = array.copy()
            changed[row] = value
            return changed

        ledger = self._training.ledger
        ledger.failed[index] = ledger.stopped[index] = False
        ledger.lowest[index], ledger.waited[index] = np.inf, 0
        cohort.load(jax.tree.map(with_row, rows, new), ledger.is_active)

    def _locate(self, argument: str, index: int) -> tuple[Cohort, int]:
        for cohort in self._training.cohorts:
            if operator.index(index) in cohort.members:
                return cohort, int(np.searchsorted(cohort.members, index))
        count = len(self._training.initial)
        raise IndexError(f"`{argument}` {index} is out of range for {count} members.")


def _started(cohort: Cohort, index: int, member: PyTree, hyper: Any) -> Any:
    learner = cohort.learner
    pair = Members([learner.kind.member(0), member], set(_shared_paths(cohort)).__contains__)
    kind, *others = kinds_of(pair)
    if others:
        raise ValueError(
            f"`member` differs from member {index} in structure, shapes or dtypes; a fit cannot "
            "change a member's kind."
        )
    arrays = kind.map_stacked(operator.itemgetter(1))
    progress = learner.start(learner.pick("weight", arrays), learner.pick("state", arrays), hyper)
    return jax.tree.map(to_host, (progress, learner.pick("frozen", arrays)))


def _shared_paths(cohort: Cohort) -> list[str]:
    return [cohort.learner.kind.structure.paths[i] for i in cohort.shared]
