"""How `Members` stores many pytrees or modules as one pytree."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.support import check_integers_fit
from abreast.trees._arrays import owned, take_traced_rows
from abreast.trees._devices import checked_mesh
from abreast.trees._from_keys import create_kinds
from abreast.trees._kinds import Kind, check_shared_equal, known_equal, merge_kinds, sort_into_kinds
from abreast.trees._layout import _Layout, lay_out
from abreast.trees._leaves import describe
from abreast.trees._modules import NodeRules, load_adapters, register_node, rules_of
from abreast.trees._stacking import flatten_stacked, listed
from abreast.trees._structure import Structure, flatten
from abreast.trees._types import PathPredicate, PyTree

M = TypeVar("M", bound="BaseMembers")


class BaseMembers:
    """All of `ab.Members` but the call, which needs the maps that are built on this."""

    _layout: _Layout
    _leaves: Sequence[jax.Array]  # a tuple, until an NNX module puts them in its variables

    def __init__(self, items: Iterable[PyTree], shared: PathPredicate | None = None) -> None:
        check_predicate("shared", shared)
        load_adapters()
        flat = [_flatten_member(f"items[{i}]", x) for i, x in enumerate(listed("items", items))]
        self._layout, self._leaves = lay_out(sort_into_kinds(flat, shared))

    @classmethod
    def create(
        cls,
        make: Callable[[jax.Array], PyTree],
        keys: jax.Array | np.ndarray | Sequence[jax.Array],
        shared: PathPredicate | None = None,
        *,
        mesh: jax.sharding.Mesh | None = None,
    ) -> Self:
        """Creates one member for each key, from a single trace of `make(key)`.

        A `make` that draws from NumPy's or Python's generators is called for each member in turn.

        Args:
            make: builds one member from one key.
            keys: shape `(members,)`, as from `jax.random.split`.
            shared: as for the constructor. Shared leaves must not depend on the key.
            mesh: creates each member on its own device, if the first axis divides the members.

        Returns:
            A `Members` whose member `i` is `make(keys[i])`.

        >>> from abreast import Members
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> len(Members.create(lambda key: {"w": jax.random.normal(key, (3,))}, keys))
        8
        """
        check_predicate("shared", shared)
        return from_kinds(cls, create_kinds(make, keys, shared, checked_mesh(mesh)))

    @classmethod
    def from_stacked(cls, tree: PyTree) -> Self:
        """Creates a `Members` from a tree whose arrays already have the members on axis 0.

        Args:
            tree: a pytree or module in which every array has shape `(members, ...)`. All members
                get its other leaves unchanged.

        Returns:
            A `Members` of one kind, whose member `i` has row `i` of each array.

        >>> from abreast import Members
        >>> Members.from_stacked({"w": np.ones((8, 3)), "act": "relu"})
        Members(8 of 1 kind)
        """
        structure, arrays, size = flatten_stacked(tree)
        if not size:
            raise ValueError("`tree` has no rows on axis 0; give at least one member.")
        for path, array in zip(structure.paths, arrays, strict=True):
            check_integers_fit(f"tree{path}", array)
        kind = Kind(
            structure, tuple(range(size)), tuple(map(owned, arrays)), (False,) * len(arrays)
        )
        return from_kinds(cls, [kind])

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

    def take(self, indices: ArrayLike | Sequence[ArrayLike]) -> PyTree:
        """Picks members by their indices, which may be traced if all members are of one kind.

        Args:
            indices: integers of shape `(count,)`, or one integer. They may repeat, and negative
                ones count from the end. A traced one that is out of range gives NaN weights.

        Returns:
            A `Members` of `count`; for one integer, that member.

        >>> from abreast import Members
        >>> members = Members([{"w": np.ones(2)}, {"w": np.zeros(2)}])
        >>> jax.jit(Members.take)(members, np.array([1, 1, 0]))
        Members(3 of 1 kind)
        """
        if not any(isinstance(index, jax.core.Tracer) for index in jax.tree.leaves(indices)):
            return self[cast(Sequence[int], indices)]
        rows, (kind, *others) = jnp.asarray(indices), kinds_of(self)
        if not jnp.issubdtype(rows.dtype, np.integer) or rows.ndim > 1 or not rows.size:
            raise TypeError(
                f"`indices` must be one or more integers in a row, not {describe(rows)}."
            )
        if others:
            raise ValueError(
                f"`indices` is traced, but the members are of {len(others) + 1} kinds, so the type "
                "of the result is unknown. Take from members of one kind, or use ab.route."
            )
        arrays = kind.map_stacked(lambda array: take_traced_rows(array, rows))
        if not rows.ndim:
            return kind.structure.build(arrays)
        taken = Kind(kind.structure, tuple(range(len(rows))), arrays, kind.shared)
        return from_kinds(type(self), [taken])

    def __add__(self, others: "BaseMembers | Sequence[PyTree]") -> Self:
        """A new `Members` that holds these members, followed by the others.

        Args:
            others: a `Members` or a list, of any kinds. What both share must be equal.

        Returns:
            A `Members` of the two lengths together.

        >>> from abreast import Members
        >>> Members([np.ones(2)]) + Members([np.zeros(2), np.zeros(3)])
        Members(3 of 2 kinds)
        """
        kinds = kinds_of(self)
        if isinstance(others, BaseMembers):
            added = kinds_of(others)
        elif isinstance(others, list | tuple):
            added = _sharing_as(kinds, others)
        else:
            return NotImplemented
        check_same_shared(kinds, added, "the two sides of `+`")
        for kind in added:
            positions = tuple(len(self) + member for member in kind.members)
            kinds.append(dataclasses.replace(kind, members=positions))
        return from_kinds(type(self), kinds)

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
        (new,) = _sharing_as(kinds, [item])
        check_same_shared(kinds, [new], "`item` and the other members")
        k, row = self._layout.places[position]
        rest = [r for r in range(len(kinds[k].members)) if r != row]
        kinds[k] = kinds[k].select(rest, (kinds[k].members[r] for r in rest))
        return from_kinds(type(self), [*kinds, dataclasses.replace(new, members=(position,))])

    def __repr__(self) -> str:
        count = len(self._layout.kinds)
        return f"Members({len(self)} of {count} {'kinds' if count > 1 else 'kind'})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_leaves": tuple(self._leaves)}

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], _Layout]:
        load_adapters()  # NNX flattens a new attribute, and may not have been imported before
        return tuple(self._leaves), self._layout

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Hashable, jax.Array]], _Layout]:
        return zip(self._layout.named_keys, self._leaves, strict=True), self._layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, leaves: Iterable[jax.Array]) -> Self:
        members = object.__new__(cls)
        members._layout, members._leaves = layout, tuple(leaves)
        return members

    def _position(self, index: object) -> int:
        if isinstance(index, jax.core.Tracer):
            raise TypeError(
                "`index` is traced, but a member is picked in Python. To choose members inside "
                "jit, use members.take(indices) or ab.route."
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
    load_adapters()
    return cls.tree_unflatten(*lay_out(merge_kinds(kinds)))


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


def _flatten_member(name: str, item: PyTree) -> tuple[Structure, list[jax.Array]]:
    if refusal := rules_of(item).refusal():
        raise TypeError(f"`{name}` is {refusal}")
    return flatten(item)


def _shared_arrays(kinds: Iterable[Kind]) -> dict[str, jax.Array]:
    columns = (zip(k.structure.paths, k.arrays, k.shared, strict=True) for k in kinds)
    return {path: array for column in columns for path, array, shared in column if shared}


def _sharing_as(kinds: Sequence[Kind], items: Sequence[PyTree]) -> list[Kind]:
    """Those of `items`, which share what `kinds` do, even if one has wrapped it in an adapter."""
    flat, paths = list(map(flatten, items)), set(_shared_arrays(kinds))
    columns = (zip(k.structure.origins, k.arrays, k.shared, strict=True) for k in kinds)
    held = {origin: x for column in columns for origin, x, shared in column if shared}
    for structure, arrays in flat:
        triples = zip(structure.paths, structure.origins, arrays, strict=True)
        renamed = ((path, held[o], x) for path, o, x in triples if o in held and path not in paths)
        paths.update(path for path, old, new in renamed if known_equal(old, new))
    return sort_into_kinds(flat, paths.__contains__)


def check_same_shared(old: Iterable[Kind], new: Iterable[Kind], who: str) -> None:
    stored = _shared_arrays(old)
    for path, array in _shared_arrays(new).items():
        if path in stored:
            check_shared_equal(path, stored[path], array, who)


register_node(BaseMembers, NodeRules(is_state=operator.attrgetter("is_state")))
