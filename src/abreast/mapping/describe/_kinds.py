"""Tracing a mapped function once for each kind of member."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, mapped_aval
from jax.tree_util import PyTreeDef

from abreast.mapping._job import OutAxis
from abreast.mapping.describe._arguments import Argument, split_by_prefix
from abreast.mapping.describe._builder import Input
from abreast.mapping.describe._lost_changes import Snapshot, check_no_draw_is_lost
from abreast.programs import constants_in, trace
from abreast.support import check_integers_fit
from abreast.trees import (
    AROUND_TRACES,
    PyTree,
    Structure,
    flatten,
    is_array,
    is_inexact,
    is_module,
    is_number,
    load_adapters,
)

_ERRORS_WITH_A_MESSAGE = TypeError, ValueError, IndexError, FloatingPointError, AssertionError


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


class Call(NamedTuple):
    """A map's function, which takes one member's value of each argument, and its results' axes."""

    fn: Callable[[list[PyTree]], PyTree]
    arguments: Sequence[Argument]
    out_axes: PyTree


class _KindCall:
    """The call as a flat function of one row of each input of these members."""

    def __init__(self, call: Call, members: tuple[int, ...]) -> None:
        self._call = call
        self._views = [[column.view(members) for column in a.columns] for a in call.arguments]
        self.inputs = [item for row in self._views for view in row for item in view.inputs]
        self.is_function = any(not view.inputs for row in self._views for view in row)
        self.result: tuple[PyTreeDef, list[Returned]]
        self.lost_counts: list[str] = []

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        fn, arguments, out_axes = self._call
        given = iter(arrays)
        values = [
            argument.build([view.build([next(given) for _ in view.inputs]) for view in row])
            for argument, row in zip(arguments, self._views, strict=True)
        ]
        snapshots = list(map(Snapshot, [argument.name for argument in arguments], values))
        result = fn(values)
        for snapshot in snapshots:
            snapshot.check_no_change_is_lost(result, self.lost_counts)
        pairs = zip(arrays, self.inputs, strict=True)
        shared = {id(x): item.array for x, item in pairs if item.axis is None}
        outputs, prefix, returned = _flatten_result(result, out_axes, shared)
        self.result = prefix, returned
        return outputs


def trace_kind(
    call: Call, members: tuple[int, ...], axis_env: list[tuple[Hashable, int]] | None
) -> TracedKind:
    flat = _KindCall(call, members)
    types = [member_type(item.array, item.axis) for item in flat.inputs]
    load_adapters()
    with contextlib.ExitStack() as stack:
        for context in AROUND_TRACES:
            stack.enter_context(context())
        program, closed_over = trace(flat, types, axis_env)
    check_no_draw_is_lost(flat.lost_counts, program)
    _check_no_integer_wrapped(call.arguments, program, closed_over)
    inputs = [*flat.inputs, *map(Input, closed_over)]
    return TracedKind(members, program, inputs, *flat.result, flat.is_function)


def _check_no_integer_wrapped(
    arguments: Sequence[Argument], program: Jaxpr, closed_over: Sequence[jax.Array]
) -> None:
    """A function may use unmapped 64-bit integers in NumPy, but not hand large ones to JAX."""
    for name, array in (pair for argument in arguments for pair in argument.integers):
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        wrapped = np.extract(narrowed != array, narrowed)
        held = constants_in(program, closed_over) if wrapped.size else []
        if any(x.dtype == wrapped.dtype and np.isin(x, wrapped).any() for x in held):
            check_integers_fit(name, array)


def run_member(call: Call, member: int) -> TracedKind:
    """Runs it on its values. What is left for the job is a program that hands on its results."""
    flat = _KindCall(call, (member,))
    outputs = list(map(jnp.asarray, flat(*(item.only_row() for item in flat.inputs))))
    if flat.lost_counts and member == 0:
        # Only a trace shows whether the draws were used. Code for values may not have one.
        with contextlib.suppress(jax.errors.JAXTypeError):
            trace_kind(call, (member,), None)
    program, _ = trace(lambda *arrays: arrays, outputs)
    return TracedKind((member,), program, list(map(Input, outputs)), *flat.result, True)


@contextlib.contextmanager
def naming(who: str) -> Iterator[None]:
    """Adds to an error which members it is about. Its type and traceback stay."""
    try:
        yield
    except Exception as error:
        note = f"This happened in {who}."
        if type(error) in _ERRORS_WITH_A_MESSAGE and list(map(type, error.args)) == [str]:
            error.args = (f"{error}\n{note}",)
        else:
            error.add_note(note)
        raise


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
        check_integers_fit("A result of the mapped function", array)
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
        if axis == "mean":
            leaves = list(map(_as_inexact, leaves))
        values = tuple(module(leaf) if is_module(leaf) else output(leaf) for leaf in leaves)
        returned.append(Returned(jax.tree_util.keystr(path), axis, structure, values))
    return outputs, prefix, returned


def _is_stackable(leaf: object) -> bool:
    return is_array(leaf) or is_number(leaf) or is_module(leaf)


def _as_inexact(array: jax.Array) -> jax.Array:
    """A sum of integers could overflow on the way to their mean."""
    return array if is_inexact(array) else jnp.asarray(array, float)


def _numbers_as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if is_number(x) else x, tree, is_leaf=is_module)
