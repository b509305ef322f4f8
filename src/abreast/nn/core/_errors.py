"""Errors that say which layer failed, and where it was made."""

import linecache

import jax

from abreast.nn.core._settings import LayerSettings
from abreast.trees import PyTree, describe

_CAUSE_LINES = 4


class LayerError(Exception):
    """The error of a failed layer. It gives the layer's path, source line, input and the cause."""


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def layer_error(layer: LayerSettings, path: str, x: PyTree, cause: Exception | str) -> LayerError:
    file, line = layer._site
    source = linecache.getline(file, line).strip()
    try:
        shapes = repr(jax.tree.map(lambda leaf: _Text(describe(leaf)), x))
    except (TypeError, ValueError):
        shapes = describe(x)
    reason = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    if isinstance(cause, AttributeError) and cause.name in ("shape", "ndim", "dtype"):
        reason += "\nGive an array; or to init, a jax.ShapeDtypeStruct."
    lines = [
        f"{layer._title} at {repr(path) if path else 'the root'} failed.",
        f'  made at: File "{file}", line {line}' + (f": {source}" if source else ""),
        f"  input: {shapes if len(shapes) <= 300 else shapes[:300] + '...'}",
        "  cause: " + "\n    ".join(reason.strip().splitlines()[:_CAUSE_LINES]),
    ]
    return LayerError("\n".join(lines))
