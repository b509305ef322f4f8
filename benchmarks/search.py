"""A wide cross-validated search, from process start, beside PyTorch; and what halving spares."""

import compileall
import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits

import abreast
from benchmarks import search_contenders
from benchmarks.sweep import in_processes
from benchmarks.timing import check, show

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
    check("PyTorch / ours", seconds["pytorch"] / seconds["abreast"], at_least=1.3)
    check("points of accuracy behind PyTorch", best["pytorch"] - best["abreast"], at_most=0.5)


def epochs_with(halving, x, y):
    """The seconds of all epochs, and the best accuracy."""
    ends = []
    found = search_contenders.search(
        search_contenders.draw_configs(HALVED_CONFIGS),
        x,
        y,
        epochs=HALVED_EPOCHS,
        folds=search_contenders.draw_folds(len(y))[:1],
        halving=halving,
        callback=lambda epoch: ends.append(time.perf_counter()),
    )
    # The first epoch waits for the compiler, so the second counts twice.
    return ends[-1] - ends[0] + ends[1] - ends[0], found.scores[found.ranking[0]]


def halving(x, y):
    turns = [[epochs_with(factor, x, y) for factor in (None, 3)] for _ in range(ROUNDS)]
    (whole, best), (halved, best_halved) = map(min, zip(*turns, strict=True))
    show(f"Epochs of {HALVED_CONFIGS} configs", {"all": whole, "halving=3": halved}, "s")
    print(f"  best accuracy {best:.2%}, and with halving {best_halved:.2%}")
    check("with / without", halved / whole, at_most=0.35)


def main():
    compileall.compile_dir(abreast.__path__[0], quiet=1)  # as pip does for the others
    images, y = load_digits(return_X_y=True)
    x = (images / 16).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := f"{folder}/digits.npz", x=x, y=y)
        wide(path)
    halving(x, y)
