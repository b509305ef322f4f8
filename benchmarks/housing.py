"""examples/housing.py on the file that `HOUSING_CSV` names, beside histogram boosting and RealMLP.

RealMLP joins in if pytabkit is installed, here or in the interpreter that `REALMLP_PYTHON` names.
"""

import collections
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.timing import check, show
from examples import housing

SEEDS = range(3)
REALMLP_PYTHON = os.environ.get("REALMLP_PYTHON", sys.executable)
REALMLP = """
import sys, numpy as np, pytabkit
x, y, held_x, held_y, test_x, test_y = np.load(sys.argv[1]).values()
model = pytabkit.RealMLP_TD_Regressor(device="cpu", n_threads=2, random_state=int(sys.argv[2]))
model.fit(x, y, held_x, held_y)
print(np.sqrt(np.mean((model.predict(test_x) - test_y) ** 2)))
"""


def timed(*command):
    """The seconds of a whole process, and the last number that it prints."""
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return time.perf_counter() - started, float(done.stdout.split()[-1])


def boosting(training, validation, test, seed):
    started = time.perf_counter()
    model = HistGradientBoostingRegressor(
        max_iter=5000, early_stopping=True, n_iter_no_change=50, random_state=seed
    )
    model.fit(*training, X_val=validation[0], y_val=validation[1])
    return time.perf_counter() - started, housing.rmse(model.predict(test[0]), test)


def realmlp(parts, seed):
    medians = np.nanmedian(parts[0][0], axis=0)  # it takes no gaps
    arrays = [array for x, y in parts for array in (np.where(np.isnan(x), medians, x), y)]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/housing.npz", *arrays)
        return timed(REALMLP_PYTHON, "-c", REALMLP, path, seed)


def main():
    if not (path := os.environ.get("HOUSING_CSV")):
        print("Set HOUSING_CSV to the path of housing.csv; examples/housing.py names its source.")
        return
    probe = subprocess.run([REALMLP_PYTHON, "-c", "import pytabkit"], capture_output=True)
    x, y = housing.features_and_target(housing.read_table(path))
    results = collections.defaultdict(list)
    for seed in SEEDS:
        parts = [(x[rows], y[rows]) for rows in housing.split(len(y), seed)]
        results["abreast"].append(timed(sys.executable, housing.__file__, path, "--seed", seed))
        results["boosting"].append(boosting(*parts, seed))
        if probe.returncode == 0:
            results["realmlp"].append(realmlp(parts, seed))
    seconds, errors = ({n: np.mean(rows, 0)[i] for n, rows in results.items()} for i in range(2))
    show("Housing, the mean of three seeds", seconds, "s")
    for name, rows in results.items():
        each = ", ".join(f"{error:.4f}" for _, error in rows)
        print(f"  {name}: test RMSE {errors[name]:.4f} ({each})")
    check("RMSE / boosting's", errors["abreast"] / errors["boosting"], at_most=0.97)
    if "realmlp" in results:
        check("time / RealMLP's", seconds["abreast"] / seconds["realmlp"], at_most=1)
