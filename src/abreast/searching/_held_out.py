"""The outputs of each config for examples that it did not train on, and the best blend of them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.searching._folds import Fold
from abreast.support import wide_dtype
from abreast.training.run import Predictions
from abreast.trees import PyTree, describe, positions_of_equals

# A metric of one fold, with the sign that makes lower better.
Badness = Callable[[Predictions], float]


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """What `predict` gave in the end.

    Attributes:
        outputs: for each config, each fold and each seed. The configs come again for each snapshot.
        data: for each fold, its held-out examples.
        folds: None for a `validation` set, which is the only fold.
        examples: those in the data that was cut into folds.
    """

    outputs: list[list[list[PyTree]]]
    data: list[PyTree]
    folds: Sequence[Fold] | None
    examples: int

    @classmethod
    def of(
        cls, members: Sequence[Predictions], folds: Sequence[Fold] | None, seeds: int, examples: int
    ) -> "HeldOut":
        count = len(folds) if folds else 1
        each = [member.outputs for member in members]
        by_fold = [each[i : i + seeds] for i in range(0, len(each), seeds)]
        outputs = [by_fold[i : i + count] for i in range(0, len(by_fold), count)]
        return cls(outputs, [members[fold * seeds].data for fold in range(count)], folds, examples)

    def out_of_fold(self, config: int) -> PyTree:
        if self.folds is None:
            return jax.tree.map(_mean, *self.outputs[config][0])
        rows = np.concatenate([fold.held_out for fold in self.folds])
        counts = np.bincount(rows, minlength=self.examples)

        def in_order(*parts: np.ndarray) -> np.ndarray:
            joined = np.concatenate(parts)
            if (counts == 1).all():
                return np.asarray(joined[np.argsort(rows)])
            totals = np.zeros((self.examples, *joined.shape[1:]), _summed_type(joined))
            np.add.at(totals, rows, joined)
            divisors = np.where(counts, counts, np.nan).reshape(-1, *[1] * (joined.ndim - 1))
            return np.asarray(totals / divisors, totals.dtype)

        return jax.tree.map(in_order, *self._by_fold(config))

    def greedy_picks(
        self, configs: Sequence[int], size: int, badness: Badness
    ) -> tuple[list[int], float]:
        """The best start of `size` greedy picks among `configs`, and its cross-fitted badness.

        The picks are the best on these very examples, so their own badness would be too low. For
        the one that is returned, each half of the examples gets the blend that the other picks.
        """
        outputs = {config: jax.tree.map(_summable, self._by_fold(config)) for config in configs}
        _check_alike(outputs)

        def mean_badness(means: Sequence[PyTree], folds: Iterable[int]) -> float:
            mean = np.mean([badness(Predictions(means[fold], self.data[fold])) for fold in folds])
            return np.inf if np.isnan(mean) else float(mean)

        def blended(picks: Sequence[int]) -> list[PyTree]:
            return list(jax.tree.map(_mean, *(outputs[config] for config in picks)))

        all_folds = range(len(self.data))
        picks = _greedy(outputs, size, lambda means: mean_badness(means, all_folds))
        whole = blended(picks)

        def picked_by(half: list[np.ndarray]) -> list[PyTree]:
            # A metric may need a whole fold, as AUC needs both classes. So the examples of the
            # other half stay in, with outputs that are the same for every candidate.
            folds = [fold for fold in all_folds if half[fold].any()]

            def on_half(means: list[PyTree]) -> float:
                return mean_badness(_where(half, means, whole), folds) if folds else 0.0

            # The order of `configs` comes from all examples, so here it must not break ties.
            return blended(_greedy(dict(sorted(outputs.items())), size, on_half))

        first = self._first_half()
        crossed = _where(first, picked_by([~rows for rows in first]), picked_by(first))
        return picks, mean_badness(crossed, all_folds)

    def _first_half(self) -> list[np.ndarray]:
        """For each fold, a mask of its examples. No example is in both halves."""
        if self.folds is None:
            held_out = [np.arange(len(jax.tree.leaves(self.outputs[0][0][0])[0]))]
        else:
            held_out = [fold.held_out for fold in self.folds]
        rows = np.concatenate(held_out)
        examples = np.unique(rows)
        if len(held_out) > 1 and len(examples) == len(rows):
            # Whole folds keep together whatever the user's splitter did, such as groups.
            return [np.full(len(part), number % 2 == 0) for number, part in enumerate(held_out)]
        chosen = np.random.default_rng(0).permutation(examples)[::2]
        return [np.isin(part, chosen) for part in held_out]

    def _by_fold(self, config: int) -> list[PyTree]:
        return [jax.tree.map(_mean, *seeds) for seeds in self.outputs[config]]


def _greedy(
    outputs: Mapping[int, list[PyTree]], size: int, badness: Callable[[list[PyTree]], float]
) -> list[int]:
    """A tie goes to the config that was picked least, and then to the earlier in `outputs`."""
    if len(outputs) == 1:
        return list(outputs)
    picks: list[int] = []
    totals, reached = jax.tree.map(np.zeros_like, next(iter(outputs.values()))), []

    def with_added(config: int) -> float:
        count = len(picks) + 1
        return badness(jax.tree.map(lambda a, b: (a + b) / count, totals, outputs[config]))

    for _ in range(size):
        tried, counts = {c: with_added(c) for c in outputs}, collections.Counter(picks)
        picks.append(min(outputs, key=lambda config: (tried[config], counts[config])))
        totals = jax.tree.map(np.add, totals, outputs[picks[-1]])
        reached.append(tried[picks[-1]])
    return picks[: int(np.argmin(reached)) + 1]


def _where(masks: Sequence[np.ndarray], ones: list[PyTree], others: list[PyTree]) -> list[PyTree]:
    """For each fold, the examples of its mask from `ones`, and the rest from `others`."""

    def mixed(mask: np.ndarray, one: PyTree, other: PyTree) -> PyTree:
        if mask.all() or not mask.any():
            return one if mask.all() else other
        return jax.tree.map(
            lambda a, b: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), one, other
        )

    return list(map(mixed, masks, ones, others))


def _summed_type(array: np.ndarray) -> np.dtype:
    if not jnp.issubdtype(array.dtype, np.inexact):
        raise TypeError(
            f"`predict` gives {describe(array)}, and a mean of labels means nothing. Have it give "
            "probabilities or logits, and take the argmax in the metric."
        )
    return wide_dtype(array.dtype)


def _summable(array: np.ndarray) -> np.ndarray:
    return array.astype(_summed_type(array))


def _mean(*arrays: np.ndarray) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0].copy()
    return np.asarray(np.mean(list(map(_summable, arrays)), axis=0))


def _check_alike(outputs: dict[int, list[PyTree]]) -> None:
    configs = list(outputs)
    shapes = [str(jax.tree.map(np.shape, by_fold[0])) for by_fold in outputs.values()]
    for other, *_ in positions_of_equals(shapes)[1:]:
        raise ValueError(
            f"`predict` gives shape {shapes[0]} for config {configs[0]}, but {shapes[other]} for "
            f"config {configs[other]}. Only outputs of one shape can be blended."
        )
