"""What `search` and `sweep` return."""

import collections
import dataclasses
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from abreast.checks import Mode, mode_of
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
from abreast.trees import PyTree, describe, is_array, static_key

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
        self, max_size: int = 32, *, monitor: str | None = None, mode: Mode | None = None
    ) -> Blend:
        """Picks configs greedily, with replacement, by a metric of their mean held-out outputs.

        It keeps the picks up to the one that scores best, so on those examples a blend is at least
        as good as any one config. Its `score` is cross-fitted, so that the picking does not flatter
        it. Failed configs are left out, and halved ones are not.

        Args:
            max_size: the most picks. Each brings all folds and seeds of its config.
            monitor: the entry of `metrics` to pick by; by default the search's.
            mode: whether its "min" or its "max" is best. It is needed only for another `monitor`
                whose name does not say.

        Returns:
            A `Blend`, in which a config weighs as often as it was picked.
        """
        held_out, predict, metrics, made_from, columns = self._needing_predict("ensemble")
        size, (name, sign) = checked_count("max_size", max_size), self._aim(metrics, monitor, mode)
        if not (candidates := [config for config in self.ranking if config not in self.failed]):
            raise ValueError("Every config has failed, so there is nothing to blend.")

        def badness(predictions: Predictions) -> float:
            return sign * score(name, metrics[name], predictions, "a blend")

        picks, reached = held_out.greedy_picks(candidates, size, badness)
        counts = collections.Counter(picks).most_common()
        chosen = [(i, c, count) for c, count in counts for i in self._member_indices(c)]
        members, configs, shares = zip(*chosen, strict=True)
        return Blend(
            members=self.run.members[members],
            weights=np.array(shares) / sum(shares),
            configs=[dict(self.configs[config]) for config in configs],
            score=sign * reached,
            _made_from=made_from,
            _form=Form.of(held_out.data[0], columns or {}),
            _predict=predict,
        )

    def table(self, k: int | None = None) -> str:
        """The configs, or the best `k`, with their scores and metrics.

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
        """A figure of the score against each entry that varies, saved to any `path`.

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
        """A figure of each config's learning curve, saved to any `path`.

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

    def _aim(
        self, metrics: Mapping[str, Metric], monitor: str | None, mode: Mode | None
    ) -> tuple[str, int]:
        """The metric to pick by, and the sign that makes lower better."""
        name = monitor or self.run.monitor
        if name is None or name not in metrics:
            fix = f"Give `monitor`, one of {list(metrics)}."
            raise ValueError(
                f"`ensemble` needs a metric to score mean outputs, and {name!r} is none. "
                + (fix if metrics else "Give `search` `metrics`, and one of them as `monitor`.")
            )
        if mode is None and name == self.run.monitor:
            mode = self.run.mode
        return name, Goal(name, mode_of(name, mode)).sign


def _equal(one: object, other: object) -> bool:
    if one is other or is_array(one) or is_array(other):
        return static_key(one) == static_key(other)
    return one == other
