"""Keeps the pickles of release 0.1.0 readable. A pickle names the file that each class was in."""

import sys
from types import ModuleType

from abreast import nn
from abreast.mapping import Members, Plan, Plans
from abreast.nn.core import Transformed, _Freezing, fast_eval_shape
from abreast.trees import Identity, LeafKey, _KindLayout, _Layout

_NN_FILES = (
    *("activations", "attention", "combinators", "control_flow", "control_layers", "description"),
    *("errors", "layer", "lift", "linear", "lora", "many", "member_kinds", "model"),
    *("normalization", "pooling", "recurrent", "reversible", "scope", "shapes", "stack_layers"),
    "transforms",
)
_FILES = "mapping._plan", "trees._members", *(f"nn._{name}" for name in _NN_FILES)
# What those files had beside the public names of `nn`.
_OTHERS = (
    Members,
    Plan,
    Plans,
    LeafKey,
    _KindLayout,
    _Layout,
    Transformed,
    _Freezing,
    fast_eval_shape,
)


def restore_released_paths() -> None:
    released = ModuleType("abreast.released")
    vars(released).update({name: getattr(nn, name) for name in nn.__all__})
    for moved in _OTHERS:
        setattr(released, moved.__name__, moved)
    for file in _FILES:
        sys.modules.setdefault(f"abreast.{file}", released)
    # Those pickles may hold a key for comparisons, which is dropped on loading.
    vars(sys.modules["abreast.trees._equality"])["_Unhashable"] = Identity
