"""Blocks: the members that one compiled call takes, and their rows on the host."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future

import jax
import numpy as np

from abreast.training.driver._placement import Placement
from abreast.training.driver._state import Constants, State
from abreast.trees import PyTree, to_host

PADDING = -1


@dataclasses.dataclass
class Block:
    """Every array has a row for each of `members`. A row of `PADDING` repeats another, at rest.

    Attributes:
        latest: the last work on it that a lane was given.
    """

    members: np.ndarray
    state: State
    constants: Constants
    latest: Future[PyTree] | None = None

    def among(self, mask: np.ndarray) -> np.ndarray:
        """For each row, its member's entry in a mask over the whole run."""
        return np.asarray(mask[self.members] & (self.members != PADDING))


def rows_in_order(members: np.ndarray) -> np.ndarray:
    """The rows that are not padding, in the order of their members."""
    return np.argsort(members)[np.count_nonzero(members == PADDING) :]


def joined(blocks: Sequence[Block]) -> Block:
    """A copy on the host, without padding, in the order of the members."""
    members = np.concatenate([block.members for block in blocks])
    rows = rows_in_order(members)
    state, constants = jax.tree.map(
        lambda *parts: np.concatenate([to_host(part) for part in parts])[rows],
        *((block.state, block.constants) for block in blocks),
    )
    return Block(members[rows], state, constants)


def cut(whole: Block, rows: np.ndarray, size: int, placement: Placement) -> list[Block]:
    """Those rows of `whole`, in that order, as blocks on the devices."""
    blocks = []
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        padded = np.pad(chosen, (0, size - len(chosen)), "edge")
        members = np.where(np.arange(size) < len(chosen), whole.members[padded], PADDING)
        blocks.append(Block(members, *placement.rows(_taken(whole, padded))))
    return blocks


def _taken(whole: Block, rows: np.ndarray) -> PyTree:
    arrays = whole.state, whole.constants
    if not (np.diff(rows) == 1).all():
        return jax.tree.map(lambda x: to_host(x)[rows], arrays)
    if len(rows) == len(whole.members):
        return arrays
    return jax.tree.map(lambda x: to_host(x)[rows[0] : rows[-1] + 1], arrays)
