"""`chunked_multihead_map`: a function of one example and one head, over all pairs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping._engine import execute
from abreast.mapping._job import Reduction
from abreast.mapping._options import checked_options
from abreast.mapping.describe import (
    Input,
    Work,
    build_job,
    check_no_change_is_lost,
    member_type,
    snapshot,
    split_by_prefix,
)
from abreast.programs import evaluate, pull_back, trace
from abreast.support import checked_count
from abreast.trees import (
    PyTree,
    Structure,
    describe,
    flatten,
    is_inexact,
    is_module,
    is_number,
    signature,
)


class _Leaf(NamedTuple):
    name: str
    array: Any
    has_batch: bool
    has_head: bool

    @property
    def axes(self) -> tuple[int | None, int | None]:
        return 0 if self.has_batch else None, int(self.has_batch) if self.has_head else None

    @property
    def reductions(self) -> tuple[Reduction, Reduction]:
        return "stack" if self.has_batch else "sum", "stack" if self.has_head else "sum"


def chunked_multihead_map(
    fun: Callable[..., PyTree],
    in_has_batch_dim: Any,
    in_has_head_dim: Any,
    out_has_batch_dim: Any,
    out_has_head_dim: Any,
    num_parallel_heads: int | None = None,
    use_python_loop: bool = False,
    grad: PyTree | None = None,
    *,
    memory: int | float | str | None = None,
) -> Callable[..., PyTree]:
    """Maps `fun`, which handles one example and one head, over all examples and heads.

    The four flags are pytree prefixes of booleans, over the tuple of arguments and over the
    result. An argument has a batch axis, a head axis, both (batch first) or neither. A result has
    at least one of the two, and is summed over the other if it lacks it.

    Args:
        fun: the function of one (example, head) pair.
        in_has_batch_dim: which arguments have a batch axis.
        in_has_head_dim: which arguments have a head axis.
        out_has_batch_dim: which results keep the batch axis.
        out_has_head_dim: which results keep the head axis.
        num_parallel_heads: the most pairs alive at once; it need not divide anything.
        use_python_loop: whether to write the steps out instead of looping over them.
        grad: a cotangent of the result. The call then returns `(outputs, input_gradients)` from
            one pass, with None for an input that has no gradient.
        memory: a budget for scratch, as for `map`.

    >>> x, w = jnp.ones((2, 5)), jnp.ones((3, 5))  # 2 examples, 3 heads
    >>> chunked_multihead_map(jnp.dot, (True, False), (False, True), True, False)(x, w).tolist()
    [15.0, 15.0]
    """
    check_multihead_limits(num_parallel_heads, memory)
    strategy = "loop" if use_python_loop else "auto"
    options = checked_options(num_parallel_heads, memory, strategy, differentiable=grad is None)

    @functools.wraps(fun, updated=())
    def mapped(*args: Any) -> PyTree:
        in_flags = (tuple(f) if type(f) is list else f for f in (in_has_batch_dim, in_has_head_dim))
        structure, inputs = _flagged("in", "args", args, *in_flags)
        sizes = _common_size(inputs, 0, "batch"), _common_size(inputs, 1, "head")
        found: list[Any] = []

        def one_pair(*arrays: Any) -> list[Any]:
            given = structure.build(arrays)
            before = snapshot(given)
            result = fun(*given)
            check_no_change_is_lost("args", before, given, result)
            result = jax.tree.map(lambda y: jnp.asarray(y) if is_number(y) else y, result)
            shape, leaves = _flagged("out", "result", result, out_has_batch_dim, out_has_head_dim)
            types = [jax.ShapeDtypeStruct(*signature(leaf.array)[:2]) for leaf in leaves]
            found.extend((shape, [y._replace(array=t) for y, t in zip(leaves, types, strict=True)]))
            return [leaf.array for leaf in leaves]

        program, closed_over = trace(one_pair, [member_type(x.array, *x.axes) for x in inputs])
        result_structure, outputs = found
        _check_axes(inputs, outputs)
        feeds = [*inputs, *(_Leaf("", array, False, False) for array in closed_over)]
        moved = [i for i, leaf in enumerate(inputs) if is_inexact(leaf.array) and grad is not None]
        if grad is not None:
            cotangents = _cotangents(grad, result_structure, outputs, sizes)
            program, feeds = _with_gradients(program, feeds, moved, cotangents)

        reductions = tuple(leaf.reductions for leaf in [*outputs, *(inputs[i] for i in moved)])
        work = Work(program, sizes, [Input(x.array, x.axes) for x in feeds], reductions)
        arrays = execute(*build_job([work]), options)
        result = result_structure.build(arrays[: len(outputs)])
        if grad is None:
            return result
        gradients = dict(zip(moved, arrays[len(outputs) :], strict=True))
        return result, structure.arrays_only([gradients.get(i) for i in range(len(inputs))])

    return mapped


def check_multihead_limits(num_parallel_heads: Any, memory: Any) -> None:
    if num_parallel_heads is not None:
        checked_count("num_parallel_heads", num_parallel_heads)
        if memory is not None:
            raise ValueError("Give `num_parallel_heads` or `memory`, not both.")
    checked_options(None, memory, "auto")


def _flagged(side: str, name: str, tree: PyTree, *prefixes: Any) -> tuple[Structure, list[_Leaf]]:
    structure, arrays = flatten(tree)
    batch, head = (
        _flag_of_each_array(f"{side}_has_{axis}_dim", name, prefix, tree)
        for axis, prefix in zip(("batch", "head"), prefixes, strict=True)
    )
    names = [name + path for path in structure.paths]
    leaves = [_Leaf(*parts) for parts in zip(names, arrays, batch, head, strict=True)]
    for leaf in leaves:
        if side == "in" and leaf.array.ndim < leaf.has_batch + leaf.has_head:
            raise ValueError(
                f"{leaf.name} is {describe(leaf.array)}, which has too few axes for its flags "
                f"(batch {leaf.has_batch}, head {leaf.has_head}). Set a flag to False."
            )
    return structure, leaves


def _flag_of_each_array(argument: str, name: str, prefix: Any, tree: PyTree) -> list[bool]:
    _, entries, subtrees = split_by_prefix(argument, prefix, tree)
    flags = []
    for (keys, flag), subtree in zip(entries, subtrees, strict=True):
        path = jax.tree_util.keystr(keys)
        if not isinstance(flag, bool | np.bool_) and subtree is not None:
            raise TypeError(f"{argument}{path} must be True or False, not {flag!r}.")
        if flag and (numbers := list(filter(is_number, jax.tree.leaves(subtree, is_module)))):
            raise ValueError(
                f"`{argument}` is True for {name}{path}, but the Python value {numbers[0]!r} there "
                "has no axis. Give it False, or pass an array."
            )
        flags += [bool(flag)] * len(flatten(subtree)[1])
    return flags


def _common_size(inputs: Sequence[_Leaf], which: int, word: str) -> int:
    sizes = [(x.name, x.array.shape[axis]) for x in inputs if (axis := x.axes[which]) is not None]
    if not sizes and word == "head":
        raise ValueError(
            "No argument has a head axis, so the number of heads is unknown. Set "
            "`in_has_head_dim` to True for at least one array, or use ab.vmap over examples."
        )
    for name, size in sizes:
        if size != sizes[0][1]:
            raise ValueError(
                f"{name} has a {word} axis of {size}, but {sizes[0][0]} has {sizes[0][1]}. They "
                f"must agree; check `in_has_{word}_dim`, and that the batch axis comes first."
            )
    return int(sizes[0][1]) if sizes else 1


def _check_axes(inputs: Sequence[_Leaf], outputs: Sequence[_Leaf]) -> None:
    for leaf in outputs:
        if not (leaf.has_batch or leaf.has_head):
            raise ValueError(
                f"{leaf.name} has neither a batch axis nor a head axis. Set `out_has_batch_dim` "
                "or `out_has_head_dim` to True for it, and sum that axis afterwards."
            )
        if leaf.has_batch and not any(x.has_batch for x in inputs):
            raise ValueError(
                f"{leaf.name} has a batch axis, but no argument has one. Set `in_has_batch_dim` "
                "to True for at least one array."
            )


def _cotangents(
    grad: PyTree, structure: Structure, outputs: Sequence[_Leaf], sizes: tuple[int, int]
) -> dict[int, _Leaf]:
    """The cotangent of each floating output, which has the axes of that output."""
    try:
        given = structure.treedef.flatten_up_to(grad)
    except (TypeError, ValueError):
        raise ValueError(
            f"`grad` must have the result's structure, {structure.treedef}, but has "
            f"{jax.tree.structure(grad)}."
        ) from None
    cotangents = {}
    for i, (slot, leaf) in enumerate(zip(structure.slots, outputs, strict=True)):
        if not is_inexact(leaf.array) or given[slot] is None:
            continue
        shape = (*sizes[: leaf.has_batch], *sizes[1:][: leaf.has_head], *leaf.array.shape)
        if np.shape(given[slot]) != shape:
            raise ValueError(
                f"`grad` has shape {np.shape(given[slot])} for {leaf.name}, which has shape "
                f"{shape}. Give a cotangent of that shape."
            )
        cotangents[i] = leaf._replace(array=jnp.asarray(given[slot], leaf.array.dtype))
    return cotangents


def _with_gradients(
    program: Any, feeds: list[_Leaf], moved: Sequence[int], cotangents: dict[int, _Leaf]
) -> tuple[Any, list[_Leaf]]:
    """A program that also pulls one pair's cotangents back to the inputs in `moved`."""

    def with_gradients(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(cotangents, arrays[len(feeds) :], strict=True))
        run = functools.partial(evaluate, program)
        outputs, gradients = pull_back(run, arrays[: len(feeds)], moved, given)
        return outputs + gradients

    inputs = [*feeds, *cotangents.values()]
    whole, closed_over = trace(with_gradients, [member_type(x.array, *x.axes) for x in inputs])
    return whole, [*inputs, *(_Leaf("", array, False, False) for array in closed_over)]
