"""Remembering the checkpoints that were loaded, to tell later which weights have changed.

A model does not keep a second copy of its weights, and its files may be gone. So each weight is
summed up in a sketch: a few sums of its entries with random factors. Any training moves those sums,
but the rounding of a mean or a moving average of equal weights does not.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from abreast import nn
from abreast.trees import ArrayValue, to_host

# For each path, sums of shape (3, parts): of the weight itself, and of its casts to 16 bits.
Sketches = Mapping[str, np.ndarray]
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_PARTS = 256  # summed apart, so that a change to one token's row is not lost among all the others
_BLOCK = 1 << 18  # entries that are cast at once
_RELATIVE, _ABSOLUTE = 1e-5, 1e-7  # rounding, of an entry; float16 has steps of 6e-8 near zero


class Checkpoints:
    """The sketches of all checkpoints with one set of shapes that this process knows.

    Models of one architecture are one kind whatever their weights, so a `Members` or a `jit` may
    hand back one model with the layer of another. A layer cannot name its own checkpoint, then.
    """

    def __init__(self, shapes: _Shapes) -> None:
        self.shapes = shapes
        self.sketches: dict[bytes, Sketches] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _remembered, (self.shapes, dict(self.sketches))

    def __deepcopy__(self, memo: object) -> "Checkpoints":
        return self


_KNOWN: dict[_Shapes, Checkpoints] = {}


def _remembered(shapes: _Shapes, sketches: Mapping[bytes, Sketches]) -> Checkpoints:
    known = _KNOWN.setdefault(shapes, Checkpoints(shapes))
    known.sketches.update(sketches)
    return known


class Pretrained(nn.Layer):
    """A layer that carries its model's `Checkpoints`, through copies and pickles too.

    They are not among its settings, so they change no comparison, kind or program.
    """

    @property
    def checkpoints(self) -> Checkpoints | None:
        """None in a pickle of a release that kept no sketches."""
        return vars(self).get("_checkpoints")

    def remember(self, weights: Mapping[str, ArrayValue], sketches: Sketches) -> None:
        """Records the checkpoint that a loader has just read into `weights`."""
        shapes = tuple(sorted((path, weight.shape) for path, weight in weights.items()))
        digest = hashlib.sha256(b"".join(sketches[path].tobytes() for path, _ in shapes)).digest()
        vars(self)["_checkpoints"] = _remembered(shapes, {digest: sketches})

    def __getstate__(self) -> Any:
        return *super().__getstate__(), self.checkpoints

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[:2])
        if len(state) > 2:
            vars(self)["_checkpoints"] = state[2]


def sketch(weight: np.ndarray) -> np.ndarray:
    """Sums of shape `(3, parts)`: of `weight`, and of its casts to bfloat16 and to float16."""
    blocks, factors = _blocks_and_factors(weight)
    sums = []
    for block in blocks:
        block = block.astype(np.float32, copy=False)
        brain = _rounded(block, jnp.bfloat16)
        # That cast is slow, and float16 holds a bfloat16 weight to within `_ABSOLUTE`.
        half = block if np.array_equal(brain, block) else _rounded(block, np.float16)
        sums.append([np.einsum("pe,e->p", each, factors) for each in (block, brain, half)])
    return np.concatenate(sums, axis=1)


def changed_paths(weights: Mapping[str, ArrayValue], checkpoints: list[Sketches]) -> list[str]:
    """The weights that differ from the nearest of `checkpoints` by more than a cast or rounding."""
    changed: list[list[str]] = [[] for _ in checkpoints]
    for path, weight in weights.items():
        sums, tolerance = _sums_and_tolerance(to_host(weight))
        for paths, sketches in zip(changed, checkpoints, strict=True):
            known = sketches.get(path)
            is_comparable = known is not None and known.shape[1:] == sums.shape
            if not (is_comparable and (abs(sketches[path] - sums) <= tolerance).all(1).any()):
                paths.append(path)
    return min(changed, key=len)


def _sums_and_tolerance(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    blocks, factors = _blocks_and_factors(weight)
    sums, squares = [], []
    for block in blocks:
        block = block.astype(np.float32, copy=False)
        sums.append(np.einsum("pe,e->p", block, factors))
        squares.append(np.einsum("pe,pe->p", block, block))
    # A weight that has diverged gets no tolerance, in place of an infinite one.
    norms = np.sqrt(np.nan_to_num(np.concatenate(squares), posinf=0))
    return np.concatenate(sums), _RELATIVE * norms + _ABSOLUTE * math.sqrt(len(factors))


def _blocks_and_factors(weight: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The parts of `weight` as rows, in blocks of a few; and a factor for each column."""
    parts = weight.reshape(math.gcd(weight.size, _PARTS), -1)
    # NumPy never changes the draws of a RandomState, on which pickled sketches depend.
    factors = np.random.RandomState(0).uniform(0.5, 1.5, parts.shape[1]).astype(np.float32)
    factors[1::2] *= -1  # so that the sums stay as small as their rounding is taken to be
    return np.array_split(parts, min(len(parts), 1 + weight.size // _BLOCK)), factors


def _rounded(block: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    with np.errstate(over="ignore"):
        return block.astype(dtype).astype(np.float32)
