"""Splitting a pytree or module into its arrays and everything else."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef, keystr

from abreast.trees._equality import leaves_nothing_out, static_key
from abreast.trees._leaves import describe, is_array
from abreast.trees._modules import Opened, rules_for, rules_of
from abreast.trees._types import PyTree

KeyPath = tuple[Hashable, ...]


class Recomputing:
    """A dataclass whose cached properties, such as hashes, do not hold in a copy or a pickle."""

    def __getstate__(self) -> dict[str, object]:
        return self._without_cached(vars(self))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(self._without_cached(state))  # the first release pickled them

    def _without_cached(self, state: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in state.items() if not hasattr(type(self), name)}


@dataclasses.dataclass(frozen=True, eq=False)
class Structure(Recomputing):
    """A tree with its arrays taken out. Equal structures behave alike given equal arrays."""

    treedef: PyTreeDef
    key_paths: tuple[KeyPath, ...]
    statics: tuple[object, ...]  # one for each leaf; None where an array goes
    slots: tuple[int, ...]  # which leaves are arrays
    needs_closing: bool

    @functools.cached_property
    def _key(self) -> Hashable:
        return static_key(self.treedef), static_key(self.statics), self.slots

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    @leaves_nothing_out
    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    def __getstate__(self) -> dict[str, object]:
        # Modules know how to pickle themselves, but their treedefs may hold sentinels.
        state = super().__getstate__()
        del state["treedef"]
        return state | {"skeleton": self.treedef.unflatten([0] * len(self.statics))}

    def __setstate__(self, state: dict[str, object]) -> None:
        if "skeleton" in state:
            state["treedef"] = jax.tree.structure(state.pop("skeleton"))
        super().__setstate__(state)

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        """The path of each array."""
        return tuple(keystr(self.key_paths[slot]) for slot in self.slots)

    @functools.cached_property
    def is_state(self) -> tuple[bool, ...]:
        """For each array, whether a module above it declares it to be state."""
        ancestors = list(node_types(self.treedef))
        routes = (zip(ancestors[slot], self.key_paths[slot], strict=True) for slot in self.slots)
        return tuple(any(rules_for(cls).is_state(key) for cls, key in route) for route in routes)

    @functools.cached_property
    def origins(self) -> tuple[str, ...]:
        """For each array, the path that it had before any adapter was put around it."""
        ancestors, paths, origins = list(node_types(self.treedef)), set(self.paths), []
        for slot, path in zip(self.slots, self.paths, strict=True):
            for cls in ancestors[slot]:
                path = rules_for(cls).origin(path, paths)
            origins.append(path)
        return tuple(origins)

    def leaves(self, arrays: Sequence[object]) -> list[object]:
        leaves = list(self.statics)
        for slot, array in zip(self.slots, arrays, strict=True):
            leaves[slot] = array
        return leaves

    def build(self, arrays: Sequence[object]) -> PyTree:
        """The original tree, with `arrays` in place of its own."""
        tree = self.treedef.unflatten(self.leaves(arrays))
        return close_modules(tree) if self.needs_closing else tree

    def arrays_only(self, arrays: Sequence[object]) -> PyTree:
        """A tree that optax can work on: None stands for every static leaf."""
        by_slot = dict(zip(self.slots, arrays, strict=True))
        return self.treedef.unflatten([by_slot.get(i) for i in range(len(self.statics))])


def flatten(
    tree: PyTree,
    is_dynamic: Callable[[object], bool] = is_array,
    is_leaf: Callable[[PyTree], bool] = lambda node: False,
) -> tuple[Structure, list[Any]]:
    """The structure of `tree` and its arrays, or the leaves that `is_dynamic` picks."""

    def must_open(node: PyTree) -> bool:
        return rules_of(node).open is not None and not is_leaf(node)

    pairs, treedef = jax.tree.flatten_with_path(tree, lambda node: is_leaf(node) or must_open(node))
    needs_closing = any(must_open(leaf) for _, leaf in pairs)
    if needs_closing:
        opened = jax.tree.unflatten(treedef, _open_all(pairs, must_open))
        pairs, treedef = jax.tree.flatten_with_path(opened, is_leaf)
    dynamic = {i: leaf for i, (_, leaf) in enumerate(pairs) if is_dynamic(leaf)}
    statics = tuple(None if i in dynamic else leaf for i, (_, leaf) in enumerate(pairs))
    key_paths = tuple(path for path, _ in pairs)
    structure = Structure(treedef, key_paths, statics, tuple(dynamic), needs_closing)
    return structure, list(dynamic.values())


def _open_all(
    pairs: Sequence[tuple[KeyPath, PyTree]], must_open: Callable[[PyTree], bool]
) -> Iterator[PyTree]:
    holders: dict[int, str] = {}
    for key_path, leaf in pairs:
        if must_open(leaf) and (open_module := rules_of(leaf).open):
            leaf, path = open_module(leaf), keystr(key_path)
            for part in leaf.mutable_parts():
                if holders.setdefault(id(part), path) != path:
                    raise ValueError(
                        f"The modules at {holders[id(part)]} and {path} share a variable, and a "
                        "plain container cannot keep that tie. Put both inside one module."
                    )
        yield leaf


def close_modules(tree: PyTree) -> PyTree:
    def is_opened(node: PyTree) -> bool:
        return isinstance(node, Opened)

    return jax.tree.map(lambda x: x.close() if is_opened(x) else x, tree, is_leaf=is_opened)


def node_types(treedef: PyTreeDef, above: tuple[type, ...] = ()) -> Iterator[tuple[type, ...]]:
    """For each leaf, the types of the nodes from the root down to it."""
    node = treedef.node_data()
    if node is None:
        yield above
    else:
        for child in treedef.children():
            yield from node_types(child, (*above, node[0]))


def first_difference(one: Structure, other: Structure) -> tuple[str, str, str]:
    """A path at which two unequal structures differ, and what each has there."""

    ours, theirs = dict(_contents(one)), dict(_contents(other))
    for path in ours | theirs:
        our_key, our_text = ours.get(path, (None, "nothing"))
        their_key, their_text = theirs.get(path, (None, "nothing"))
        if our_key != their_key:
            return path or "the root", our_text, their_text
    return _first_unequal_node(one.treedef, other.treedef, one.key_paths)


def _contents(structure: Structure) -> Iterator[tuple[str, tuple[Hashable, str]]]:
    """Each leaf's path, with a key to compare the leaf by and a text to show for it."""
    for i, value in enumerate(structure.statics):
        text = "an array" if i in structure.slots else describe(value)
        yield keystr(structure.key_paths[i]), (static_key(value), text)


def _first_unequal_node(
    one: PyTreeDef, other: PyTreeDef, key_paths: Sequence[KeyPath], depth: int = 0
) -> tuple[str, str, str]:
    nodes = one.node_data(), other.node_data()
    if static_key(nodes[0]) == static_key(nodes[1]):
        start = 0
        for a, b in zip(one.children(), other.children(), strict=False):
            if static_key(a) != static_key(b) and a.num_leaves:
                return _first_unequal_node(a, b, key_paths[start:], depth + 1)
            start += a.num_leaves
    path = keystr(key_paths[0][:depth]) if key_paths else ""
    first, second = (node[0].__name__ if node else "leaf" for node in nodes)
    settings = " with other static fields" if first == second else ""
    return path or "the root", f"a {first}", f"a {second}{settings}"
