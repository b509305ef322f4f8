"""Adapters for other frameworks, one file each. Nothing else in abreast imports a framework."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("equinox", "flax", "haiku"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
