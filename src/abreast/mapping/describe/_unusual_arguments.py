"""Values that are no arrays, but that `jax.vmap` maps: Refs, and types with a rule of their own."""

from collections.abc import Callable

import jax
from jax.tree_util import PyTreeDef

from abreast.mapping._job import OutAxis
from abreast.programs import types_with_vmap_rule
from abreast.trees import PyTree, Structure, flatten, is_array, node_types


def has_vmap_rule(value: object) -> bool:
    return type(value) in types_with_vmap_rule()


def is_mapped_specially(value: object) -> bool:
    return has_vmap_rule(value) or isinstance(value, jax.Ref)


def sliced_by_its_rule(name: str, value: PyTree, axis: int) -> tuple[Structure, list[jax.Array]]:
    """The structure of one member's slice, and its arrays with the members on axis 0."""
    refusal = TypeError(
        f"{name} is a {type(value).__name__}, which has its own rule for jax.vmap and is no pytree "
        "of arrays. Map over the arrays in it, and build it inside the function."
    )
    found = []

    def arrays_of(member: PyTree) -> list[jax.Array]:
        structure, arrays = flatten(member)
        found.append(structure)
        return arrays

    leaves = jax.tree.leaves(value)
    if not leaves or not all(map(is_array, leaves)):
        raise refusal
    arrays = jax.vmap(arrays_of, in_axes=axis)(value)
    if not arrays:
        raise refusal
    return found[0], arrays


def rebuilder(structure: Structure, path: str, axis: OutAxis) -> Callable[[list[PyTree]], PyTree]:
    """From the joined arrays of a result to the result, with each such type joined by its rule."""
    types = types_with_vmap_rule()
    if (
        axis is None
        or not types
        or not any(c in types for p in node_types(structure.treedef) for c in p)
    ):
        return structure.build
    if not isinstance(axis, int):
        raise TypeError(
            f"result{path} holds a type with its own rule for jax.vmap, such as a sparse matrix, "
            f"which has no {axis}. Stack it, or return it as an array."
        )

    def joined(node: PyTree) -> PyTree:
        if not has_vmap_rule(node):
            return node
        treedef: PyTreeDef
        arrays, treedef = jax.tree.flatten(node)
        return jax.vmap(treedef.unflatten, in_axes=axis, out_axes=axis)(arrays)

    return lambda arrays: jax.tree.map(joined, structure.build(arrays), is_leaf=has_vmap_rule)
