"""Timing on a noisy machine: contenders take turns, and each keeps its best time."""

import contextlib
import functools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax

MIB = 2**20
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)
MISSED = []  # the label of each target that this process has missed


def seconds(fn):
    started = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - started


def race(contenders, rounds=15, patience=3.0):
    """The best seconds of each function. One that has used `patience` seconds sits out."""
    times, names, shuffler = {name: [] for name in contenders}, list(contenders), random.Random(0)
    for round_number in range(rounds):
        shuffler.shuffle(names)  # a turn is slower after some rivals than after others
        for name in names:
            if round_number < 2 or sum(times[name]) < patience:
                turn = [seconds(contenders[name])]
                # A short one goes on until the caches and threads are its own and not a rival's.
                while turn[0] < 0.1 and (len(turn) < 2 or sum(turn) < 0.02):
                    turn.append(seconds(contenders[name]))
                times[name] += turn
    return {name: min(values) for name, values in times.items()}


def resuming(run, epochs):
    """A contender that takes a `Run` a further `epochs` at each call, with nothing left to compile.

    What `resume` spends on starting and on handing back the members counts in its time.
    """

    def advance():
        nonlocal run
        run = run.resume(epochs)
        if run.failed or run.stopped:
            raise RuntimeError("Some members dropped out, so the run's time means nothing.")
        return run.members

    jax.block_until_ready(advance())
    return advance


def compiled(fn, *args):
    """`fn` ready to run on `args`, and the seconds that tracing and compiling took from cold."""
    jax.clear_caches()
    started = time.perf_counter()
    executable = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
    return functools.partial(executable, *args), time.perf_counter() - started


def compile_race(contenders, rounds=3):
    """Takes `name: (fn, *args)`; gives the runnable functions and their best compile times."""
    runs, best = {}, {}
    for _ in range(rounds):
        for name, (fn, *args) in contenders.items():
            runs[name], taken = compiled(fn, *args)
            best[name] = min(taken, best.get(name, taken))
    return runs, best


def compile_all(contenders):
    """As `compile_race`, side by side and with no times."""
    with ThreadPoolExecutor() as pool:
        started = {
            name: (pool.submit(jax.jit(fn).lower(*args).compile), args)
            for name, (fn, *args) in contenders.items()
        }
    return {name: functools.partial(job.result(), *args) for name, (job, args) in started.items()}


@contextlib.contextmanager
def tuning_afresh():
    """Hides the times that earlier runs have left on disk."""
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, ABREAST_CACHE_DIR=empty),
    ):
        yield


def scratch(fn, *args):
    """The compiler's scratch in bytes, with the CPU fusions that would hide some switched off."""
    hidden = {"xla_cpu_experimental_ynn_fusion_type": ""}
    return jax.jit(fn).lower(*args).compile(hidden).memory_analysis().temp_size_in_bytes


def peak_growth(fn):
    """The most bytes of resident memory that `fn` adds to the process. It needs Linux."""

    def resident(field):
        return 1024 * int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets earlier peaks
    before = resident("VmRSS")
    jax.block_until_ready(fn())
    return resident("VmHWM") - before


def in_subprocess(module, function, *args):
    """Calls a function in a new process, so that no cache is warm, and returns its result."""
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{args!r})))"
    env = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false"
    }  # this process holds most of a GPU
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True, env=env)
    return json.loads(done.stdout.splitlines()[-1])


def show(title, times, unit="ms"):
    scale = {"ms": 1e3, "s": 1, "MiB": 1 / MIB}[unit]
    print(f"{title} ({unit}): " + ", ".join(f"{k} {v * scale:.4g}" for k, v in times.items()))


def check(label, ratio, *, at_most=None, at_least=None):
    met = ratio <= at_most if at_least is None else ratio >= at_least
    target = f"<= {at_most:.3g}" if at_least is None else f">= {at_least:.3g}"
    print(f"  {label}: {ratio:.2f} (target {target}) {'ok' if met else 'MISSED'}", flush=True)
    if not met:
        MISSED.append(label)
