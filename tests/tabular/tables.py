"""A table with every type of column, and estimators that have been fitted to it."""

import functools

import numpy as np
import pandas as pd

from abreast.tabular import TabularClassifier, TabularRegressor

QUICK = {"n_configs": 2, "cv": 2, "max_steps": 150, "random_state": 0}


def table(rows=400, seed=0):
    draw = np.random.default_rng(seed)

    def with_gaps(values, dtype):
        return pd.Series(values).astype(dtype).mask(draw.random(rows) < 0.1)

    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 366, rows), "D")
    return pd.DataFrame(
        {
            "size": draw.normal(size=rows),
            "count": with_gaps(draw.integers(0, 5, rows), "Int64"),
            "city": with_gaps(draw.choice(["Oslo", "Lima", "Köln"], rows), "string"),
            "grade": pd.Categorical(draw.choice([3, 1, 2], rows)),
            "member": with_gaps(draw.random(rows) < 0.5, "boolean"),
            "day": days,
            "wait": pd.to_timedelta(draw.integers(0, 1000, rows), "s"),
            "constant": 7,
            "empty": np.nan,
        }
    )


def target(x):
    """Each of four columns explains a good part of it."""
    in_lima, is_weekend = x.city.isin(["Lima"]), x.day.dt.day_of_week >= 5
    return (x["size"] + 2 * in_lima + 2 * is_weekend + 3 * x["count"].isna()).astype(float)


def labels(x):
    return pd.cut(target(x), [-np.inf, 0.5, 2.5, np.inf], labels=["low", "mid", "high"])


@functools.cache
def regressor():
    return TabularRegressor(**QUICK).fit(table(), target(table()))


@functools.cache
def classifier():
    return TabularClassifier(**QUICK).fit(table(), labels(table()))
