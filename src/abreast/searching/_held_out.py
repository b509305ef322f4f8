"""The outputs of each config for examples that it did not train on, and the best blend of them."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.searching._folds import Fold
from abreast.support import wide_dtype
from abreast.training.learning import Predictions
from abreast.trees import PyTree, describe, positions_of_equals


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """What `predict` gave in the end.

    Attributes:
        outputs: for each config, each fold and each seed.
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
        self, configs: Sequence[int], size: int, badness: Callable[[Predictions], float]
    ) -> tuple[list[int], float]:
        """The best start of `size` greedy picks among `configs`, and its mean over the folds.

        A tie goes to the config that was picked least, and then to the earlier in `configs`.
        """
        outputs = {config: jax.tree.map(_summable, self._by_fold(config)) for config in configs}
        _check_alike(outputs)
        picks: list[int] = []
        totals, reached = jax.tree.map(np.zeros_like, outputs[configs[0]]), []

        def with_added(config: int) -> float:
            count = len(picks) + 1
            means = jax.tree.map(lambda a, b: (a + b) / count, totals, outputs[config])
            mean = np.mean([badness(Predictions(*p)) for p in zip(means, self.data, strict=True)])
            return np.inf if np.isnan(mean) else float(mean)

        for _ in range(size):
            tried, counts = {c: with_added(c) for c in configs}, collections.Counter(picks)
            picks.append(min(configs, key=lambda config: (tried[config], counts[config])))
            totals = jax.tree.map(np.add, totals, outputs[picks[-1]])
            reached.append(tried[picks[-1]])
        best = int(np.argmin(reached))
        return picks[: best + 1], reached[best]

    def _by_fold(self, config: int) -> list[PyTree]:
        return [jax.tree.map(_mean, *seeds) for seeds in self.outputs[config]]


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
