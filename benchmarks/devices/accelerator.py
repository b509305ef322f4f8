"""One report on this device: results beside a loop's, and times beside hand-written forms.

It downloads nothing, and takes under 9 minutes. On a CPU its workloads are small.
"""

import contextlib
import importlib.util
import io
import os
import platform
import sys
import threading
import time
import traceback
from pathlib import Path

import jax
import numpy as np

import abreast as ab
from abreast.programs import hardware_of
from benchmarks.devices import accelerator_checks
from benchmarks.mapping import maps, routing
from benchmarks.networks import convnet, lstm, mlp, random_arrays, transformer
from benchmarks.timing import compile_all, race, show, tuning_afresh
from benchmarks.training import epochs

REPORT = Path("abreast-report.txt")
LAST_START, DEADLINE = 7.5 * 60, 8.75 * 60  # seconds


def checked(name):
    check, tolerance = accelerator_checks.CHECKS[name]
    with jax.default_matmul_precision("highest"):  # a GPU would round products to 10 bits
        expect(accelerator_checks.error_between(*check()), tolerance, "it")


def expect(error, tolerance, who):
    if not error <= tolerance:
        raise AssertionError(f"WRONG: {who} differs from the loop by {error:.1e}")
    print(f"{who} is within {error:.1e} of the loop")


def map_race(members, network):
    forms = maps.contenders(members, network, strategies=["auto", "tune"])
    del forms["loop"]
    print(f"auto: {ab.explain(*forms['auto'])[0].reason}\n{ab.explain(*forms['tune'])}")
    runs = compile_all(forms)
    show("value and gradient", race(runs, rounds=6, patience=0.3))
    for name in ("auto", "tune"):  # with products rounded as the device does by default
        expect(accelerator_checks.error_between(runs[name](), runs["lax.map"]()), 5e-2, name)


def beside_pytorch(members, widths, batch):
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("This PyTorch cannot use the device.")
        return
    torch.set_float32_matmul_precision("high")  # as JAX has it
    fn, *args = maps.contenders(members, mlp(widths, batch))["auto"]
    weights, x = jax.tree.map(lambda a: torch.tensor(np.asarray(a), device=device), args)

    def theirs():
        y, leaves = x, [w.requires_grad_() for w in jax.tree.leaves(weights)]
        for i, (w, b) in enumerate(weights):
            y = (y.relu() if i else y) @ w + b[:, None]
        return torch.autograd.grad(y.square().mean((1, 2)).sum(), leaves)[0].flatten()[0].item()

    show("gradient", race({**compile_all({"auto": (fn, *args)}), "PyTorch": theirs}, rounds=6))


def pack_race(kinds, batch):
    made = [mlp((64, 32 + 4 * kind, 32 + 4 * kind, 10), batch) for kind in range(kinds)]
    nets, loss = [random_arrays(shapes) for shapes, _, _ in made], made[0][2]
    x = random_arrays((batch, 64))
    forms = {
        "packed": lambda nets: ab.map(lambda net: loss(net, x), nets).sum(),
        "loop": lambda nets: sum(loss(net, x) for net in nets),
    }
    print(ab.explain(forms["packed"], nets))
    runs, compiling = {}, {}
    for name, fn in forms.items():
        start = time.perf_counter()
        runs |= compile_all({name: (jax.grad(fn), nets)})
        compiling[name] = time.perf_counter() - start
    show("gradient", race(runs, rounds=6, patience=0.3))
    show("to compile", compiling, "s")


def timed_parts(is_small):
    """The most telling come first."""

    def size(small, large):
        return small if is_small else large

    def fit_race(*row):
        show("an epoch", epochs.epoch_race(*row, patience=size(0.1, 2)))

    def route_race(*sizes):
        show("value and gradient", routing.routing_race(*sizes, patience=0.3))

    width, many = size(16, 2048), size(4, 256)
    yield "small MLPs", map_race, many, mlp((64, 32, 32, 10), 32)
    yield "small convnets", map_race, size(2, 64), convnet(size(4, 16), size(2, 16), 8)
    yield "a fit of MLPs", fit_race, many, mlp([64, 128, 10], 64, dropout=0.1), size(2, 21)
    yield "routing", route_race, size(4, 32), size(8, 512), size(64, 32768)
    yield "a pack", pack_race, size(3, 8), size(8, 256)
    if not is_small:
        yield "large convnets", map_race, 16, convnet(64, 128, 32)
        yield "large MLPs", map_race, 8, mlp((1024, width, width, 10), 2048)
        yield "LSTMs", map_race, 32, lstm(64, 32, 40)
        yield "transformer blocks", map_race, 16, transformer(256, 32, 128)
        yield "a fit of transformer blocks", fit_race, 16, transformer(64, 32, 16), 6
    if importlib.util.find_spec("torch"):  # last, since it loads CUDA libraries of its own
        yield "MLPs beside PyTorch", beside_pytorch, many, (64, 128, 128, 10), size(8, 128)


def attempt(part, *args):
    """What it printed, and whether it came to its end."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            part(*args)
        except Exception:  # the report is most needed when something breaks
            return printed.getvalue() + traceback.format_exc(limit=-4), False
    return printed.getvalue(), True


def write(text):
    print(text, file=sys.__stdout__, flush=True)
    with REPORT.open("a") as report:
        print(text, file=report)


def give_up():
    write(f"\nTime ran out in that part. Please attach {REPORT.resolve()} to an issue.")
    os._exit(1)  # a compile cannot be interrupted


def main():
    start, hardware, failed = time.perf_counter(), hardware_of(), []
    watchdog = threading.Timer(DEADLINE, give_up)
    watchdog.daemon = True
    watchdog.start()
    REPORT.write_text("")
    write(f"abreast {ab.__version__}, JAX {jax.__version__}, Python {platform.python_version()}")
    write(f"{jax.device_count()} x {hardware}\n{jax.devices()[0].client.platform_version}")
    checks = [(f"check of {name}", checked, name) for name in accelerator_checks.CHECKS]
    with tuning_afresh():
        for title, *part in [*checks, *timed_parts(hardware.is_cpu)]:
            if (elapsed := time.perf_counter() - start) > LAST_START:
                write(f"\nLEFT OUT for lack of time: {title}")
                continue
            write(f"\n== {title}, at {elapsed:.0f} s")
            text, is_whole = attempt(*part)
            write(text.rstrip())
            failed += [] if is_whole else [title]
    watchdog.cancel()
    write(f"\nFAILED: {', '.join(failed)}" if failed else "\nNothing that ran has failed.")
    if hardware.is_cpu:
        write('JAX found NO ACCELERATOR. For an NVIDIA card, run: pip install "jax[cuda13]"')
    else:
        print(f"If something is wrong or slow, attach {REPORT.resolve()} to an issue.")
    if failed:
        sys.exit(1)
