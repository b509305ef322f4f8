"""The sweep with `pack=False`. Each config compiles apart, so a few show the cost of all."""

import tempfile

from benchmarks.sweeps.sweep import run, write_digits
from benchmarks.timing import show

CONFIGS = 16


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_digits(path := f"{folder}/digits.npz")
        for label, epochs, seed, cache in [
            ("100 epochs", 100, 0, None),
            ("20 epochs", 20, 0, f"{folder}/cache"),
            ("draw 1, 20 epochs, warm", 20, 1, f"{folder}/cache"),
        ]:
            taken, _ = run(path, "unpacked", epochs, seed, CONFIGS, cache)
            show(f"{CONFIGS} configs, {label}", {"unpacked": taken, "each": taken / CONFIGS}, "s")
