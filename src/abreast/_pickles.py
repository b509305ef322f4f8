"""Keeps the pickles of release 0.1.0 readable. A pickle names the file that each class was in."""

import sys
from types import ModuleType

from abreast import nn
from abreast.mapping import Members, Plan, Plans
from abreast.nn.core import Transformed
from abreast.trees import LeafKey, _KindLayout, _Layout

_NN_FILES = (
    *("activations", "attention", "combinators", "control_layers", "errors", "layer", "linear"),
    *("lora", "many", "member_kinds", "model", "normalization", "pooling", "recurrent"),
    *("reversible", "stack_layers"),
)
_FILES = "mapping._plan", "trees._members", *(f"nn._{name}" for name in _NN_FILES)


def restore_released_paths() -> None:
    released = ModuleType("abreast.released")
    vars(released).update({name: getattr(nn, name) for name in nn.__all__})
    for cls in (Members, Plan, Plans, Transformed, LeafKey, _KindLayout, _Layout):
        setattr(released, cls.__name__, cls)
    for file in _FILES:
        sys.modules.setdefault(f"abreast.{file}", released)
