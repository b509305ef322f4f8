"""Tracing a mapped function once for each kind of member."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, mapped_aval

from abreast.mapping._job import OutAxis
from abreast.mapping.describe._arguments import Argument, split_by_prefix
from abreast.mapping.describe._builder import Input
from abreast.mapping.describe._lost_changes import check_no_change_is_lost, snapshot
from abreast.programs import Fingerprint, trace
from abreast.trees import (
    Structure,
    flatten,
    is_array,
    is_module,
    is_number,
    positions_of_equals,
    stack_arrays,
    static_key,
    take_rows,
)


class ReturnedModule(NamedTuple):
    """A module in a result. Each array is an output of the program or a leaf that stays shared."""

    structure: Structure
    outputs: tuple[int | None, ...]
    shared: tuple[Any, ...]


class Returned(NamedTuple):
    """The part of a result under one entry of `out_axes`; `values` are outputs and modules."""

    path: str
    axis: OutAxis
    structure: Structure
    values: tuple[int | ReturnedModule, ...]


@dataclasses.dataclass(frozen=True)
class TracedKind:
    members: tuple[int, ...]
    program: Jaxpr
    inputs: list[Input]
    prefix: Any  # the structure of `out_axes`
    returned: list[Returned]
    is_function: bool  # some column holds no array, so its members may differ by closure alone


def trace_kind(
    call: Callable[[list[Any]], Any],
    arguments: Sequence[Argument],
    members: tuple[int, ...],
    out_axes: Any,
    axis: tuple[Hashable, int] | None,
) -> TracedKind:
    views = [[column.view(members) for column in argument.columns] for argument in arguments]
    inputs = [item for row in views for view in row for item in view.inputs]
    found: list[Any] = []

    def flat_call(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        values = [
            argument.build([view.build([next(given) for _ in view.inputs]) for view in row])
            for argument, row in zip(arguments, views, strict=True)
        ]
        before = [snapshot(value) for value in values]
        result = call(values)
        for argument, value, old in zip(arguments, values, before, strict=True):
            check_no_change_is_lost(argument.name, old, value, result)
        shared = {id(x): i.array for x, i in zip(arrays, inputs, strict=True) if i.axis is None}
        outputs: list[Any] = []
        found.extend(_flatten_result(result, out_axes, shared, outputs))
        return outputs

    types = [member_type(item.array, item.axis) for item in inputs]
    program, closed_over = trace(flat_call, types, axis_env=axis and [axis])
    inputs += [Input(array) for array in closed_over]
    is_function = any(not view.inputs for row in views for view in row)
    prefix, returned = found
    return TracedKind(members, program, inputs, prefix, returned, is_function)


def member_type(array: Any, *axes: int | None) -> Any:
    aval = jax.typeof(array)
    for axis in sorted((axis for axis in axes if axis is not None), reverse=True):
        aval = mapped_aval(aval.shape[axis], axis, aval)
    return aval


def _flatten_result(
    result: Any, out_axes: Any, shared: dict[int, Any], outputs: list[Any]
) -> tuple[Any, list[Returned]]:
    def output(array: Any) -> int:
        outputs.append(array)
        return len(outputs) - 1

    def module(value: Any) -> ReturnedModule:
        structure, arrays = flatten(value)
        places = tuple(None if id(array) in shared else output(array) for array in arrays)
        return ReturnedModule(structure, places, tuple(shared.get(id(a)) for a in arrays))

    prefix, entries, subtrees = split_by_prefix("out_axes", out_axes, result)
    returned = []
    for (path, axis), subtree in zip(entries, subtrees, strict=True):
        if axis == 0:
            structure, leaves = flatten(
                subtree, lambda x: is_array(x) or is_number(x) or is_module(x), is_module
            )
        else:
            structure, leaves = flatten(subtree if axis is None else _numbers_as_arrays(subtree))
        values = tuple(module(leaf) if is_module(leaf) else output(leaf) for leaf in leaves)
        returned.append(Returned(jax.tree_util.keystr(path), axis, structure, values))
    return prefix, returned


def _numbers_as_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x) if is_number(x) else x, tree, is_leaf=is_module)


def merge_alike(kinds: Sequence[TracedKind]) -> list[TracedKind]:
    """Batches lone members whose traces prove them one function over different arrays."""

    def key(kind: TracedKind) -> Hashable:
        can_merge = len(kinds) > 1 and kind.is_function and len(kind.members) == 1
        return _proof(kind) if can_merge else id(kind)

    groups = [[kinds[i] for i in group] for group in positions_of_equals(map(key, kinds))]
    return [alike[0] if len(alike) == 1 else _merged(alike) for alike in groups]


def _proof(kind: TracedKind) -> Hashable:
    def key(value: int | ReturnedModule) -> Hashable:
        return value if isinstance(value, int) else (*value[:2], *map(id, value.shared))

    results = tuple((part.structure, *map(key, part.values)) for part in kind.returned)
    return Fingerprint(kind.program), results


def _merged(alike: Sequence[TracedKind]) -> TracedKind:
    columns = zip(*(kind.inputs for kind in alike), strict=True)
    members = tuple(kind.members[0] for kind in alike)
    return dataclasses.replace(alike[0], members=members, inputs=list(map(_merged_input, columns)))


def _merged_input(column: Sequence[Input]) -> Input:
    first = column[0]
    if all(item.axis is None for item in column):
        if all(item.array is first.array for item in column):
            return first
        key = static_key(first.array)
        if all(static_key(item.array) == key for item in column):
            return first
    elif all(item.array is first.array and item.axis == first.axis for item in column):
        rows = tuple((item.rows or (0,))[0] for item in column)
        return Input(first.array, first.axes, rows)
    return Input(stack_arrays([_lone_value(item) for item in column]), (0,))


def _lone_value(item: Input) -> Any:
    if item.axis is None:
        return item.array
    return take_rows(item.array, item.rows or (0,), item.axis).squeeze(item.axis)
