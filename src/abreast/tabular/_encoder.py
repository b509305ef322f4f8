"""`Encoder`: from the columns of a table to the inputs of a network."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.preprocessing import OrdinalEncoder, QuantileTransformer, StandardScaler

from abreast.tabular._cells import ColumnType, numbers_of, spellings_of, texts_of, type_of

_QUANTILES, _SAMPLE = 1000, 200_000
_TAIL = 1e-3  # the share at each end that has the same normal score
# A text or a number that repeats this often is a category, up to so many in a column.
_TEXT_REPEATS, _MOST_TEXTS = 2, 20_000
_VALUE_REPEATS, _MOST_VALUES = 5, 256
_MOST_NUMBERS_WITH_VALUES = 64
_MISSING = np.float32(2e30)  # as a category, for which every real number is clipped to less


class Inputs(NamedTuple):
    """What a network gets, with a row for each example.

    Attributes:
        scores: the normal score of each number's rank. A missing one is 0.
        scaled: the same numbers, standardized and softly clipped.
        codes: rows of one table of categories. Row 0 stands for all that are rare or new.
    """

    scores: np.ndarray
    scaled: np.ndarray
    codes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Encoder:
    """What was learned from the training rows, as plain values that a file can hold.

    A table gives a list of numbers and a list of texts, since a column may give several or both.

    Attributes:
        types: of each column.
        varied: the positions of the numbers that are not constant.
        quantiles: a column for each of those.
        moments: the mean and the deviation of each of their normal scores, and then of themselves.
        texts: the categories of each text.
        values: those of each number, which are its frequent values and "missing". Many have none.
    """

    types: list[ColumnType]
    varied: list[int]
    quantiles: np.ndarray
    moments: np.ndarray
    texts: list[list[str]]
    values: list[list[float]]

    @classmethod
    def fit(cls, table: pd.DataFrame) -> Self:
        types = [type_of(cells) for _, cells in table.items()]
        numbers, texts = _read(table, types)
        varied = np.flatnonzero(np.fmin.reduce(numbers) < np.fmax.reduce(numbers)).tolist()
        is_narrow = len(varied) <= _MOST_NUMBERS_WITH_VALUES
        values = [_frequent_values(column, is_narrow) for column in _as_values(numbers)]
        frequent = list(map(_frequent_texts, texts))
        quantiles, moments = np.zeros((0, 0)), np.zeros((2, 0))
        if varied:
            rows = np.random.default_rng(0).permutation(len(table))[:_SAMPLE]
            sample = numbers[np.ix_(rows, varied)]
            ranks = QuantileTransformer(n_quantiles=min(_QUANTILES, len(rows)), subsample=None)
            ranks.set_output(transform="default")
            ranks.quantiles_ = np.apply_along_axis(_without_ties, 0, ranks.fit(sample).quantiles_)
            scaler = StandardScaler().fit(_with_scores(ranks, sample))
            quantiles, moments = ranks.quantiles_, np.stack([scaler.mean_, scaler.scale_])
        return cls(types, varied, quantiles, moments, frequent, values)

    @property
    def category_counts(self) -> tuple[list[int], list[int]]:
        """For each column of `Inputs.codes`, its categories: first for texts, then for numbers."""
        return [len(x) for x in self.texts if x], [len(x) for x in self.values if x]

    def transform(self, table: pd.DataFrame) -> Inputs:
        numbers, texts = _read(table, self.types, self._spellings)
        standard = np.zeros((len(table), 0))
        if self.varied:
            ranks, scaler = self._scalers
            standard = scaler.transform(_with_scores(ranks, numbers[:, self.varied]))
        scores, scaled = np.split(np.nan_to_num(standard), 2, axis=1)
        scaled = scaled / np.hypot(1, scaled / 3)
        found = [np.zeros((len(table), 0), np.int32)]
        texts = list(itertools.compress(texts, self.texts))
        values = list(itertools.compress(_as_values(numbers), self.values))
        for columns, encoder in zip((texts, values), self._ordinals, strict=True):
            if encoder is not None:
                found.append(encoder.transform(np.stack(columns, axis=1)))
        codes = np.hstack(found)
        starts = np.cumsum([1, *self.category_counts[0], *self.category_counts[1]])[:-1]
        codes = np.where(codes < 0, 0, codes + starts)
        return Inputs(np.float32(scores), np.float32(scaled), codes.astype(np.int32))

    @functools.cached_property
    def _spellings(self) -> list[dict[str, str]]:
        return list(map(spellings_of, self.texts))

    @functools.cached_property
    def _scalers(self) -> tuple[QuantileTransformer, StandardScaler]:
        ranks, scaler = QuantileTransformer(), StandardScaler()
        ranks.quantiles_, ranks.references_ = self.quantiles, np.linspace(0, 1, len(self.quantiles))
        scaler.mean_, scaler.scale_ = self.moments
        # These are inside the estimator, so the user's `transform_output` is not meant for them.
        return ranks.set_output(transform="default"), scaler.set_output(transform="default")

    @functools.cached_property
    def _ordinals(self) -> list[OrdinalEncoder | None]:
        def fitted(categories: Sequence[Sequence[object]], dtype: type) -> OrdinalEncoder | None:
            known: list[np.ndarray] = [np.array(each, dtype) for each in categories if each]
            if not known:
                return None
            unknown = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
            encoder = OrdinalEncoder(categories=known, dtype=np.int32, **unknown)
            encoder.set_output(transform="default")
            return encoder.fit(np.array([[each[0] for each in known]], dtype))

        return [fitted(self.texts, object), fitted(self.values, np.float32)]


def _read(
    table: pd.DataFrame, types: Sequence[ColumnType], spellings: Sequence[Mapping[str, str]] = ()
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The numbers of all columns as one matrix, and their texts."""
    numbers, texts, known = [], [], iter(spellings)
    for (_, cells), column_type in zip(table.items(), types, strict=True):
        numbers += numbers_of(cells, column_type)
        if column_type in ("text", "mixed"):
            texts.append(texts_of(cells, next(known, None)))
    return np.reshape(numbers, (len(numbers), len(table))).T, texts


