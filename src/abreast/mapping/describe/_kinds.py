"""Tracing a mapped function once for each kind of member."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, mapped_aval
from jax.tree_util import PyTreeDef

from abreast.mapping._job import OutAxis
from abreast.mapping.describe._arguments import Argument, split_by_prefix
from abreast.mapping.describe._builder import Input
from abreast.mapping.describe._lost_changes import Snapshot
from abreast.programs import trace
from abreast.trees import PyTree, Structure, flatten, is_array, is_module, is_number


class ReturnedModule(NamedTuple):
    """A module in a result. Each array is an output of the program or a leaf that stays shared."""

    structure: Structure
    outputs: tuple[int | None, ...]
    shared: tuple[jax.Array | None, ...]


class Returned(NamedTuple):
    """The part of a result under one entry of `out_axes`; `values` are outputs and modules."""

    path: str
    axis: OutAxis
    structure: Structure
    values: tuple[int | ReturnedModule, ...]


class TracedKind(NamedTuple):
    members: tuple[int, ...]
    program: Jaxpr
    inputs: list[Input]
    prefix: PyTreeDef  # the structure of `out_axes`
    returned: list[Returned]
    is_function: bool  # some column holds no array, so its members may differ by closure alone


def trace_kind(
    call: Callable[[list[PyTree]], PyTree],
    arguments: Sequence[Argument],
    members: tuple[int, ...],
    out_axes: PyTree,
    axis_env: list[tuple[Hashable, int]] | None,
) -> TracedKind:
    views = [[column.view(members) for column in argument.columns] for argument in arguments]
    inputs = [item for row in views for view in row for item in view.inputs]
    found = []

    def flat_call(*arrays: jax.Array) -> list[jax.Array]:
        given = iter(arrays)
        values = [
            argument.build([view.build([next(given) for _ in view.inputs]) for view in row])
            for argument, row in zip(arguments, views, strict=True)
        ]
        snapshots = list(map(Snapshot, [argument.name for argument in arguments], values))
        result = call(values)
        for snapshot in snapshots:
            snapshot.check_no_change_is_lost(result)
        shared = {id(x): i.array for x, i in zip(arrays, inputs, strict=True) if i.axis is None}
        outputs, prefix, returned = _flatten_result(result, out_axes, shared)
        found.append((prefix, returned))
        return outputs

    types = [member_type(item.array, item.axis) for item in inputs]
    program, closed_over = trace(flat_call, types, axis_env)
    inputs += [Input(array) for array in closed_over]
    is_function = any(not view.inputs for row in views for view in row)
    return TracedKind(members, program, inputs, *found[0], is_function)


def member_type(array: object, *axes: int | None) -> ShapedArray:
    """The type of `array` without those axes."""
    aval: ShapedArray = jax.typeof(array)
    for axis in sorted((axis for axis in axes if axis is not None), reverse=True):
        aval = cast(ShapedArray, mapped_aval(aval.shape[axis], axis, aval))
    return aval


def _flatten_result(
    result: PyTree, out_axes: PyTree, shared: dict[int, jax.Array]
) -> tuple[list[jax.Array], PyTreeDef, list[Returned]]:
    """The program's outputs, the structure of `out_axes`, and what is under each of its entries."""
    outputs = []

    def output(array: jax.Array) -> int:
        outputs.append(array)
        return len(outputs) - 1

    def module(value: PyTree) -> ReturnedModule:
        structure, arrays = flatten(value)
        places = tuple(None if id(array) in shared else output(array) for array in arrays)
        return ReturnedModule(structure, places, tuple(shared.get(id(a)) for a in arrays))

    prefix, entries, subtrees = split_by_prefix("out_axes", out_axes, result)
    returned = []
    for (path, axis), subtree in zip(entries, subtrees, strict=True):
        if axis == 0:
            structure, leaves = flatten(subtree, _is_stackable, is_module)
        else:
            structure, leaves = flatten(subtree if axis is None else _numbers_as_arrays(subtree))
        values = tuple(module(leaf) if is_module(leaf) else output(leaf) for leaf in leaves)
        returned.append(Returned(jax.tree_util.keystr(path), axis, structure, values))
    return outputs, prefix, returned


def _is_stackable(leaf: object) -> bool:
    return is_array(leaf) or is_number(leaf) or is_module(leaf)


def _numbers_as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if is_number(x) else x, tree, is_leaf=is_module)
