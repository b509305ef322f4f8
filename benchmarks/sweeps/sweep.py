"""A sweep over depth, width, dropout, rate and decay, from process start, beside PyTorch.

PyTorch runs in the interpreter that `TORCH_PYTHON` names, or else in this one.
"""

import compileall
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from sklearn.datasets import load_digits

import abreast
from abreast import nn
from benchmarks.timing import TORCH_PYTHON, check, seconds, show

CONFIGS, EXAMPLES = 64, 1437
HIGHEST_LOSS = 0.15


def write_digits(path):
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [EXAMPLES])
    images = (images / 16).astype(np.float32)
    np.savez(path, x=images[train], y=labels[train], held_out=images[test], answers=labels[test])


def in_processes(module, who, arguments, settings=None):
    """The seconds until a contender's last process ends, and what each one printed."""
    python, names = sys.executable, [who]
    if who == "pytorch":
        python, names = TORCH_PYTHON, ["pytorch_0", "pytorch_1"]
    command = [python, "-m", f"benchmarks.sweeps.{module}"]
    env, started = os.environ | (settings or {}), time.perf_counter()
    processes = [
        subprocess.Popen([*command, name, *map(str, arguments)], stdout=subprocess.PIPE, env=env)
        for name in names
    ]
    results = [json.loads(process.communicate()[0]) for process in processes]
    return time.perf_counter() - started, results


def run(path, who, epochs, seed=0, configs=CONFIGS, cache=None):
    """The seconds that it takes, and the programs that it compiled."""
    settings = cache and {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    taken, results = in_processes("sweep_contenders", who, [path, configs, seed, epochs], settings)
    if (loss := min(result["loss"] for result in results)) > HIGHEST_LOSS:
        raise RuntimeError(f"{who} reached only a loss of {loss:.3f}, so its time means nothing")
    return taken, results[0].get("programs")


def in_turns(label, ours, theirs, rounds):
    """The best seconds of each, and our programs."""
    turns = [(ours(), theirs()) for _ in range(rounds)]
    (our_seconds, programs), (their_seconds, _) = map(min, zip(*turns, strict=True))
    show(f"{label}, {programs} programs", {"abreast": our_seconds, "pytorch": their_seconds}, "s")
    return our_seconds, their_seconds, programs


def cold(path, epochs, rounds):
    turns = (functools.partial(run, path, who, epochs) for who in ("abreast", "pytorch"))
    return in_turns(f"{CONFIGS} configs, {epochs} epochs", *turns, rounds)


def warm(path):
    """One sweep fills the cache, and the next draws other configs for a copy of that."""

    def from_a_copy():
        with tempfile.TemporaryDirectory() as cache:
            shutil.copytree(filled, cache, dirs_exist_ok=True)
            return run(path, "abreast", 20, seed=1, cache=cache)

    with tempfile.TemporaryDirectory() as filled:
        run(path, "abreast", 20, cache=filled)
        theirs = functools.partial(run, path, "pytorch", 20, seed=1)
        in_turns("Another draw, 20 epochs, warm", from_a_copy, theirs, rounds=2)


def new_shapes():
    def create(width):
        layers = nn.Dense(width), nn.Relu(), nn.Dense(width), nn.Relu(), nn.Dense(10)
        return jax.tree.leaves(nn.Serial(*layers).init(np.zeros((1, 64), np.float32), width))

    create(16)
    taken = [seconds(functools.partial(create, width)) for width in range(17, 257, 8)]
    check("`init` of a new shape, the median, in ms", 1e3 * np.median(taken), at_most=60)


def main():
    compileall.compile_dir(abreast.__path__[0], quiet=1)  # as pip does for the others
    with tempfile.TemporaryDirectory() as folder:
        write_digits(path := f"{folder}/digits.npz")
        ours, theirs, _ = cold(path, 100, rounds=2)
        check("PyTorch / ours", theirs / ours, at_least=1.7)
        ours, theirs, few = cold(path, 20, rounds=3)
        check("PyTorch / ours", theirs / ours, at_least=1.15)
        warm(path)
        taken, many = run(path, "abreast", 20, configs=4 * CONFIGS)
        show(f"{4 * CONFIGS} configs, 20 epochs, {many} programs", {"abreast": taken}, "s")
        check(f"programs, to those of {CONFIGS}", many / few, at_most=1.5)
    new_shapes()
