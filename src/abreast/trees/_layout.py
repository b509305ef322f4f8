"""The static half of a `Members`: its kinds, and the keys of its leaves."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import jax

from abreast.trees._kinds import Kind, known_equal
from abreast.trees._structure import Recomputing, Structure

BARE_ARRAY = "value"  # the name of a leaf with no path, which Orbax could not store


@dataclasses.dataclass(frozen=True)
class LeafKey:
    """Prints as the leaf's path inside one module, so that path-based optax masks work."""

    path: str
    is_state: bool

    def __str__(self) -> str:
        return self.path


class _NamedKey(jax.tree_util.GetAttrKey):  # type: ignore[misc]
    """A `LeafKey` for Orbax and NNX, which take only JAX's own keys, with no name twice."""

    def __init__(self, name: str, path: str, is_state: bool) -> None:
        super().__init__(name)
        self.path, self.is_state = path, is_state

    def __str__(self) -> str:
        return self.path

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str, str, bool]]:
        return _NamedKey, (self.name, self.path, self.is_state)


@dataclasses.dataclass(frozen=True)
class _KindLayout:
    structure: Structure
    members: tuple[int, ...]
    shared: tuple[bool, ...]
    leaves: tuple[int, ...]  # where each array stands among the leaves of the `Members`


@dataclasses.dataclass(frozen=True, repr=False)
class _Layout(Recomputing):
    kinds: tuple[_KindLayout, ...]
    keys: tuple[LeafKey, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.kinds)

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> "_Layout":
        return self  # so that a copy, such as a target network, matches as a pytree

    def __repr__(self) -> str:
        return f"kinds of {[len(kind.members) for kind in self.kinds]} members"

    @functools.cached_property
    def places(self) -> list[tuple[int, int]]:
        """The kind and row of each member."""
        found: dict[int, tuple[int, int]] = {}
        for k, kind in enumerate(self.kinds):
            found |= {member: (k, row) for row, member in enumerate(kind.members)}
        return [found[member] for member in range(len(found))]

    @functools.cached_property
    def named_keys(self) -> list[_NamedKey]:
        """The name is the path, with a number in front if an earlier kind has that path too."""
        seen: collections.Counter[str] = collections.Counter()
        named = []
        for key in self.keys:
            name = f"{seen[key.path]}{key.path}" if seen[key.path] else key.path
            named.append(_NamedKey(name or BARE_ARRAY, key.path, key.is_state))
            seen[key.path] += 1
        return named


def lay_out(kinds: Sequence[Kind]) -> tuple[_Layout, tuple[jax.Array, ...]]:
    """A shared array is one leaf for all kinds, even for one that has wrapped it in an adapter."""
    layouts = []
    leaves: list[jax.Array] = []
    keys: list[LeafKey] = []
    by_path: dict[str, int] = {}
    by_origin: dict[str, int] = {}
    for kind in kinds:
        structure, places = kind.structure, []
        for i, (path, shared) in enumerate(zip(structure.paths, kind.shared, strict=True)):
            place = len(keys)
            if shared and path not in by_path:
                earlier = by_origin.setdefault(structure.origins[i], place)
                is_same = earlier < place and known_equal(leaves[earlier], kind.arrays[i])
                by_path[path] = earlier if is_same else place
            places.append(by_path[path] if shared else place)
            if places[-1] == len(keys):
                keys.append(LeafKey(path, structure.is_state[i]))
                leaves.append(kind.arrays[i])
        layouts.append(_KindLayout(structure, kind.members, kind.shared, tuple(places)))
    return _Layout(tuple(layouts), tuple(keys)), tuple(leaves)