def _without_ties(quantiles: np.ndarray) -> np.ndarray:
    """A rank would jump at a value that repeats, so that its rounding could change a prediction."""
    values, firsts, counts = np.unique(quantiles, return_index=True, return_counts=True)
    middles = firsts + counts / 2
    places = np.linspace(middles[0], middles[-1], len(quantiles))
    return np.asarray(np.interp(places, middles, values))


def _with_scores(ranks: QuantileTransformer, numbers: np.ndarray) -> np.ndarray:
    return np.hstack([ndtri(ranks.transform(numbers).clip(_TAIL, 1 - _TAIL)), numbers])


def _as_values(numbers: np.ndarray) -> list[np.ndarray]:
    """In 32 bits, so that 0.1 is the same category whichever width a later table has."""
    return list(
        np.where(np.isnan(numbers), _MISSING, numbers.clip(-1e30, 1e30).astype(np.float32)).T
    )


def _frequent_texts(column: np.ndarray) -> list[str]:
    counts = pd.Series(column, dtype=object).value_counts()
    return sorted(counts[counts >= _TEXT_REPEATS].index[:_MOST_TEXTS]) if len(counts) > 1 else []


def _frequent_values(column: np.ndarray, is_narrow: bool) -> list[float]:
    """Exact values can matter beyond their size, as a price or a code does."""
    counts = pd.Series(column).value_counts()
    kept = {float(_MISSING)} if len(counts) > 1 and _MISSING in counts.index else set()
    if is_narrow and len(counts) > 2:
        kept.update(counts[counts >= _VALUE_REPEATS].index[:_MOST_VALUES].tolist())
    return sorted(kept)
