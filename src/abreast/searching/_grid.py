"""What `search` and `sweep` have in common: members by config, halving, and scores by config."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from abreast.mapping import Members
from abreast.programs.passes import fold_in_each
from abreast.searching._folds import Fold
from abreast.searching._halving import SuccessiveHalving
from abreast.searching._result import Blending, Search
from abreast.searching.configs import Config, Variants, bound_to, create_members
from abreast.searching.floats import Unlike
from abreast.storage import FilePath
from abreast.support import label
from abreast.training import Run, Watch
from abreast.training.checkpoint import was_saved_without_hyper
from abreast.training.state import Goal
from abreast.training.trace import Hyper
from abreast.trees import PathPredicate, PyTree, from_host, to_host

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Grid:
    """Each config has `count` members in a row, and its member `i` has `fold_in(key, i)`."""

    configs: list[Config]
    key: jax.Array
    count: int

    @property
    def keys(self) -> jax.Array:
        """One for each member."""
        keys = to_host(fold_in_each(self.key, self.count))  # since JAX would compile the repeat
        return from_host(np.tile(keys, (len(self.configs), 1)), self.key)

    def for_members(self, by_config: Sequence[T]) -> list[T]:
        return [value for value in by_config for _ in range(self.count)]

    def members(
        self, make: Callable[..., PyTree], names: Collection[str], shared: PathPredicate | None
    ) -> Members:
        """`make` takes the entries of those names."""
        makers = bound_to(make, self.configs, names)
        return create_members(makers, fold_in_each(self.key, self.count), shared)

    def hyper(self, variants: Collection[Variants[Any]]) -> Hyper | None:
        """What the functions of those variants need."""
        rows = {name: rows for each in variants for name, rows in each.rows().items()}
        return {name: np.repeat(np.int32(x), self.count) for name, x in rows.items()} or None

    def settings(self, halving: object) -> dict[str, object]:
        """What a checkpoint must have in common with this call, besides the run's own."""
        entries = [sorted(config.items()) for config in self.configs]
        return {
            "configs": json.dumps([{name: label(x) for name, x in each} for each in entries]),
            "entries": json.dumps([{name: label(x, 17) for name, x in each} for each in entries]),
            "halving": halving,
        }

    def watched(self, watch: Watch, halving: SuccessiveHalving) -> Watch:
        """`watch`, which also stops the configs that are cut or have failed."""

        def naming(members: list[int]) -> str:
            configs = sorted({member // self.count for member in members})
            return f"Members {members}, of configs {configs},"

        # The other members of a config that has failed are stopped at the next of these.
        pauses = {*halving.rungs, *(2**power for power in range(halving.epochs.bit_length()))}
        stop = functools.partial(halving.stop_losers, members_a_config=self.count)
        share = halving.share_run
        return dataclasses.replace(
            watch, naming=naming, pauses=pauses, at_pause=stop, share_run=share
        )

    def result(
        self,
        run: Run,
        halving: SuccessiveHalving,
        folds: list[Fold] | None = None,
        blending: Blending | None = None,
    ) -> Search:
        assert run.lengths is not None
        has_failed, cuts = halving.standings(run, run.lengths)
        members = run.scores.reshape(len(self.configs), len(folds) if folds else 1, -1)
        is_failed = has_failed | ~np.isfinite(members).all((1, 2))
        members = np.where(is_failed[:, None, None], np.nan, members)
        parts = members.mean(2) if members.shape[1] > 1 else members[:, 0]
        scores = parts.mean(1)
        order = np.lexsort([Goal(run.monitor, run.mode).sign * scores, cuts, np.isnan(scores)])
        return Search(
            configs=self.configs,
            scores=scores,
            spreads=parts.std(1),
            ranking=order.tolist(),
            failed=np.flatnonzero(is_failed).tolist(),
            halved=np.flatnonzero((cuts > 0) & ~is_failed).tolist(),
            folds=folds,
            run=run,
            _blending=blending,
        )


def may_share_traces(checkpoint: FilePath | None) -> bool:
    """A save holds the configs in the groups that it was written with."""
    return checkpoint is None or not was_saved_without_hyper(checkpoint)


def until_alike(variants: Collection[Variants[Any]], attempt: Callable[[], T]) -> T:
    """Makes an attempt that traces their functions, and another each time that some must part."""
    while True:
        try:
            return attempt()
        except Unlike as unlike:
            for each in variants:
                each.split(unlike)
