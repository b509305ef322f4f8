"""The sweep with `pack=False`, once for each figure, since each takes minutes."""

import tempfile

from benchmarks.sweep import CONFIGS, run, write_digits
from benchmarks.timing import show


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_digits(path := f"{folder}/digits.npz")
        for label, epochs, seed, cache in [
            (f"{CONFIGS} configs, 20 epochs", 20, 0, f"{folder}/cache"),
            ("Draw 1, 20 epochs, warm", 20, 1, f"{folder}/cache"),
            (f"{CONFIGS} configs, 100 epochs", 100, 0, None),
        ]:
            taken, _ = run(path, "unpacked", epochs, seed, cache=cache)
            show(label, {"unpacked": taken}, "s")
