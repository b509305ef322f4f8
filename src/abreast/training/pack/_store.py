"""The store of all members' arrays. Padding is added and cut here, and nowhere else."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import cast

import jax
import numpy as np

from abreast.programs.packs import resized, resized_on_host
from abreast.training.pack._pack import Pack
from abreast.training.state import (
    Constants,
    Named,
    Placement,
    State,
    aligned_empty,
    joined,
    stored_types,
    taken,
    with_rows,
)
from abreast.training.trace import Group
from abreast.trees import PyTree, to_host

PADDING = -1
# Some members of one group, and a tree with a row for each of them.
Part = tuple[np.ndarray, PyTree]


@dataclasses.dataclass
class Block:
    """The members that one compiled call takes. A row of `PADDING` repeats another, at rest.

    Attributes:
        latest: the last work on it that a thread was given.
    """

    members: np.ndarray
    state: State
    constants: Constants
    latest: Future[PyTree] | None = None

    def among(self, mask: np.ndarray) -> np.ndarray:
        """For each row, its member's entry in a mask over the whole run."""
        return np.asarray(mask[self.members] & (self.members != PADDING))


class Store:
    """Holds each pack's members in equal blocks on the devices.

    A block starts with zeros for its best weights, and for its optimizer's state unless an "init"
    program will give that.

    Args:
        sizes: the members in a block, for each pack.
    """

    def __init__(self, packs: Sequence[Pack], sizes: Sequence[int], placement: Placement) -> None:
        self.packs, self._placement = packs, placement
        self._homes = np.zeros((sum(len(pack.members) for pack in packs), 2), np.int32)
        self.blocks: list[list[Block]] = []
        for number, (pack, size) in enumerate(zip(packs, sizes, strict=True)):
            for place, group in enumerate(pack.groups):
                self._homes[group.members] = number, place
            parts = [(g.members, (State(g.arrays, {}, {}), g.constants)) for g in pack.groups]
            self.blocks.append(self._arranged(pack, parts, np.sort(pack.members), size))
            # Copied now, and not by their first call: the memory that a thread has allocated may
            # not go back to the system when the results are joined.
            for block in self.blocks[-1] if placement.has_threads else ():
                block.state = jax.device_put(block.state, placement.device, may_alias=False)
            state = stored_types(pack.types[0])
            types = {} if "init" in pack.groups[0].programs else state.optimizer, state.best
            for block in self.blocks[-1]:
                block.state = State(block.state.arrays, *placement.zeros(types, size))

    def home_of(self, member: int) -> tuple[int, Group]:
        """The number of its pack, and its group."""
        number, place = self._homes[member].tolist()
        return number, self.packs[number].groups[place]

    def take(
        self,
        is_wanted: np.ndarray,
        pick: Callable[[Group, State, Constants], PyTree] = lambda group, *arrays: arrays,
    ) -> list[Part]:
        """A copy of those members' arrays without padding, in a part for each of their groups.

        `pick` narrows what is copied. It must do the same for all the groups of a pack.
        """
        parts: list[Part] = []
        for pack, blocks in zip(self.packs, self.blocks, strict=True):
            holders = [block for block in blocks if block.among(is_wanted).any()]
            if not holders:
                continue
            rows = [np.flatnonzero(block.among(is_wanted)) for block in holders]
            held = np.concatenate([b.members[own] for b, own in zip(holders, rows, strict=True)])
            groups = [group for group in pack.groups if is_wanted[group.members].any()]
            members = [group.members[is_wanted[group.members]] for group in groups]
            types = [stored_types(pick(group, *group.types)) for group in groups]
            trees = [pick(groups[0], b.state, b.constants._replace(place=None)) for b in holders]
            leaves, structure = jax.tree.flatten(types)
            cut, key = functools.partial(_cut, types), (_cut, structure, *leaves)
            found = self._placement.compute(cut, trees, rows, _positions(members, held), key=key)
            parts += zip(members, found, strict=True)
        return parts

    def put(self, parts: Sequence[Part]) -> None:
        """The reverse of `take` with no `pick`. Other members' rows stay where they are."""
        for number, own in self._by_pack(parts):
            members = np.concatenate([members for members, _ in own])
            blocks = [b for b in self.blocks[number] if np.isin(b.members, members).any()]
            rows = [np.flatnonzero(np.isin(block.members, members)) for block in blocks]
            wanted = [block.members[each] for block, each in zip(blocks, rows, strict=True)]
            olds = [(block.state, block.constants) for block in blocks]
            write = functools.partial(_written, self.packs[number])
            given = self._with_places(own), olds, rows, _positions(wanted, members)
            for block, new in zip(blocks, self._placement.compute(write, *given), strict=True):
                block.state, block.constants = self._placement.rows(new)

    def regroup(self, number: int, is_active: np.ndarray, size: int) -> None:
        """Gathers a pack's active members in as few blocks of that size as hold them."""
        blocks = self.blocks[number]
        counts = [int(block.among(is_active).sum()) for block in blocks]
        moved = [i for i, count in enumerate(counts) if 0 < count < size]
        if size != len(blocks[0].members):
            moved = list(range(len(blocks)))
        elif math.ceil(sum(counts[i] for i in moved) / size) == len(moved):
            return
        members = np.setdiff1d([blocks[i].members for i in moved], [PADDING])
        parts = self.take(np.isin(np.arange(len(is_active)), members))
        order = members[np.argsort(~is_active[members], kind="stable")]
        staying = [block for i, block in enumerate(blocks) if i not in moved]
        self.blocks[number] = staying + self._arranged(self.packs[number], parts, order, size)

    def join_in_place(self, number: int) -> Named | None:
        """On a CPU, the changing arrays of a lone group, of which its blocks then hold views.

        Unlike `take`, this needs no second copy of the weights, but the blocks may not train again.
        It gives None where the blocks are not simply the members in order.
        """
        pack, blocks = self.packs[number], self.blocks[number]
        held = np.concatenate([block.members for block in blocks])
        count = len(pack.members)
        is_in_order = not pack.is_merged and (held[:count] == pack.members).all()
        if not (is_in_order and self._placement.has_threads):
            return None
        wholes: PyTree = {}
        for name, like in stored_types(pack.types[0].arrays).items():
            whole = aligned_empty((len(held), *like.shape), like.dtype)
            for rows, block in zip(np.split(whole, len(blocks)), blocks, strict=True):
                rows[...] = to_host(block.state.arrays[name])
                block.state.arrays[name] = cast(jax.Array, rows)  # which frees the block's own
            wholes[name] = whole[:count]
        return dict(wholes)

    def copy(self) -> "Store":
        """One that can train without changing this one."""
        other = copy.copy(self)
        other.blocks = [
            [Block(b.members, self._placement.copied_rows(b.state), b.constants) for b in blocks]
            for blocks in self.blocks
        ]
        return other

    def _by_pack(self, parts: Sequence[Part]) -> Iterator[tuple[int, list[Part]]]:
        numbers = [self.home_of(members[0])[0] for members, _ in parts]
        for number in dict.fromkeys(numbers):
            yield number, [part for part, own in zip(parts, numbers, strict=True) if own == number]

    def _with_places(self, parts: Sequence[Part]) -> list[tuple[State, Constants]]:
        def with_place(members: np.ndarray, state: State, constants: Constants) -> PyTree:
            is_merged = self.packs[self._homes[members[0], 0]].is_merged
            places: PyTree = self._homes[members, 1] if is_merged else None
            return state, constants._replace(place=places)

        return [with_place(members, *tree) for members, tree in parts]

    def _arranged(
        self, pack: Pack, parts: Sequence[Part], order: np.ndarray, size: int
    ) -> list[Block]:
        """New blocks that hold the members of `parts` in that order."""
        filled = np.pad(order, (0, -len(order) % size), "edge").reshape(-1, size)
        rows = _positions(list(filled), np.concatenate([members for members, _ in parts]))
        split = functools.partial(_split, pack)
        trees = self._placement.compute(split, self._with_places(parts), rows)
        members = np.where(np.arange(filled.size) < len(order), filled.ravel(), PADDING)
        pairs = zip(members.reshape(-1, size), self._placement.rows(trees), strict=True)
        return [Block(own, *tree) for own, tree in pairs]


