"""One member's row of a pack, read and written on the host, without its padding."""

import jax
import numpy as np

from abreast.training.driver._arrays import with_keys
from abreast.training.driver._block import Block
from abreast.training.driver._pack import Pack
from abreast.training.driver._state import Constants, Named, State
from abreast.trees import PyTree, to_host


class Seat:
    def __init__(self, pack: Pack, member: int) -> None:
        self._pack, self._members = pack, np.array([member])
        place = next(i for i, cohort in enumerate(pack.cohorts) if member in cohort.members)
        self.cohort, self._place = pack.cohorts[place], place if pack.is_merged else None

    def read(self) -> tuple[State, Constants]:
        block, row = self._locate()
        return self._unpadded(block.state, block.constants, row)

    def write(self, state: State, constants: Constants) -> None:
        (block, row), own = self._locate(), self._padded(state, constants)

        def with_row(array: jax.Array, value: np.ndarray) -> np.ndarray:
            changed = to_host(array).copy()
            changed[row] = value[0]
            return changed

        changed = jax.tree.map(with_row, (block.state, block.constants), (own.state, own.constants))
        block.state, block.constants = self._pack.placement.rows(changed)

    def first_state(self, arrays: Named, constants: Constants) -> State:
        """What a member with those would begin with."""
        block, own = self._pack.blocks[0], self._padded(State(arrays, {}, {}, np.False_), constants)
        filled = jax.tree.map(
            lambda row, like: np.full(like.shape, row[0], like.dtype),
            (own.state.arrays, own.constants),
            (block.state.arrays, block.constants),
        )
        started = self._pack.started(*self._pack.placement.rows(filled))
        return self._unpadded(started, own.constants, 0)[0]

    def optimizer_state(self) -> PyTree:
        rows = jax.tree.map(np.copy, self.read()[0].optimizer)
        leaves = with_keys(jax.device_put(rows), self.cohort.types[0].optimizer)
        beginning = self.cohort.beginning
        return beginning.optimizer_tree.unflatten(map(leaves.get, beginning.optimizer_names))

    def _locate(self) -> tuple[Block, int]:
        block = next(block for block in self._pack.blocks if self._members[0] in block.members)
        return block, int(np.flatnonzero(block.members == self._members)[0])

    def _padded(self, state: State, constants: Constants) -> Block:
        rows = jax.tree.map(lambda x: np.asarray(x)[None], (state, constants))
        return Block(self._members, *rows).resized(self._pack.types, self._place)

    def _unpadded(self, state: State, constants: Constants, row: int) -> tuple[State, Constants]:
        rows = jax.tree.map(lambda x: to_host(x)[row : row + 1], (state, constants))
        own = Block(self._members, *rows).resized(self.cohort.types)
        state, constants = jax.tree.map(lambda x: x[0], (own.state, own.constants))
        return state, constants
