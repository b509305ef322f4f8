"""Blocks: the members that one compiled call takes, and their rows on the host."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future

import jax
import numpy as np

from abreast.programs.packs import resized_on_host
from abreast.training.driver._arrays import stored_types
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

    def resized(self, types: tuple[State, Constants], place: int | None = None) -> "Block":
        """On the host, cut or padded to members of those types, for that place in a pack."""

        def fitted(tree: PyTree, likes: PyTree) -> PyTree:
            def fit(array: jax.Array, like: jax.ShapeDtypeStruct) -> np.ndarray:
                return resized_on_host(to_host(array), (len(array), *like.shape))

            return jax.tree.map(fit, tree, stored_types(likes)) if jax.tree.leaves(tree) else tree

        (state, constants), own = types, self.state
        arrays, optimizer, best = map(fitted, own[:3], state[:3])
        places: PyTree = None if place is None else np.full(len(self.members), place, np.int32)
        ragged = {
            name: fitted(getattr(self.constants, name), getattr(constants, name))
            for name in ("arrays", "rows", "validation_rows")
        }
        return Block(
            self.members,
            State(arrays, optimizer, best, own.is_halted),
            self.constants._replace(**ragged, place=places),
        )


def joined_rows(parts: Sequence[tuple[np.ndarray, PyTree]]) -> PyTree:
    """Joins like trees on the host, without padding, in the order of the members.

    Each comes after an array that says which member each of its rows is.
    """
    members = np.concatenate([members for members, _ in parts])
    rows = np.argsort(members)[np.count_nonzero(members == PADDING) :]
    trees = [tree for _, tree in parts]
    return jax.tree.map(lambda *arrays: np.concatenate(list(map(to_host, arrays)))[rows], *trees)


def joined(blocks: Sequence[Block]) -> Block:
    """One block on the host that holds a copy of them all."""
    return Block(*joined_rows([(b.members, (b.members, b.state, b.constants)) for b in blocks]))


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