def _positions(wanted: Sequence[np.ndarray], held: np.ndarray) -> list[np.ndarray]:
    """Where in `held` the members of each of `wanted` are."""
    order = np.argsort(held)
    return [order[np.searchsorted(held, members, sorter=order)] for members in wanted]


# The rest run on the host or on the device; see `Placement.compute`.


def _resized(array: PyTree, like: jax.ShapeDtypeStruct) -> PyTree:
    resize = resized_on_host if isinstance(array, np.ndarray) else resized
    return resize(array, (len(array), *like.shape))


def _rows(tree: PyTree, rows: PyTree) -> PyTree:
    return jax.tree.map(lambda array: taken(array, rows), tree)


def _padded(pack: Pack, trees: Sequence[tuple[State, Constants]]) -> PyTree:
    """One tree with the rows of them all."""
    if not pack.is_merged and len(trees) == 1:
        return trees[0]
    state, constants = stored_types(pack.types)
    given = trees[0][0]  # a first state has only its arrays
    types = State(*(like if own else {} for own, like in zip(given, state, strict=True))), constants
    return jax.tree.map(joined, *(jax.tree.map(_resized, tree, types) for tree in trees))


def _split(pack: Pack, trees: Sequence[PyTree], rows: Sequence[PyTree]) -> list[PyTree]:
    whole = _padded(pack, trees)
    return [_rows(whole, each) for each in rows]


def _written(
    pack: Pack,
    trees: Sequence[PyTree],
    olds: Sequence[PyTree],
    rows: Sequence[PyTree],
    sources: Sequence[PyTree],
) -> list[PyTree]:
    return [
        jax.tree.map(lambda array, values, own=own: with_rows(array, own, values), old, new)
        for old, own, new in zip(olds, rows, _split(pack, trees, sources), strict=True)
    ]


def _cut(
    types: Sequence[PyTree],
    trees: Sequence[PyTree],
    rows: Sequence[PyTree],
    places: Sequence[PyTree],
) -> list[PyTree]:
    whole = jax.tree.map(joined, *map(_rows, trees, rows))
    pairs = zip(places, types, strict=True)
    return [jax.tree.map(_resized, _rows(whole, own), likes) for own, likes in pairs]
