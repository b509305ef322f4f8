"""Maps on a GPU or TPU: the planner beside `jax.vmap` and `lax.map`, value and gradient.

The contenders compile side by side, since an accelerator's compiler spends seconds on each.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import maps, networks
from benchmarks.timing import check, race, show

WORKLOADS = {
    **maps.WORKLOADS,
    "8 MLPs 1024-4096-4096-10, batch 4096": (8, networks.mlp((1024, 4096, 4096, 10), 4096)),
    "16 convnets, 64 channels, 128 images of 32x32": (16, networks.convnet(64, 128, 32)),
    "4 convnets, 256 channels, 128 images of 16x16": (4, networks.convnet(256, 128, 16)),
}


def main():
    if jax.default_backend() == "cpu":
        return
    with ThreadPoolExecutor() as pool:
        compiling = {}
        for title, (members, network) in WORKLOADS.items():
            forms = maps.contenders(members, network)
            del forms["loop"]
            compiling[title] = {
                name: (pool.submit(jax.jit(fn).lower(*args).compile), args)
                for name, (fn, *args) in forms.items()
            }
    for title, forms in compiling.items():
        runs = {name: functools.partial(job.result(), *args) for name, (job, args) in forms.items()}
        times = race(runs, rounds=6, patience=0.3)
        show(title, times)
        fastest = min(times["vmap"], times["lax.map"])
        check("auto / the faster of vmap and lax.map", times["auto"] / fastest, at_most=1.1)
