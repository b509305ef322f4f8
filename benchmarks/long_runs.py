"""Devices, checkpoints, early stopping, and very many members."""

import re
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn
from abreast.mapping import checked_options
from abreast.training._hyper import checked_optimizers
from abreast.training._setup import set_up
from benchmarks.timing import check, in_subprocess, show


def problem(members, width, examples):
    x = np.random.default_rng(0).standard_normal((examples, 32), np.float32)
    net = nn.Serial(nn.Dense(width), nn.Relu(), nn.Dense(1))
    keys = jax.random.split(jax.random.key(0), members)
    return ab.Members.create(lambda key: net.init(x, key), keys), loss, optax.adam(1e-3), x


def loss(model, x, key):
    return ((model(x)[:, 0] - x[:, 0]) ** 2).mean()


def compiled_epoch(mesh):
    members, loss, optimizer, x = problem(64, 128, 256)
    options, optimizers = (
        checked_options(None, None, "auto", mesh, False),
        checked_optimizers(optimizer, None),
    )
    (cohort,) = set_up(members, loss, optimizers, x, options, epochs=1, batch_size=64).cohorts
    return (
        jax.jit(cohort.train_map.__call__).lower(cohort.rows[:2], cohort.common(x, 0, 0)).compile()
    )


def has_collective(executable):
    return bool(
        re.search(
            "all-reduce|all-gather|all-to-all|collective-|reduce-scatter", executable.as_text()
        )
    )


def on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    spread, alone = (
        compiled_epoch(mesh) for mesh in (jax.sharding.Mesh(jax.devices("cpu"), "m"), None)
    )
    sizes = (
        m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
        for m in (spread.memory_analysis(), alone.memory_analysis())
    )
    return has_collective(spread), *sizes


def epoch_seconds(arguments, **settings):
    """The time between the ends of successive epochs."""
    ends = []
    ab.fit(
        *arguments, progress=False, callback=lambda _: ends.append(time.perf_counter()), **settings
    )
    return np.diff(ends)


def checkpoints():
    arguments, settings = problem(64, 256, 20_000), {"epochs": 5, "batch_size": 100}
    plain, saving = [], []
    for _ in range(2):
        plain.append(epoch_seconds(arguments, **settings).mean())
        with tempfile.TemporaryDirectory() as folder:
            saving.append(epoch_seconds(arguments, checkpoint=folder, **settings).mean())
    show("An epoch of 64 members", {"plain": min(plain), "with a checkpoint": min(saving)}, "s")
    check("with / without", min(saving) / min(plain), at_most=1.1)


def stopping():
    *arguments, x = problem(64, 256, 4000)
    arguments[2] = optax.adam
    rates = {"learning_rate": np.tile([1e-4, 0, 0, 0], 16)}  # a rate of 0 never improves
    times = epoch_seconds(
        (*arguments, x), epochs=12, batch_size=100, hyper=rates, validation=x[:100], patience=5
    )
    show("An epoch", {"64 members": times[:4].min(), "48 stopped": times[-4:].min()})
    check("after / before", times[-4:].min() / times[:4].min(), at_most=0.5)


def whole_fit(members):
    def resident(field):
        return 1024 * int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    started, before = time.perf_counter(), resident("VmRSS")
    ab.fit(*problem(members, 16, 256), epochs=20, batch_size=32, progress=False)
    return time.perf_counter() - started, resident("VmHWM") - before


def main():
    collective, spread, alone = in_subprocess(__name__, "on_four_devices")
    show("Bytes a device for an epoch", {"4 devices": spread, "1 device": alone}, "MiB")
    check("4 devices / 1", spread / alone, at_most=0.3)
    check("collectives", collective, at_most=0)
    checkpoints()
    stopping()
    few, many = (in_subprocess(__name__, "whole_fit", members) for members in (1000, 10_000))
    for i, (name, unit) in enumerate([("time", "s"), ("peak memory", "MiB")]):
        show(f"A whole fit, {name}", {"1,000 members": few[i], "10,000": many[i]}, unit)
        check("10,000 / 1,000", many[i] / few[i], at_most=11)
