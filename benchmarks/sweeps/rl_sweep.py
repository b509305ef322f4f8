"""A sweep of PPO over 4 widths, 4 rates and 4 seeds, from process start, beside `jit(vmap)`."""

import compileall
import functools
import time

import jax
import numpy as np
from jax import lax

import abreast as ab
from benchmarks.timing import check, in_subprocess, show
from examples import ppo

WIDTHS, RATES, SEEDS = (16, 32, 64, 128), (3e-4, 1e-3, 3e-3, 1e-2), 4
UPDATES, ROUNDS = 100, 2
LEAST_RETURN = 300


def with_sweep():
    configs = [{"width": width, "learning_rate": rate} for width in WIDTHS for rate in RATES]
    settings = {"steps": UPDATES, "seeds": SEEDS, "monitor": "return", "progress": False}
    return float(np.nanmax(ab.sweep(ppo.make, ppo.step, configs, **settings).scores))


def by_hand():
    """Each width trains while the next one compiles."""

    def train(width, key, rate):
        step = functools.partial(ppo.step, learning_rate=rate)
        first_key, key = jax.random.split(key)
        return lax.scan(step, ppo.make(first_key, width=width), jax.random.split(key, UPDATES))

    keys = jax.random.split(jax.random.key(0), SEEDS)[np.tile(np.arange(SEEDS), len(RATES))]
    rates = np.repeat(np.float32(RATES), SEEDS)
    runs = [jax.jit(jax.vmap(functools.partial(train, width)))(keys, rates) for width in WIDTHS]
    last = np.array([history["return"] for _, history in runs])[..., -1]
    return float(last.reshape(-1, SEEDS).mean(1).max())


def timed(name):
    started = time.perf_counter()
    if (best := in_subprocess(__name__, name)) < LEAST_RETURN:
        raise RuntimeError(f"{name} reached only a return of {best:.0f}, so its time means nothing")
    return time.perf_counter() - started


def main():
    compileall.compile_dir(ab.__path__[0], quiet=1)  # as pip does for the others
    ours, theirs = np.min([[timed("with_sweep"), timed("by_hand")] for _ in range(ROUNDS)], axis=0)
    show(f"{UPDATES} updates of 64 PPO runs", {"sweep": ours, "by hand": theirs}, "s")
    check("by hand / sweep", theirs / ours, at_least=1.5)
