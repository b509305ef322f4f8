"""Run and train many neural networks as one JAX computation."""

from abreast.mapping import Plan, chunked_multihead_map, explain, map, route, vmap
from abreast.training import Run, fit, isolate
from abreast.trees import Members, combine, partition, stack, unstack

__all__ = [
    "Members",
    "Plan",
    "Run",
    "chunked_multihead_map",
    "combine",
    "explain",
    "fit",
    "isolate",
    "map",
    "partition",
    "route",
    "stack",
    "unstack",
    "vmap",
]
