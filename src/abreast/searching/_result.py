"""What `search` and `sweep` return."""

import collections
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from abreast.checks import Mode, check_metric_pairs_examples, mode_of
from abreast.mapping import Members
from abreast.searching import _curves, _reports
from abreast.searching._blend import Blend
from abreast.searching._form import Form
from abreast.searching._held_out import HeldOut
from abreast.searching._reports import Results
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training.data import Columns
from abreast.training.run import Predictions, score
from abreast.training.state import Goal
from abreast.training.trace import Metric, Predict
from abreast.trees import (
    PyTree,
    describe,
    from_kinds,
    is_array,
    kinds_of,
    positions_of_equals,
    static_key,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_SHOWN = 20


class Blending(NamedTuple):
    """What a search that was given `predict` keeps, to make a blend."""

    held_out: HeldOut
    predict: Predict
    metrics: Mapping[str, Metric]
    made_from: list[str]
    columns: Columns | None = None  # the pickles of 0.2.0 have none
    snapshots: tuple[tuple[int, Members], ...] = ()  # each epoch, and all the members then


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Search(Results):
    """The outcome of `search` or `sweep`, by config. It prints as a table, in a notebook too.

    Attributes:
        configs: as given, each as a dict of plain Python values.
        scores: for each config, the mean of its members' scores. NaN if it has failed.
        spreads: the standard deviation of that over the folds; with one fold, over the seeds.
        ranking: the indices of the configs, best first. Then come the halved, and last the failed.
        failed: the configs with a member that stopped being finite, or with no finite score.
        halved: the others that `halving` stopped.
        folds: for each fold, the indices of its training examples and of its held-out ones; None
            if `validation` was given, and for a sweep.
        run: the `Run` of all members: by config, then by fold, then by seed.
    """

    _blending: Blending | None

    def members_of(self, config: int | Mapping[str, object]) -> Members:
        """The trained members of one config.

        Args:
            config: its index, or the dict itself.

        Returns:
            A `Members`, by fold and then by seed.
        """
        return self.run.members[self._member_indices(self._index(config))]

    def out_of_fold(self, config: int | Mapping[str, object]) -> PyTree:
        """Each example's output from the members of one config that did not train on it.

        Args:
            config: its index, or the dict itself.

        Returns:
            What `predict` gives, as NumPy arrays with a row for each example of `data`, or of
            `validation` if that was given. It is a mean where several members held an example
            out, and NaN where none did.
        """
        return self._needing_predict("out_of_fold").held_out.out_of_fold(self._index(config))

    def ensemble(
        self, max_size: int = 32, *, monitor: str | Metric | None = None, mode: Mode | None = None
    ) -> Blend:
        """Builds a `Blend` of the configs whose mean held-out output has the best metric.

        It keeps the picks up to the one that scores best, so on those examples a blend is at least
        as good as any one config. Its `score` is cross-fitted, so that the picking does not flatter
        it. Failed configs are left out, and halved ones are not. If the search kept `snapshots`, a
        pick may be a config as it was at one of those epochs.

        Args:
            max_size: the most picks. Each brings all folds and seeds of its config.
            monitor: the entry of `metrics` to pick by; by default the search's. It may also be a
                function `metric(outputs, data)`, which then need not run at every epoch.
            mode: whether its "min" or its "max" is best. It is needed only for another `monitor`
                whose name does not say.

        Returns:
            A `Blend`, in which a config weighs as often as it was picked.
        """
        blending, size = self._needing_predict("ensemble"), checked_count("max_size", max_size)
        name, metric, sign = self._aim(blending.metrics, monitor, mode)
        if not (candidates := self._candidates(blending)):
            raise ValueError("Every config has failed, so there is nothing to blend.")

        def badness(predictions: Predictions) -> float:
            return sign * score(name, metric, predictions, "a blend")

        picks, reached = blending.held_out.greedy_picks(list(candidates), size, badness)
        chosen = [
            (*candidates[pick], index, count)
            for pick, count in collections.Counter(picks).most_common()
            for index in self._member_indices(candidates[pick][1])
        ]
        epochs, configs, indices, shares = zip(*chosen, strict=True)
        return Blend(
            members=_gathered(
                {None: self.run.members, **dict(blending.snapshots)}, epochs, indices
            ),
            weights=np.array(shares) / sum(shares),
            configs=[dict(self.configs[config]) for config in configs],
            score=sign * reached,
            snapshots=epochs if blending.snapshots else (),
            _made_from=blending.made_from,
            _form=Form.of(blending.held_out.data[0], blending.columns or {}),
            _predict=blending.predict,
        )

    def table(self, k: int | None = None) -> str:
        """A text table of all configs or the best `k`, with their scores and metrics.

        Args:
            k: how many configs to show; by default all.

        Returns:
            Text with a heading and a line for each config, best first.
        """
        return _reports.table(self, len(self.configs) if k is None else checked_count("k", k))

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each config, in the order given.

        Returns:
            A DataFrame of the entries, then "score", "spread", "place" (0 for the best), with
            several folds and seeds "seed_spread", "epochs" or for a sweep "steps", "status" and
            each metric. A name that clashes with an entry gets the prefix "search.".
        """
        return _reports.frame(self)

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Plots the score against each entry that varies, and saves it if `path` is given.

        Args:
            path: a file, whose suffix gives the format. Missing folders are made.

        Returns:
            A Matplotlib figure with a panel for each such entry, and in each a point for each
            config that has a score, with its spread.
        """
        return _reports.plot(self, path)

    def plot_curves(
        self, path: FilePath | None = None, *, name: str | None = None, k: int | None = None
    ) -> "Figure":
        """Plots each config's learning curve, and saves the figure if `path` is given.

        A curve is the mean over the config's members, and its band is one standard deviation over
        the seeds; with one seed, over the folds. A member with no value counts with its latest.

        Args:
            path: a file, whose suffix gives the format. Missing folders are made.
            name: the entry of `run.history` to draw; by default the one that ranks the configs.
            k: how many of the best configs to draw; by default all. Ten get a colour and a label.

        Returns:
            A Matplotlib figure with one panel.
        """
        return _curves.plot_curves(self, path, name, k)

    def __repr__(self) -> str:
        return self.table(_SHOWN)

    def _repr_html_(self) -> str:
        return _reports.as_html(self, _SHOWN)

    def _index(self, config: int | Mapping[str, object]) -> int:
        if isinstance(config, Mapping):
            for index, own in enumerate(self.configs):
                if own.keys() == config.keys() and all(_equal(own[n], config[n]) for n in own):
                    return index
            raise ValueError(f"`config` {config} is not among those of this search.")
        if isinstance(config, bool) or not hasattr(config, "__index__"):
            raise TypeError(f"`config` must be an index or a dict, not {describe(config)}.")
        if operator.index(config) not in range(-len(self.configs), len(self.configs)):
            raise IndexError(f"`config` {config} is out of range for {len(self.configs)} configs.")
        return operator.index(config) % len(self.configs)

    def _member_indices(self, config: int) -> list[int]:
        count = len(self.run.scores) // len(self.configs)
        return list(range(config * count, (config + 1) * count))

    def _needing_predict(self, method: str) -> Blending:
        if self.run.steps is not None:
            raise ValueError(
                f"`{method}` needs held-out outputs, and a sweep has no examples. Take a config's "
                "states with `members_of`, and run them with ab.map."
            )
        if self._blending is None:
            raise ValueError(
                f"`{method}` needs held-out outputs. Give `search` a `predict(member, batch)`."
            )
        return self._blending

    def _candidates(self, blending: Blending) -> dict[int, tuple[int | None, int]]:
        """What a blend may pick, by its place in the held-out outputs: an epoch and a config."""
        configs = [config for config in self.ranking if config not in self.failed]
        found: dict[int, tuple[int | None, int]] = {config: (None, config) for config in configs}
        for number, (epoch, _) in enumerate(blending.snapshots, 1):
            assert self.run.lengths is not None
            for config in configs:
                if epoch < self.run.lengths[self._member_indices(config)].max():
                    found[number * len(self.configs) + config] = epoch, config
        return found

    def _aim(
        self, metrics: Mapping[str, Metric], monitor: str | Metric | None, mode: Mode | None
    ) -> tuple[str, Metric, int]:
        """The metric to pick by, with its name and the sign that makes lower better."""
        if callable(monitor):
            name = getattr(monitor, "__name__", "monitor")
            held_out = self._needing_predict("ensemble").held_out
            check_metric_pairs_examples(name, monitor, held_out.outputs[0][0][0], held_out.data[0])
            return name, monitor, Goal(name, mode_of(name, mode)).sign
        name = monitor or str(self.run.monitor)
        if name not in metrics:
            fix = f"Give `monitor`, one of {list(metrics)}."
            raise ValueError(
                f"`ensemble` needs a metric to score mean outputs, and {name!r} is none. "
                + (fix if metrics else "Give it a `metric(outputs, data)` as `monitor`.")
            )
        if mode is None and name == self.run.monitor:
            mode = self.run.mode
        return name, metrics[name], Goal(name, mode_of(name, mode)).sign


def _gathered(
    by_epoch: Mapping[int | None, Members], epochs: Sequence[int | None], indices: Sequence[int]
) -> Members:
    """Member `indices[i]` as it was at `epochs[i]`, for each `i`."""
    kinds = [
        dataclasses.replace(kind, members=tuple(places[row] for row in kind.members))
        for places in positions_of_equals(epochs)
        for kind in kinds_of(by_epoch[epochs[places[0]]][[indices[i] for i in places]])
    ]
    members: Members = jax.device_put(from_kinds(Members, kinds))  # a snapshot is on the host
    return members


def _equal(one: object, other: object) -> bool:
    if one is other or is_array(one) or is_array(other):
        return static_key(one) == static_key(other)
    return one == other
