"""How the driver stores arrays.

They are flat and by name, with keys as their raw data, so that the host can cut, join and save them
without compiling anything.
"""

import re
from collections.abc import Hashable, Iterable

import jax

from abreast.trees import PyTree, is_key, signature

_LONGEST_NAME = 120  # a name is also a folder's, in a checkpoint


def array_names(paths: Iterable[str]) -> tuple[str, ...]:
    """A plain and distinct name for each path, such as `layers.0.bias`."""
    names: dict[str, str] = {}
    for path in paths:
        name = ".".join(re.findall(r"\w+", path, re.ASCII))[-_LONGEST_NAME:] or "value"
        if name.lower() in names:
            name = f"{name}-{len(names)}"
        names[name.lower()] = name
    return tuple(names.values())


def named_leaves(tree: PyTree) -> tuple[tuple[str, ...], jax.tree_util.PyTreeDef]:
    """A name for each leaf, in order, and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    return array_names(jax.tree_util.keystr(path) for path, _ in pairs), structure


def trace_key(fn: Hashable, args: PyTree) -> Hashable:
    """Equal for the calls that one trace serves."""
    arrays, tree = jax.tree.flatten(args)
    return fn, tree, tuple(map(signature, arrays))


def stored(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def stored_types(types: PyTree) -> PyTree:
    return jax.tree.map(lambda t: jax.eval_shape(jax.random.key_data, t) if is_key(t) else t, types)


def with_keys(tree: PyTree, types: PyTree) -> PyTree:
    """The reverse of `stored`."""

    def wrapped(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    return jax.tree.map(wrapped, tree, types)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(new: jax.Array, old: jax.Array) -> jax.Array:
        is_same = jax.typeof(new).dtype == old.dtype and not jax.typeof(new).weak_type
        return new if is_same else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, tree, like)
