"""From process start to a trained ensemble, beside other libraries."""

import compileall
import importlib.util
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from sklearn.datasets import load_digits

import abreast
from benchmarks.networks import random_arrays
from benchmarks.timing import TORCH_PYTHON, check, race, show
from benchmarks.training.contenders import BATCH, CHANNELS, EPOCHS, HIDDEN, MEMBERS

EXAMPLES = 21 * BATCH
PATIENCE_SECONDS = 45  # a contender that takes longer is stopped, and shown as inf
GAINS_OVER_TORCH = {"mlp": 2, "convnet": 1.4}
# For one example: two flops a product, forwards, for the weights, and for all inputs but the first.
FLOPS = {
    "mlp": 4 * 64 * HIDDEN + 6 * HIDDEN * 10,
    "convnet": 64 * CHANNELS * (4 * 9 + 6 * 9 * CHANNELS + 6 * 10),
}


def run(who, kind, path):
    python = TORCH_PYTHON if who == "torch_func" else sys.executable
    command, started = (
        [python, "-m", "benchmarks.training.contenders", who, kind, path],
        time.perf_counter(),
    )
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return np.inf
    if (accuracy := float(done.stdout)) < 0.95:
        raise RuntimeError(f"{who} reached only {accuracy:.1%}, so its time means nothing")
    return time.perf_counter() - started


def matmul_rate():
    a, product = random_arrays((2048, 2048)), jax.jit(lambda a: a @ a)
    return 2 * 2048**3 / race({"matmul": lambda: product(a)})["matmul"]


def main():
    # pip did this for the other libraries, but does not for an editable install.
    compileall.compile_dir(abreast.__path__[0], quiet=1)
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [EXAMPLES])
    images, rate = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1), matmul_rate()
    has_torch = sys.executable != TORCH_PYTHON or importlib.util.find_spec("torch") is not None
    rivals = ["equinox", "nnx", "one_at_a_time", *["torch_func"] * has_torch]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/digits.npz"
        np.savez(
            path, x=images[train], y=labels[train], held_out=images[test], answers=labels[test]
        )
        for kind, members in MEMBERS.items():
            times = {who: run(who, kind, path) for who in ["abreast", *rivals]}
            judged = {"abreast", "torch_func", min(rivals, key=times.get)}
            for who in sorted(judged & times.keys()):
                times[who] = min(times[who], run(who, kind, path))
            show(f"{members} {kind}s, {EPOCHS} epochs", times, "s")
            check(
                "ours / the best other", times["abreast"] / min(map(times.get, rivals)), at_most=1
            )
            if "torch_func" in times:
                gain = times["torch_func"] / times["abreast"]
                check("torch.func / ours", gain, at_least=GAINS_OVER_TORCH[kind])
            else:
                print("  torch.func / ours: not measured, since PyTorch is not installed")
            share = FLOPS[kind] * members * EPOCHS * EXAMPLES / times["abreast"] / rate
            print(f"  {share:.0%} of the matmul rate, {rate / 1e9:.0f} GFLOP/s, start-up included")
