"""The estimators on six public tables, beside boosting, CatBoost and RealMLP.

`TABLES` names a folder that holds the files, at any depth; docs/benchmarks.md gives their sources.
CatBoost and pytabkit run in the interpreter that `TORCH_PYTHON` names, or else in this one.
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from abreast.tabular import TabularRegressor
from benchmarks.tables.table_contenders import TARGETS
from benchmarks.timing import TORCH_PYTHON, check, in_subprocess, peak_growth

SMALL = "credit", "phoneme", "abalone", "wine"
# The splits on which each contender runs. RealMLP takes minutes for one.
SEEDS = {
    "boosting": 3,
    "abreast": 3,
    "catboost": 3,
    "realmlp": 1,
    "catboost_bag": 1,
    "realmlp_bag": 1,
}


def fit(who, path, seed):
    """In a new process: the test error, the seconds of the fit, and those for one row."""
    python = sys.executable if who in ("abreast", "boosting") else TORCH_PYTHON
    command = [python, "-m", "benchmarks.tables.table_contenders", who, path, str(seed)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def accuracy(folder):
    ratios = collections.defaultdict(list)
    for name in TARGETS:
        path, results = next(Path(folder).rglob(f"{name}.csv")), {}
        for who, seeds in SEEDS.items():
            if name in SMALL or not who.endswith("bag"):
                results[who] = np.array([fit(who, path, seed) for seed in range(seeds)])
                errors, seconds, _ = results[who].T
                each = errors / results["boosting"][:seeds, 0]
                ratios[who].append(errors.mean() / results["boosting"][:seeds, 0].mean())
                print(
                    f"{name}, {who}: error {errors.mean():.4f}, {ratios[who][-1]:.3f} of", end=" "
                )
                print(f"boosting's {each.round(3)}, in {seconds.mean():.1f} s", flush=True)
        check(f"{name}, error / boosting's", ratios["abreast"][-1], at_most=1.02)
        slowest = results["abreast"][:, 1].max()
        check(f"{name}, seconds", slowest, at_most=25 if name == "credit" else 90)
        check(f"{name}, ms for one row", 1e3 * results["abreast"][:, 2].max(), at_most=20)
    means = {who: np.exp(np.mean(np.log(each))) for who, each in ratios.items()}
    print("Geometric means: " + ", ".join(f"{who} {mean:.3f}" for who, mean in means.items()))
    check("error / boosting's", means["abreast"], at_most=0.96)


def made_up(rows):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.standard_normal((rows, 10))).rename(columns=str)
    shops = generator.integers(0, 2000, rows)
    y = np.sin(2 * table["0"]) * table["1"] + np.cos(shops) + 0.3 * generator.standard_normal(rows)
    return table.assign(shop=np.char.add("shop ", shops.astype(str))), y


def limited(rows, limit):
    """The seconds of a fit with a `time_limit`."""
    (x, y), started = made_up(rows), time.perf_counter()
    TabularRegressor(n_configs=64, time_limit=limit, random_state=0).fit(x, y)
    return time.perf_counter() - started


def large():
    x, y = made_up(1_010_000)
    model, started = TabularRegressor(random_state=0), time.perf_counter()
    model.fit(x[10_000:], y[10_000:])
    seconds, error = time.perf_counter() - started, np.std(model.predict(x[:10_000]) - y[:10_000])
    print(f"A million rows: fit in {seconds:.0f} s, RMSE {error:.3f} where the noise is 0.3")
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := f"{folder}/model")
        growth, seconds = in_subprocess(__name__, "predicting", path)
    check(f"MB to predict them, in {seconds:.0f} s", growth / 1e6, at_most=500)


def predicting(path):
    """The bytes that it adds to a new process, compiling included, and the seconds."""
    model, x, started = TabularRegressor.load(path), made_up(1_000_000)[0], time.perf_counter()
    return peak_growth(lambda: model.predict(x)), time.perf_counter() - started


def main():
    for rows, limit in (20_000, 10), (20_000, 30), (500_000, 20):
        taken = in_subprocess(__name__, "limited", rows, limit)
        check(f"{rows:,} rows, seconds / a time limit of {limit}", taken / limit, at_most=1.2)
    large()
    if folder := os.environ.get("TABLES"):
        accuracy(folder)
    else:
        print(f"Set TABLES to a folder with a CSV file for each of {', '.join(TARGETS)}.")
