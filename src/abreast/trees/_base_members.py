"""How `Members` stores many pytrees or modules as one pytree."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, overload

import jax
import numpy as np

from abreast.trees._devices import checked_mesh
from abreast.trees._from_keys import create_kind
from abreast.trees._kinds import Kind, check_shared_equal, merge_kinds, sort_into_kinds
from abreast.trees._leaves import describe
from abreast.trees._modules import NodeRules, register_node
from abreast.trees._stacking import listed
from abreast.trees._structure import Structure, flatten
from abreast.trees._types import PathPredicate, PyTree

M = TypeVar("M", bound="BaseMembers")


@dataclasses.dataclass(frozen=True)
class LeafKey:
    """Prints as the leaf's path inside one module, so that path-based optax masks work."""

    path: str
    is_state: bool

    def __str__(self) -> str:
        return self.path


@dataclasses.dataclass(frozen=True)
class _KindLayout:
    structure: Structure
    members: tuple[int, ...]
    shared: tuple[bool, ...]
    leaves: tuple[int, ...]  # where each array stands among the leaves of the `Members`


@dataclasses.dataclass(frozen=True, repr=False)
class _Layout:
    """The static half of a `Members`."""

    kinds: tuple[_KindLayout, ...]
    keys: tuple[LeafKey, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.kinds)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"kinds of {[len(kind.members) for kind in self.kinds]} members"

    @functools.cached_property
    def places(self) -> list[tuple[int, int]]:
        """The kind and row of each member."""
        found: dict[int, tuple[int, int]] = {}
        for k, kind in enumerate(self.kinds):
            found |= {member: (k, row) for row, member in enumerate(kind.members)}
        return [found[member] for member in range(len(found))]


class BaseMembers:
    """All of `ab.Members` but the call, which needs the maps that are built on this."""

    _layout: _Layout
    _leaves: tuple[jax.Array, ...]

    def __init__(self, items: Iterable[PyTree], shared: PathPredicate | None = None) -> None:
        check_predicate("shared", shared)
        flat = [flatten(item) for item in listed("items", items)]
        self._layout, self._leaves = _lay_out(sort_into_kinds(flat, shared))

    @classmethod
    def create(
        cls,
        make: Callable[[jax.Array], PyTree],
        keys: jax.Array | np.ndarray | Sequence[jax.Array],
        shared: PathPredicate | None = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
    ) -> Self:
        """One member for each key, from a single trace of the pure function `make(key)`.

        Args:
            make: builds one member from one key.
            keys: shape `(members,)`, as from `jax.random.split`.
            shared: as for the constructor. Shared leaves must not depend on the key.
            mesh: creates each member on its own device, if the first axis divides the members.

        Returns:
            A `Members` of one kind, whose member `i` is `make(keys[i])`.

        >>> from abreast import Members
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> len(Members.create(lambda key: {"w": jax.random.normal(key, (3,))}, keys))
        8
        """
        check_predicate("shared", shared)
        return from_kinds(cls, [create_kind(make, keys, shared, checked_mesh(mesh))])

    def __len__(self) -> int:
        return sum(len(kind.members) for kind in self._layout.kinds)

    def __iter__(self) -> Iterator[PyTree]:
        kinds = kinds_of(self)
        return (kinds[k].member(row) for k, row in self._layout.places)

    @overload
    def __getitem__(self, index: int) -> PyTree: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | jax.Array) -> Self: ...
    def __getitem__(self, index: Any) -> PyTree:
        """One member for an integer; a `Members` for a slice, a list of integers or a mask.

        Args:
            index: known in Python, so not traced. Negative integers count from the end, and a
                mask has shape `(members,)`. It must select at least one member.

        Returns:
            The member, without a member axis; or the chosen members, in the order of `index`.
        """
        kinds, places = kinds_of(self), self._layout.places
        if isinstance(index, slice):
            chosen = list(range(len(self))[index])
        elif np.ndim(index) == 0:
            k, row = places[self._position(index)]
            return kinds[k].member(row)
        else:
            chosen = self._positions(index)
        if not chosen:
            raise ValueError(f"`index` {index} selects none of the {len(self)} members.")
        picks: list[dict[int, int]] = [{} for _ in kinds]  # from new position to old row
        for new, old in enumerate(chosen):
            k, row = places[old]
            picks[k][new] = row
        pairs = zip(kinds, picks, strict=True)
        selected = (kind.select(list(pick.values()), pick) for kind, pick in pairs if pick)
        return from_kinds(type(self), selected)

    def replace(self, index: int, item: PyTree) -> Self:
        """A copy with `item`, which may be of any kind, in place of member `index`.

        Args:
            index: the member's position. A negative one counts from the end.
            item: the new member. Any array that it has at a shared path must equal the shared one.

        Returns:
            A `Members` of the same length. This one is unchanged.

        >>> from abreast import Members
        >>> Members([np.ones(2), np.ones(2)]).replace(1, np.zeros(3))
        Members(2 of 2 kinds)
        """
        position, kinds = self._position(index), kinds_of(self)
        stored: dict[str, jax.Array] = {}
        for kind in kinds:
            paths = kind.structure.paths
            stored |= {paths[i]: x for i, x in enumerate(kind.arrays) if kind.shared[i]}
        (new,) = sort_into_kinds([flatten(item)], stored.__contains__)
        for path, array in zip(new.structure.paths, new.arrays, strict=True):
            if path in stored:
                check_shared_equal(path, stored[path], array, "`item` and the other members")
        k, row = self._layout.places[position]
        rest = [r for r in range(len(kinds[k].members)) if r != row]
        kinds[k] = kinds[k].select(rest, (kinds[k].members[r] for r in rest))
        return from_kinds(type(self), [*kinds, dataclasses.replace(new, members=(position,))])

    def __repr__(self) -> str:
        count = len(self._layout.kinds)
        return f"Members({len(self)} of {count} {'kinds' if count > 1 else 'kind'})"

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], _Layout]:
        return self._leaves, self._layout

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[LeafKey, jax.Array]], _Layout]:
        return zip(self._layout.keys, self._leaves, strict=True), self._layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, leaves: Iterable[jax.Array]) -> Self:
        members = object.__new__(cls)
        members._layout, members._leaves = layout, tuple(leaves)
        return members

    def _position(self, index: object) -> int:
        if isinstance(index, jax.core.Tracer):
            raise TypeError(
                "`index` is traced, but a member is picked in Python. To choose members inside "
                "jit, use ab.route."
            )
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"`index` must be an integer, not {describe(index)}.")
        position = operator.index(index)
        if position not in range(-len(self), len(self)):
            raise IndexError(f"`index` {position} is out of range for {len(self)} members.")
        return position % len(self)

    def _positions(self, indices: Sequence[int] | np.ndarray | jax.Array) -> list[int]:
        if not isinstance(indices, jax.core.Tracer):
            indices = np.asarray(indices)
            if indices.dtype == bool:
                if indices.shape != (len(self),):
                    raise IndexError(
                        f"A mask needs shape ({len(self)},), but `index` has {indices.shape}."
                    )
                indices = np.flatnonzero(indices)
        return [self._position(index) for index in indices]


