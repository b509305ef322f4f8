"""Runs the benchmarks: `make bench`, or `make bench ARGS="maps training"` for some."""

import argparse
import importlib
import os
import platform
import re
import sys
from pathlib import Path

import jax

from benchmarks import timing

CONTENTS = (Path(__file__).parent / "README.md").read_text()
SUITES = {name: area for area, name in re.findall(r"^\| \[\w+\]\((\w+)/(\w+)\.py", CONTENTS, re.M)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=", ".join(SUITES))
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device}", end=", ")
    print(f"{os.cpu_count()} cores")
    missed = []
    for suite in suites:
        importlib.import_module(f"benchmarks.{SUITES[suite]}.{suite}").main()
        missed += [f"  {suite}: {label}" for label in timing.MISSED]
        timing.MISSED.clear()
    if missed:
        sys.exit("\n".join(["These targets were missed:", *missed]))


if __name__ == "__main__":
    main()
