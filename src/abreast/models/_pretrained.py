"""Giving a described model the tensors of a checkpoint."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from abreast import nn
from abreast.models._folders import Settings, Tensors
from abreast.nn.core import fast_eval_shape

CONFIG, WEIGHTS = "config.json", "model.safetensors"
DEPTH = "num_hidden_layers"


@dataclasses.dataclass(frozen=True)
class Naming:
    """How the transformers library names the layers of one architecture.

    Attributes:
        stack: the path under which our blocks are stacked.
        blocks: the name of its list of blocks.
        in_blocks: its name for each path inside a block.
        others: its name for each other path.
    """

    stack: str
    blocks: str
    in_blocks: Mapping[str, str]
    others: Mapping[str, str]

    def is_stacked(self, path: str) -> bool:
        return path.startswith(f"{self.stack}/")

    def knows(self, path: str) -> bool:
        return path in self.others or path.removeprefix(f"{self.stack}/") in self.in_blocks

    def modules(self, path: str, depth: int) -> list[str]:
        """Its name for the layer at `path` in each block, or for the one outside the blocks."""
        if not self.is_stacked(path):
            return [self.others[path]]
        name = self.in_blocks[path.removeprefix(f"{self.stack}/")]
        return [f"{self.blocks}.{i}.{name}" for i in range(depth)]

    def block_of(self, tensor: str) -> int | None:
        found = re.search(rf"{re.escape(self.blocks)}\.(\d+)\.", tensor)
        return int(found[1]) if found else None


def check_sizes(config: Settings, names: Sequence[str], tensors: Tensors, naming: Naming) -> None:
    """Before the model is traced, which takes memory for each layer and head."""
    longest = max((size for shape in tensors.shapes.values() for size in shape), default=0)
    layers = len(set(map(naming.block_of, tensors.shapes)) - {None})
    for name in filter(config.values.__contains__, names):
        most = layers if name == DEPTH else longest
        if config.count(name) > most:
            raise ValueError(
                f"{config.file} has {name}={config.count(name)}, but {tensors.file.name} allows "
                f"only a whole number from 1 to {most}."
            )
    if (used := config.count(DEPTH)) < layers:
        warnings.warn(
            f"{tensors.file} has {layers} layers, but its {CONFIG} has {DEPTH}={used}, so the "
            f"last {layers - used} are left out.",
            stacklevel=3,
        )


def filled(
    layer: nn.Layer, tensors: Tensors, naming: Naming, spellings: Callable[[str], Sequence[str]]
) -> nn.Model:
    """`layer` takes `(ids, mask)`. `spellings` gives each name that a tensor may be under."""

    def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return tensors.read(next(filter(tensors.shapes.__contains__, spellings(name)), name), shape)

    def weight(path: str, like: jax.Array) -> np.ndarray:
        owner, name = path.replace("_bias", "/bias").rsplit("/", 1)
        suffix = "weight" if name in ("w", "scale") else "bias"
        array = np.empty(like.shape, like.dtype)
        rows = array if naming.is_stacked(owner) else array[None]
        for row, module in zip(rows, naming.modules(owner, len(rows)), strict=True):
            stored = row if owner.startswith("embeddings") else row.T  # PyTorch's is (out, in)
            # A cast while transposing would take several times as long.
            stored[...] = tensor(f"{module}.{suffix}", stored.shape).astype(like.dtype, copy=False)
        return array

    tokens = jax.ShapeDtypeStruct((1, 1), np.int32)
    shapes: nn.Model = fast_eval_shape(layer.init, (tokens, tokens))
    # One at a time, so that the host never holds a second copy of them all.
    weights = {
        path: jax.device_put(weight(path, like)).block_until_ready()
        for path, like in shapes.weights.items()
    }
    return shapes.replace(weights=weights)
