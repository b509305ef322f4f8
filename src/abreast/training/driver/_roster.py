"""The members of a run as it begins, with what each is given."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import Members, Options
from abreast.programs import Staged
from abreast.programs.packs import Sketch
from abreast.programs.passes import fold_in_each
from abreast.training.driver._placement import Placement
from abreast.training.driver._roles import Roles, type_of_a_row
from abreast.training.driver._state import Named, State
from abreast.trees import (
    PyTree,
    as_key,
    as_weak,
    from_host,
    is_array,
    is_key,
    member_devices,
    take_rows,
    to_host,
)

# A seed, a key, or one key a member.
Seeds = int | jax.Array | Sequence[jax.Array]


class Beginning(NamedTuple):
    """The program that gives a member's first state, and what that state is like."""

    staged: Staged
    types: State
    optimizer_names: tuple[str, ...]
    optimizer_tree: jax.tree_util.PyTreeDef


class Roster:
    """All members of a run, with their keys and hyperparameters, and where they are placed.

    `keys` and `hyper` have a row for each member. It runs where the members or `data` are.
    `beginnings` and `sketches` are traces, which cohorts that differ only in their examples share.
    """

    def __init__(
        self, members: Members, rng: Seeds, hyper: Named, options: Options, data: PyTree = ()
    ) -> None:
        self.members, self.hyper, self.options = members, hyper, options
        if isinstance(rng, list | tuple) and rng and all(map(is_array, rng)):
            rng = jnp.stack(rng)
        keys = as_key("rng", rng, len(members))
        self.keys: jax.Array = keys if keys.shape else fold_in_each(keys, len(members))
        self.placement = Placement.following((members, data), options.mesh)
        self._given_bytes = _bytes_in(members) / member_devices(options.mesh) + _bytes_in(data)
        self.beginnings: dict[Hashable, Beginning] = {}
        self.sketches: dict[Hashable, Sketch] = {}
        self._placed: dict[int, tuple[jax.Array, jax.Array]] = {}

    def __len__(self) -> int:
        return len(self.members)

    def make_room(self, states: Sequence[tuple[int, PyTree]]) -> None:
        """Counts the run against the device: so many members of each state, and what was given."""
        state = sum(count * _bytes_in(types) for count, types in states)
        state /= member_devices(self.options.mesh)
        self.placement = self.placement.holding(state, self._given_bytes)

    def placed(self, shared: Named) -> Named:
        """Whole on every device, with one copy for all the packs that ask."""
        for array in shared.values():
            if id(array) not in self._placed:  # it is kept too, so that its id is not reused
                self._placed[id(array)] = array, self.placement.whole(array)
        return {name: self._placed[id(array)][1] for name, array in shared.items()}

    def types(self) -> PyTree:
        """Of one member's key and hyperparameters."""
        return jax.tree.map(type_of_a_row, (self.keys, self.hyper))

    def first_member(self, roles: Roles) -> tuple[Named, Named]:
        """The arrays and the hyperparameters of the first member of a kind, apart from any mesh."""
        kind = roles.kind
        triples = zip(roles.names, kind.arrays, kind.shared, strict=True)
        arrays = {name: _local(x, None if is_shared else 0) for name, x, is_shared in triples}
        return arrays, {name: _local(x, kind.members[0]) for name, x in self.hyper.items()}


def _bytes_in(tree: PyTree) -> float:
    arrays = filter(is_array, jax.tree.leaves(tree, lambda node: isinstance(node, Iterator)))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def rows_of(tree: PyTree, rows: Sequence[int]) -> PyTree:
    return jax.tree.map(lambda array: take_rows(array, rows), tree)


def _local(array: jax.Array, row: int | None) -> Any:
    values = np.asarray(to_host(array) if row is None else to_host(array)[row])
    if is_key(array):
        return from_host(values, array)
    return as_weak(jax.device_put(values)) if getattr(array, "weak_type", False) else values
