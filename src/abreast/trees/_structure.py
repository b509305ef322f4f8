"""Splitting a pytree or module into its arrays and everything else."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees._equality import static_key
from abreast.trees._modules import Opened, PyTree, opener, rules_for

KeyPath = tuple[Hashable, ...]
Signature = tuple[tuple[int, ...], Any, bool]


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OUSMm"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, complex)


def is_inexact(value: Any) -> bool:
    """Whether `value` is an array of a type that has gradients."""
    return is_array(value) and jnp.issubdtype(value.dtype, np.inexact)


def signature(array: Any) -> Signature:
    """Shape, dtype and weakness: all that a trace can see of an array."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return array.shape, dtype, getattr(array, "weak_type", False)


def describe(value: Any) -> str:
    """A short account of a leaf, for error messages."""
    if is_array(value) or isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A tree with its arrays taken out. Equal structures behave alike given equal arrays."""

    treedef: Any
    key_paths: tuple[KeyPath, ...]
    statics: tuple[Any, ...]  # one for each leaf; None where an array goes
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

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    @functools.cached_property
    def paths(self) -> tuple[str, ...]:
        """The path of each array."""
        return tuple(jax.tree_util.keystr(self.key_paths[slot]) for slot in self.slots)

    @functools.cached_property
    def is_state(self) -> tuple[bool, ...]:
        """For each array, whether a module above it declares it to be state."""
        ancestors = list(node_types(self.treedef))
        return tuple(
            any(
                rules_for(cls).is_state(key)
                for cls, key in zip(ancestors[slot], self.key_paths[slot], strict=True)
            )
            for slot in self.slots
        )

    def leaves(self, arrays: Sequence[Any]) -> list[Any]:
        leaves = list(self.statics)
        for slot, array in zip(self.slots, arrays, strict=True):
            leaves[slot] = array
        return leaves

    def build(self, arrays: Sequence[Any]) -> PyTree:
        """The original tree, with `arrays` in place of its own."""
        tree = self.treedef.unflatten(self.leaves(arrays))
        return close_modules(tree) if self.needs_closing else tree

    def arrays_only(self, arrays: Sequence[Any]) -> PyTree:
        """A tree that optax can work on: None stands for every static leaf."""
        by_slot = dict(zip(self.slots, arrays, strict=True))
        return self.treedef.unflatten([by_slot.get(i) for i in range(len(self.statics))])


def flatten(
    tree: PyTree,
    is_dynamic: Callable[[Any], bool] = is_array,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[Structure, list[Any]]:
    """The structure of `tree` and its arrays, or the leaves that `is_dynamic` picks."""

    def stops_at(node: Any) -> bool:
        return is_leaf is not None and is_leaf(node)

    def must_open(node: Any) -> bool:
        return opener(node) is not None and not stops_at(node)

    pairs, treedef = jax.tree.flatten_with_path(tree, lambda n: stops_at(n) or must_open(n))
    needs_closing = any(must_open(leaf) for _, leaf in pairs)
    if needs_closing:
        opened = jax.tree.unflatten(treedef, _open_all(pairs, must_open))
        pairs, treedef = jax.tree.flatten_with_path(opened, stops_at)
    dynamic = {i: leaf for i, (_, leaf) in enumerate(pairs) if is_dynamic(leaf)}
    statics = tuple(None if i in dynamic else leaf for i, (_, leaf) in enumerate(pairs))
    key_paths = tuple(path for path, _ in pairs)
    structure = Structure(treedef, key_paths, statics, tuple(dynamic), needs_closing)
    return structure, list(dynamic.values())


def _open_all(pairs: Sequence[tuple[KeyPath, Any]], must_open: Callable[[Any], bool]) -> list[Any]:
    leaves = []
    holders: dict[int, str] = {}
    for key_path, leaf in pairs:
        if must_open(leaf) and (open_module := opener(leaf)):
            leaf, path = open_module(leaf), jax.tree_util.keystr(key_path)
            for part in leaf.mutable_parts():
                if holders.setdefault(id(part), path) != path:
                    raise ValueError(
                        f"The modules at {holders[id(part)]} and {path} share a variable, and a "
                        "plain container cannot keep that tie. Put both inside one module."
                    )
        leaves.append(leaf)
    return leaves


def close_modules(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: node.close() if isinstance(node, Opened) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Opened),
    )


def node_types(treedef: Any, above: tuple[type, ...] = ()) -> Iterator[tuple[type, ...]]:
    """For each leaf, the types of the nodes from the root down to it."""
    node = treedef.node_data()
    if node is None:
        yield above
    else:
        for child in treedef.children():
            yield from node_types(child, (*above, node[0]))


def first_difference(one: Structure, other: Structure) -> tuple[str, str, str]:
    """A path at which two unequal structures differ, and what each has there."""

    def contents(structure: Structure) -> dict[str, tuple[Hashable, str]]:
        return {
            jax.tree_util.keystr(path): (
                static_key(value),
                "an array" if i in structure.slots else describe(value),
            )
            for i, (path, value) in enumerate(
                zip(structure.key_paths, structure.statics, strict=True)
            )
        }

    ours, theirs = contents(one), contents(other)
    for path in {**ours, **theirs}:
        a, b = (side.get(path, (None, "nothing")) for side in (ours, theirs))
        if a[0] != b[0]:
            return path or "the root", a[1], b[1]
    return _first_unequal_node(one.treedef, other.treedef, one.key_paths)


def _first_unequal_node(
    one: Any, other: Any, key_paths: Sequence[KeyPath], depth: int = 0
) -> tuple[str, str, str]:
    if static_key(one.node_data()) == static_key(other.node_data()):
        start = 0
        for a, b in zip(one.children(), other.children(), strict=False):
            if static_key(a) != static_key(b) and a.num_leaves:
                return _first_unequal_node(a, b, key_paths[start:], depth + 1)
            start += a.num_leaves
    path = jax.tree_util.keystr(key_paths[0][:depth]) if key_paths else ""
    first, second = (t.node_data()[0].__name__ if t.node_data() else "leaf" for t in (one, other))
    settings = " with other static fields" if first == second else ""
    return path or "the root", f"a {first}", f"a {second}{settings}"
