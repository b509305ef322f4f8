"""Devices, checkpoints, early stopping, and very many members."""

import re
import tempfile
import time

import jax
import numpy as np
import optax
from jax.extend.backend import get_backend

import abreast as ab
from abreast import nn
from benchmarks.timing import check, in_subprocess, peak_growth, show


def problem(members, width, examples):
    x = np.random.default_rng(0).standard_normal((examples, 32), np.float32)
    net = nn.Serial(nn.Dense(width), nn.Relu(), nn.Dense(1))
    keys = jax.random.split(jax.random.key(0), members)
    return ab.Members.create(lambda key: net.init(x, key), keys), loss, optax.adam(1e-3), x


def loss(model, x, key):
    return ((model(x)[:, 0] - x[:, 0]) ** 2).mean()


def training_programs(mesh):
    """The executables with a matrix product that a fit on `mesh` compiles, as XLA lists them."""
    arguments, backend, found = problem(64, 128, 256), get_backend("cpu"), []
    older = backend.live_executables()

    def look(_):  # while the fit still holds its programs
        found.extend(p for p in backend.live_executables() if p not in older and " dot(" in text(p))

    with jax.default_device(backend.devices()[0]):
        ab.fit(*arguments, epochs=1, batch_size=64, mesh=mesh, callback=look, progress=False)
    if not found:
        raise RuntimeError("The fit compiled no program with a matrix product.")
    return found


def text(program):
    return "".join(module.to_string() for module in program.hlo_modules())


def has_collective(programs):
    pattern = "all-reduce|all-gather|all-to-all|collective-|reduce-scatter"
    return any(re.search(pattern, text(program)) for program in programs)


def bytes_a_device(program):
    m = program.get_compiled_memory_stats()
    total = m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes
    return total - m.alias_size_in_bytes


def on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    # A mesh of one device, since with none a program may take only some of the members at a time.
    spread, alone = (
        training_programs(jax.sharding.Mesh(jax.devices("cpu")[:count], "m")) for count in (4, 1)
    )
    return has_collective(spread), *(max(map(bytes_a_device, p)) for p in (spread, alone))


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
    started = time.perf_counter()
    growth = peak_growth(
        lambda: ab.fit(*problem(members, 16, 256), epochs=20, batch_size=32, progress=False).members
    )
    return time.perf_counter() - started, growth


def late_epochs():
    *arguments, x = problem(16, 16, 64)
    times = epoch_seconds((*arguments, x), epochs=5100, validation=x, patience=5100)
    return np.median(times[:200]), np.median(times[-200:])


def wide_search():
    def make(key):
        return {"w": jax.random.normal(key, (4,))}

    def squared_error(member, x, key):
        return ((x @ member["w"] - x[:, 0]) ** 2).mean()

    def search():
        x = np.random.default_rng(0).standard_normal((10_000_000, 4), np.float32)
        configs = [{"learning_rate": rate} for rate in np.geomspace(1e-3, 1e-1, 48).tolist()]
        settings = {"epochs": 1, "steps_per_epoch": 100, "batch_size": 1024, "progress": False}
        return ab.search(make, squared_error, optax.adam, x, configs, folds=5, **settings).scores

    return peak_growth(search)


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
    first, last = late_epochs()
    show("An epoch of 16 small members", {"around the 100th": first, "the 5,000th": last})
    check("the later / the earlier", last / first, at_most=1.1)
    peak = in_subprocess(__name__, "wide_search")
    show("48 configs on 5 folds of 10 million rows", {"peak growth": peak}, "MiB")
    check("GB", peak / 1e9, at_most=4)
