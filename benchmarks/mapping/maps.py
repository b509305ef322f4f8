"""The planner beside `jax.vmap`, `lax.map` and the unrolled loop: value and gradient.

Set ABREAST_CHART to a path to draw the results there.
"""

import os

import jax
from jax import lax

import abreast as ab
from abreast import nn
from benchmarks import networks
from benchmarks.timing import check, compile_race, race, show

WORKLOADS = {
    "256 MLPs 64-32-32-10, batch 32": (256, networks.mlp((64, 32, 32, 10), 32)),
    "32 MLPs 64-256-256-1, batch 256": (32, networks.mlp((64, 256, 256, 1), 256)),
    "8 MLPs 512-1024-1024-10, batch 256": (8, networks.mlp((512, 1024, 1024, 10), 256)),
    "32 LSTMs of 64, 40 steps, batch 32": (32, networks.lstm(64, 32, 40)),
    "8 LSTMs of 64, 40 steps, batch 32": (8, networks.lstm(64, 32, 40)),
    "64 convnets, 16 channels, 16 images of 8x8": (64, networks.convnet(16, 16, 8)),
    "8 convnets, 32 channels, 16 images of 32x32": (8, networks.convnet(32, 16, 32)),
}


def contenders(members, network, transform=jax.value_and_grad, strategies=("auto",)):
    """The loop gets a list of separate members, so that it pays for no slicing or stacking."""
    shapes, input_shape, loss = network
    stacked, x = networks.random_arrays(shapes, members), networks.random_arrays(input_shape)

    def ours(strategy):
        return lambda p, x: ab.vmap(loss, (0, None), strategy=strategy)(p, x).sum()

    forms = {
        **{strategy: (ours(strategy), stacked) for strategy in strategies},
        "vmap": (lambda p, x: jax.vmap(loss, (0, None))(p, x).sum(), stacked),
        "lax.map": (lambda p, x: lax.map(lambda q: loss(q, x), p).sum(), stacked),
        "loop": (lambda p, x: sum(loss(q, x) for q in p), ab.unstack(stacked)),
    }
    return {name: (transform(fn), weights, x) for name, (fn, weights) in forms.items()}


def eager_call():
    x, net = networks.random_arrays((4, 8)), nn.Serial(nn.Dense(16), nn.Relu(), nn.Dense(2))
    members = ab.Members.create(
        lambda key: net.init(x, key), jax.random.split(jax.random.key(0), 8)
    )
    jitted = jax.jit(lambda members, x: members(x))
    times = race({"eager": lambda: members(x), "jitted": lambda: jitted(members, x)})
    show("members(x) for 8 tiny models", times)
    check("eager / jitted", times["eager"] / times["jitted"], at_most=10)


def main():
    eager_call()
    small = networks.mlp((64, 32, 32, 10), 32)
    _, times = compile_race({n: contenders(n, small)["auto"] for n in (16, 256)}, rounds=5)
    show("Trace and compile, by number of MLPs", times, "s")
    check("256 / 16", times[256] / times[16], at_most=1.5)

    panels = {"Run time": {}, "Compile time": {}}
    for title, (members, network) in WORKLOADS.items():
        rounds = 4 if title.startswith("64 convnets") else 1  # where compile time has a target
        runs, compile_times = compile_race(contenders(members, network), rounds)
        times = race(runs, rounds=30)
        panels["Run time"][title], panels["Compile time"][title] = times, compile_times
        show(title, times)
        show("  to compile", compile_times, "s")
        auto = times["auto"]
        if "convnets" not in title:
            fastest = min(times["vmap"], times["lax.map"])
            check("auto / the faster of vmap and lax.map", auto / fastest, at_most=1.1)
            check("auto / loop", auto / times["loop"], at_most=1.25)
            continue
        check("vmap / auto", times["vmap"] / auto, at_least=10)
        if members == 64:
            check(
                "compile, auto / loop", compile_times["auto"] / compile_times["loop"], at_most=1 / 3
            )
    if path := os.environ.get("ABREAST_CHART"):
        from benchmarks.mapping import chart  # it needs matplotlib

        chart.draw(panels, path)
