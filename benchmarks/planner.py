"""The planner on random workloads. Set ABREAST_SEED to draw another set."""

import collections
import os
import statistics

import jax

from benchmarks.maps import contenders
from benchmarks.timing import check, compile_race, race, show
from benchmarks.workloads import draw

SEED, COUNT = 10, 32
MOST_UNROLLED = 16  # more members than this take too long to compile as a loop


def main():
    speedups, worst = collections.defaultdict(list), 0
    for work in draw(int(os.environ.get("ABREAST_SEED", SEED)), COUNT):
        forms = contenders(
            work.members, work.network, jax.grad if work.has_gradient else lambda f: f
        )
        if work.members > MOST_UNROLLED:
            del forms["loop"]
        times = race(compile_race(forms, rounds=1)[0], rounds=25, patience=0.7)
        ratio = times["auto"] / min(times["vmap"], times["lax.map"])
        show(f"{ratio:.2f} {work.family}: {work.title}", times)
        speedups[work.family].append(times["vmap"] / times["auto"])
        worst = max(worst, ratio)
    for family, values in speedups.items():
        print(f"  {family}, vmap / auto, geometric mean: {statistics.geometric_mean(values):.2f}")
    check("worst, auto / the faster of vmap and lax.map", worst, at_most=1.25)
    overall = statistics.geometric_mean(x for values in speedups.values() for x in values)
    check("vmap / auto, geometric mean", overall, at_least=1.5)
