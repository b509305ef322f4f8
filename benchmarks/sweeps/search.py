"""A wide cross-validated search, from process start, beside PyTorch; and what halving spares."""

import compileall
import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits

import abreast
from benchmarks.sweeps import search_contenders
from benchmarks.sweeps.sweep import in_processes
from benchmarks.timing import check, in_subprocess, show

ROUNDS = 2
HALVED_CONFIGS = HALVED_EPOCHS = 81


def wide(path):
    seconds, results = {"abreast": np.inf, "pytorch": np.inf}, {}
    for who in list(seconds) * ROUNDS:
        taken, results[who] = in_processes("search_contenders", who, [path])
        seconds[who] = min(seconds[who], taken)
    show(f"The wide search, {results['abreast'][0]['programs']} programs", seconds, "s")
    best = {who: 100 * max(part["accuracy"] for part in parts) for who, parts in results.items()}
    for who, parts in results.items():
        epochs = sum(part["epochs"] for part in parts)
        print(f"  {who}: {epochs} epochs of one network, best accuracy {best[who]:.2f}%")
    check("PyTorch / ours", seconds["pytorch"] / seconds["abreast"], at_least=1.8)
    check("points of accuracy behind PyTorch", best["pytorch"] - best["abreast"], at_most=0.5)


def search_with(halving, path):
    """The seconds of the whole call, and the best accuracy."""
    data, started = np.load(path), time.perf_counter()
    found = search_contenders.search(
        search_contenders.draw_configs(HALVED_CONFIGS),
        data["x"],
        data["y"],
        epochs=HALVED_EPOCHS,
        folds=search_contenders.draw_folds(len(data["y"]))[:1],
        halving=halving,
    )
    return time.perf_counter() - started, found.scores[found.ranking[0]]


def halving(path):
    turns = (in_subprocess(__name__, "search_with", factor, path) for factor in (None, 3))
    (whole, best), (halved, best_halved) = turns
    show(f"A search of {HALVED_CONFIGS} configs", {"all": whole, "halving=3": halved}, "s")
    print(f"  best accuracy {best:.2%}, and with halving {best_halved:.2%}")
    check("with / without", halved / whole, at_most=0.6)


def main():
    compileall.compile_dir(abreast.__path__[0], quiet=1)  # as pip does for the others
    images, y = load_digits(return_X_y=True)
    x = (images / 16).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/digits.npz", x=x, y=y)
        wide(path)
        halving(path)
