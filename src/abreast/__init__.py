"""Run and train many neural networks as one JAX computation."""

from abreast.mapping import Plan, explain, map, vmap
from abreast.training import Run, fit, isolate
from abreast.trees import Members, combine, partition, stack, unstack

__all__ = [
    "Members",
    "Plan",
    "Run",
    "combine",
    "explain",
    "fit",
    "isolate",
    "map",
    "partition",
    "stack",
    "unstack",
    "vmap",
]
