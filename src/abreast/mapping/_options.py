"""The keyword arguments that say how a map runs."""

import dataclasses
from typing import Literal, cast, get_args

import numpy as np
from jax.sharding import Mesh

from abreast.support import checked_count, parse_bytes
from abreast.trees import checked_mesh

Strategy = Literal["auto", "tune", "vmap", "scan", "loop"]


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked arguments.

    Attributes:
        differentiable: False for a map that nobody takes derivatives of.
        checked: whether `checkify` will check the floats or indices of all that the map works out.
    """

    chunk: int | None = None
    memory: int | None = None
    strategy: Strategy = "auto"
    mesh: Mesh | None = None
    differentiable: bool = True
    pack: bool = True
    checked: bool = False

    @property
    def is_free(self) -> bool:
        """Whether the strategy is left to the planner."""
        return self.strategy in ("auto", "tune")


def checked_options(
    chunk: object,
    memory: object,
    strategy: str,
    mesh: object = None,
    pack: object = True,
    differentiable: bool = True,
) -> Options:
    if strategy not in get_args(Strategy):
        choices = ", ".join(map(repr, get_args(Strategy)))
        raise ValueError(f"`strategy` must be one of {choices}, not {strategy!r}.")
    if chunk is not None and memory is not None:
        raise ValueError("Give `chunk` or `memory`, not both: a budget decides the chunk.")
    if not isinstance(pack, bool | np.bool_):
        raise TypeError(f"`pack` must be True or False, not {pack!r}.")
    chunk = None if chunk is None else checked_count("chunk", chunk)
    memory = None if memory is None else parse_bytes("memory", memory)
    how = cast(Strategy, strategy)
    return Options(chunk, memory, how, checked_mesh(mesh), differentiable, bool(pack))