def kinds_of(members: BaseMembers) -> list[Kind]:
    """The stacked storage of `members`, one kind at a time."""
    kinds = []
    for layout in members._layout.kinds:
        arrays = tuple(members._leaves[i] for i in layout.leaves)
        kind = Kind(layout.structure, layout.members, arrays, layout.shared)
        for path, array, stacked in zip(kind.structure.paths, arrays, kind.stacked, strict=True):
            if stacked and np.shape(array)[:1] != (len(kind.members),):
                raise ValueError(
                    f"This Members should hold {len(kind.members)} rows at {path}, but holds "
                    f"{describe(array)}: a tree map or a JAX transform changed its member axis. "
                    "Select with members[...], and map with ab.map or ab.vmap."
                )
        kinds.append(kind)
    return kinds


def from_kinds(cls: type[M], kinds: Iterable[Kind]) -> M:
    """The `Members` of kinds that between them hold each position once."""
    return cls.tree_unflatten(*_lay_out(merge_kinds(kinds)))


def with_arrays(members: M, arrays_by_kind: Sequence[Sequence[Any]]) -> M:
    """The layout of `members` around other arrays, so that the two match as pytrees."""
    leaves = list(members._leaves)
    for layout, arrays in zip(members._layout.kinds, arrays_by_kind, strict=True):
        for i, array in zip(layout.leaves, arrays, strict=True):
            leaves[i] = array
    return members.tree_unflatten(members._layout, leaves)


def check_predicate(argument: str, predicate: object) -> None:
    if predicate is not None and not callable(predicate):
        raise TypeError(
            f"`{argument}` must be a function of a leaf's path, such as "
            f"`lambda path: 'head' in path`, not {describe(predicate)}."
        )


def _lay_out(kinds: Sequence[Kind]) -> tuple[_Layout, tuple[jax.Array, ...]]:
    layouts, leaves = [], []
    keys: list[LeafKey] = []
    shared_leaves: dict[str, int] = {}
    for kind in kinds:
        structure, places = kind.structure, []
        for i, (path, shared) in enumerate(zip(structure.paths, kind.shared, strict=True)):
            places.append(shared_leaves.setdefault(path, len(keys)) if shared else len(keys))
            if places[-1] == len(keys):
                keys.append(LeafKey(path, structure.is_state[i]))
                leaves.append(kind.arrays[i])
        layouts.append(_KindLayout(structure, kind.members, kind.shared, tuple(places)))
    return _Layout(tuple(layouts), tuple(keys)), tuple(leaves)


register_node(BaseMembers, NodeRules(is_state=operator.attrgetter("is_state")))
