"""The planner on random workloads. ABREAST_SEEDS, such as "1 2", draws other sets."""

import collections
import os
import statistics

import jax

import abreast as ab
from benchmarks.mapping.maps import contenders
from benchmarks.mapping.workloads import draw
from benchmarks.timing import check, compile_all, race, show, tuning_afresh

SEEDS, COUNT = "1 2 3", 30
MOST_UNROLLED = 16  # more members than this take too long to compile as a loop
TARGETS = {"auto": 1.25, "tune": 1.1}


def timed(work):
    transform = jax.grad if work.has_gradient else lambda f: f
    forms = contenders(work.members, work.network, transform, strategies=TARGETS)
    if work.members > MOST_UNROLLED:
        del forms["loop"]
    plans = {name: ab.explain(*forms[name])[0] for name in TARGETS}
    return race(compile_all(forms), rounds=25, patience=0.5), plans


def one_set(seed):
    ratios, speedups = collections.defaultdict(list), collections.defaultdict(list)
    for work in draw(seed, COUNT):
        times, plans = timed(work)
        best = min(time for name, time in times.items() if name not in TARGETS)
        show(f"{work.family}: {work.title}", times)
        for name, plan in plans.items():
            ratios[name].append(times[name] / best)
            print(f"  {name} {ratios[name][-1]:.2f}, {plan.reason}", flush=True)
        speedups[work.family].append(times["vmap"] / times["auto"])
    print(f"Seed {seed}, beside the best of vmap, lax.map and the loop")
    for name, target in TARGETS.items():
        above, mean = sum(r > target for r in ratios[name]), statistics.geometric_mean(ratios[name])
        print(f"  {name}: geometric mean {mean:.2f}; {above} of {COUNT} are above {target}")
        check(f"{name}, worst", max(ratios[name]), at_most=target)
    for family, values in speedups.items():
        print(f"  {family}, vmap / auto, geometric mean: {statistics.geometric_mean(values):.2f}")
    overall = statistics.geometric_mean(x for values in speedups.values() for x in values)
    check("vmap / auto, geometric mean", overall, at_least=1.5)


def main():
    with tuning_afresh():
        for seed in os.environ.get("ABREAST_SEEDS", SEEDS).split():
            one_set(int(seed))
