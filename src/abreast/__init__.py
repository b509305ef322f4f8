"""Run and train many neural networks as one JAX computation."""

from abreast import interop, models, nn
from abreast._pickles import _pickled_class, _pickled_object, register_pickled_names
from abreast.mapping import Members, Plan, chunked_multihead_map, explain, map, route, vmap
from abreast.nn.core import fast_eval_shape
from abreast.programs import clear_caches
from abreast.searching import Blend, Search, search, sweep
from abreast.storage import load, save
from abreast.training import Epoch, Run, fit, isolate, iterate
from abreast.trees import combine, partition, stack, unstack

__version__ = "0.3.0"

register_pickled_names()

__all__ = [
    "Blend",
    "Epoch",
    "Members",
    "Plan",
    "Run",
    "Search",
    "chunked_multihead_map",
    "clear_caches",
    "combine",
    "explain",
    "fast_eval_shape",
    "fit",
    "interop",
    "isolate",
    "iterate",
    "load",
    "map",
    "models",
    "nn",
    "partition",
    "route",
    "save",
    "search",
    "stack",
    "sweep",
    "unstack",
    "vmap",
]
