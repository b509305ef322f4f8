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
from benchmarks.timing import check, seconds, show

CONFIGS, EXAMPLES, ROUNDS = 64, 1437, 2
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)
HIGHEST_LOSS = 0.15


def write_digits(path):
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [EXAMPLES])
    images = (images / 16).astype(np.float32)
    np.savez(path, x=images[train], y=labels[train], held_out=images[test], answers=labels[test])


def run(path, who, epochs, seed=0, configs=CONFIGS, cache=None):
    """The seconds until its last process ends, and the programs that the first compiled."""
    python, names = sys.executable, [who]
    if who == "pytorch":
        python, names = TORCH_PYTHON, ["pytorch_0", "pytorch_1"]
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    env, started = os.environ | (settings if cache else {}), time.perf_counter()
    command = [python, "-m", "benchmarks.sweep_contenders"]
    arguments = [path, str(configs), str(seed), str(epochs)]
    processes = [
        subprocess.Popen([*command, name, *arguments], stdout=subprocess.PIPE, env=env)
        for name in names
    ]
    results = [json.loads(process.communicate()[0]) for process in processes]
    taken = time.perf_counter() - started
    if (loss := min(result["loss"] for result in results)) > HIGHEST_LOSS:
        raise RuntimeError(f"{who} reached only a loss of {loss:.3f}, so its time means nothing")
    return taken, results[0].get("programs")


def in_turns(contenders):
    turns = [{who: fn()[0] for who, fn in contenders.items()} for _ in range(ROUNDS)]
    return {who: min(turn[who] for turn in turns) for who in contenders}


def cold(path, epochs):
    names = "abreast", "pytorch"
    times = in_turns({who: functools.partial(run, path, who, epochs) for who in names})
    times["unpacked"], _ = run(path, "unpacked", epochs)
    show(f"{CONFIGS} configs, {epochs} epochs", times, "s")
    return times


def warm(path, who, seeds):
    """After one sweep has filled the cache, each of `seeds` draws other configs."""
    with tempfile.TemporaryDirectory() as first:
        run(path, who, 20, cache=first)
        for seed in seeds:
            with tempfile.TemporaryDirectory() as cache:
                shutil.copytree(first, cache, dirs_exist_ok=True)
                yield run(path, who, 20, seed, cache=cache)[0]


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
        times = cold(path, 100)
        check("PyTorch / ours", times["pytorch"] / times["abreast"], at_least=1.7)
        times = cold(path, 20)
        check("ours / PyTorch", times["abreast"] / times["pytorch"], at_most=1.2)
        for seed, ours in enumerate(warm(path, "abreast", [1, 2, 3]), 1):
            times = {"abreast": ours, "pytorch": run(path, "pytorch", 20, seed)[0]}
            show(f"Draw {seed}, 20 epochs, with a warm cache", times, "s")
            check("PyTorch / ours", times["pytorch"] / ours, at_least=1.5)
        show("Draw 1 likewise", {"unpacked": min(warm(path, "unpacked", [1]))}, "s")
        few, many = (run(path, "abreast", 20, configs=n)[1] for n in (CONFIGS, 4 * CONFIGS))
        print(f"Programs for {CONFIGS} and {4 * CONFIGS} configs: {few} and {many}")
        check("their ratio", many / few, at_most=1.5)
    new_shapes()
