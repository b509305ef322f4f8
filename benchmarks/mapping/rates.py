"""Fits the planner's rates to this device: `python -m benchmarks.mapping.rates [workloads] [seed]`.

It times a spread of the candidates for random workloads, and prints the `Rates` under which the
predictions are closest. Each workload takes about 7 seconds.
"""

import dataclasses
import functools
import random
import sys
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

from abreast.mapping.describe import Input, Work, build_job, member_type
from abreast.mapping.plan._candidates import Candidates
from abreast.mapping.plan._prediction import Derivative, predict_seconds
from abreast.mapping.run import run_job
from abreast.programs import Profile, hardware_of, trace
from benchmarks.mapping.workloads import draw
from benchmarks.networks import random_arrays
from benchmarks.timing import compile_all, race

TIMED, HOPELESS = 10, 4
KEPT = {"operation", "overlap"}  # which these workloads cannot tell from noise


class Sample(NamedTuple):
    work: Profile
    derivative: Derivative
    seconds: dict  # by schedule


def job_of(workload):
    shapes, input_shape, loss = workload.network
    own, tree = jax.tree.flatten(random_arrays(shapes, workload.members))
    x = random_arrays(input_shape)
    types = [*(member_type(array, 0) for array in own), member_type(x)]
    program, _ = trace(lambda *arrays: [loss(tree.unflatten(arrays[:-1]), arrays[-1])], types)
    inputs = [*(Input(array, (0,)) for array in own), Input(x)]
    return build_job([Work(program, (workload.members,), inputs, [("stack",)])])


def measured(workload, hardware):
    job, (*own, x) = job_of(workload)
    candidates = Candidates(job.tasks[0], 0, hardware)
    best, *others = candidates.ranked(set(range(len(own) * workload.has_gradient)))
    others = [schedule for schedule in others if schedule.seconds < HOPELESS * best.seconds]
    chosen = [best, *random.Random(0).sample(others, min(TIMED - 1, len(others)))]

    def total(schedule, own, x):
        return run_job(job, [schedule], hardware.backend, *own, x)[0].sum()

    transform = jax.grad if workload.has_gradient else lambda f: f
    forms = {s: (transform(functools.partial(total, s)), own, x) for s in chosen}
    seconds = race(compile_all(forms), rounds=6, patience=0.25)
    return Sample(candidates.work, Derivative(workload.has_gradient), seconds)


def predictions(sample, hardware):
    predicted = [
        predict_seconds(sample.work, s, sample.derivative, hardware) for s in sample.seconds
    ]
    return np.array(predicted), np.array(list(sample.seconds.values()))


def fitted(samples, hardware):
    names = [name for name, rate in hardware.rates._asdict().items() if rate and name not in KEPT]

    def with_rates(logs):
        rates = hardware.rates._replace(**dict(zip(names, np.exp(logs).tolist(), strict=True)))
        return dataclasses.replace(hardware, rates=rates)

    def errors(logs):
        found, tried = [0.025 * (logs - start)], with_rates(logs)
        for predicted, seconds in (predictions(sample, tried) for sample in samples):
            # What counts is the order of a workload's candidates, and most that of its fastest.
            error, weights = (
                np.log(predicted / seconds),
                1 / (1 + 1.5 * np.log(seconds / min(seconds))),
            )
            common = np.average(error, weights=weights)
            found += [(error - common) * weights, [0.3 * common]]
        return np.concatenate(found)

    start = np.log([getattr(hardware.rates, name) for name in names])
    return with_rates(least_squares(errors, start, loss="soft_l1", f_scale=0.2, max_nfev=20).x)


def regret(samples, hardware):
    """The geometric mean of the chosen candidate's time over the fastest one's."""
    pairs = (predictions(sample, hardware) for sample in samples)
    return np.exp(np.mean([np.log(s[predicted.argmin()] / s.min()) for predicted, s in pairs]))


def main(count=88, seed=100):
    before = hardware_of()
    samples = [measured(workload, before) for workload in draw(seed, count)]
    after = fitted(samples, before)
    print(f"JAX {jax.__version__} on {before.kind}, with {before.cores} cores")
    print(*(f"    {name}={rate:.2g}," for name, rate in after.rates._asdict().items()), sep="\n")
    print(f"Chosen / fastest: {regret(samples, before):.2f} now, {regret(samples, after):.2f} so")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
