"""`chunked_multihead_map`: a function of one example and one head, over all pairs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from abreast.mapping._engine import execute, is_jit_disabled
from abreast.mapping._job import Reduction
from abreast.mapping._options import checked_options
from abreast.mapping.describe import (
    Input,
    Snapshot,
    Work,
    build_job,
    is_mapped_specially,
    member_type,
    naming,
    split_by_prefix,
)
from abreast.programs import FlatFunction, evaluate, pull_back, refusing_draws, trace, type_of
from abreast.support import check_integers_fit, checked_count, is_symbolic
from abreast.trees import (
    PyTree,
    Structure,
    can_call_again,
    describe,
    flatten,
    is_inexact,
    is_module,
    is_number,
)


class _Leaf(NamedTuple):
    """An array among the arguments or the results, and its two flags."""

    name: str
    has_batch: bool
    has_head: bool

    @property
    def axes(self) -> tuple[int | None, int | None]:
        head_axis = 1 if self.has_batch else 0
        return 0 if self.has_batch else None, head_axis if self.has_head else None

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return tuple("sum" if axis is None else "stack" for axis in self.axes)


def chunked_multihead_map(
    fun: Callable[..., PyTree],
    in_has_batch_dim: PyTree,
    in_has_head_dim: PyTree,
    out_has_batch_dim: PyTree,
    out_has_head_dim: PyTree,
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

    Returns:
        A function of all examples and heads. Where `fun` gives shape `(...)`, it gives
        `(examples, heads, ...)`, less the axis that a result's flags leave out.

    >>> x, w = jnp.ones((2, 5)), jnp.ones((3, 5))  # 2 examples, 3 heads
    >>> chunked_multihead_map(jnp.dot, (True, False), (False, True), True, False)(x, w).tolist()
    [15.0, 15.0]
    """
    check_multihead_limits(num_parallel_heads, memory)
    strategy = "loop" if use_python_loop else "auto"
    options = checked_options(num_parallel_heads, memory, strategy, differentiable=grad is None)
    in_flags = [tuple(f) if type(f) is list else f for f in (in_has_batch_dim, in_has_head_dim)]
    out_flags = [out_has_batch_dim, out_has_head_dim]

    @functools.wraps(fun, updated=())
    def mapped(*args: PyTree) -> PyTree:
        structure, arrays, given = _flagged("in", "args", args, in_flags)
        inputs = [Input(array, leaf.axes) for array, leaf in zip(arrays, given, strict=True)]
        sizes = _common_size(given, arrays, "batch"), _common_size(given, arrays, "head")
        found = []

        def one_pair(fun: Callable[..., PyTree], *arrays: jax.Array) -> list[jax.Array]:
            values = structure.build(arrays)
            snapshot = Snapshot("args", values)
            result = fun(*values)
            snapshot.check_no_change_is_lost(result)
            result = jax.tree.map(lambda y: jnp.asarray(y) if is_number(y) else y, result)
            tree, ys, leaves = _flagged("out", "result", result, out_flags)
            found.append((tree, leaves))
            return ys

        can_loop = grad is None and not is_symbolic(*sizes) and all(sizes)
        if can_loop and is_jit_disabled() and can_call_again():
            program, inputs = _ran_pairs(functools.partial(one_pair, fun), inputs, sizes)
        else:
            checked = refusing_draws("`fun`", fun)
            program, inputs = _traced(functools.partial(one_pair, checked), inputs)
        result_structure, returned = found[0]
        _check_axes(given, returned)
        moved = [i for i, array in enumerate(arrays) if is_inexact(array) and grad is not None]
        if grad is not None:
            cotangents = _cotangents(grad, result_structure, returned, program, sizes)
            program, inputs = _with_gradients(program, inputs, moved, cotangents)

        reductions = [leaf.reductions for leaf in [*returned, *(given[i] for i in moved)]]
        outputs = execute(*build_job([Work(program, sizes, inputs, reductions)]), options)
        result = result_structure.build(outputs[: len(returned)])
        if grad is None:
            return result
        gradients = dict(zip(moved, outputs[len(returned) :], strict=True))
        return result, structure.arrays_only([gradients.get(i) for i in range(len(arrays))])

    return mapped


def check_multihead_limits(num_parallel_heads: object, memory: object) -> None:
    if num_parallel_heads is not None:
        checked_count("num_parallel_heads", num_parallel_heads)
        if memory is not None:
            raise ValueError("Give `num_parallel_heads` or `memory`, not both.")
    checked_options(None, memory, "auto")


def _traced(fn: FlatFunction, inputs: list[Input]) -> tuple[Jaxpr, list[Input]]:
    """One pair's program, and its inputs, which end with the arrays that `fn` closed over."""
    program, closed_over = trace(fn, [member_type(item.array, *item.axes) for item in inputs])
    return program, [*inputs, *(Input(array, (None, None)) for array in closed_over)]


def _ran_pairs(
    fn: FlatFunction, inputs: list[Input], sizes: tuple[int, int]
) -> tuple[Jaxpr, list[Input]]:
    """Runs each pair on its values. What is left for the job is to hand on the results."""

    def part(item: Input, pair: tuple[int, int]) -> jax.Array:
        return item.array[tuple(i for i, at in zip(pair, item.axes, strict=True) if at is not None)]

    results = []
    for example, head in itertools.product(*map(range, sizes)):
        with naming(f"example {example}, head {head}"):
            results.append(fn(*(part(item, (example, head)) for item in inputs)))
    stacked = [jnp.stack(ys).reshape(*sizes, *ys[0].shape) for ys in zip(*results, strict=True)]
    return _traced(lambda *ys: list(ys), [Input(array, (0, 1)) for array in stacked])


def _flagged(
    side: str, name: str, tree: PyTree, prefixes: Sequence[PyTree]
) -> tuple[Structure, list[jax.Array], list[_Leaf]]:
    structure, arrays = flatten(tree)
    batch = _flag_of_each_array(f"{side}_has_batch_dim", name, prefixes[0], tree)
    head = _flag_of_each_array(f"{side}_has_head_dim", name, prefixes[1], tree)
    leaves = list(map(_Leaf, [name + path for path in structure.paths], batch, head))
    for leaf, array in zip(leaves, arrays, strict=True):
        check_integers_fit(leaf.name, array)
        if side == "in" and array.ndim < leaf.has_batch + leaf.has_head:
            raise ValueError(
                f"{leaf.name} is {describe(array)}, which has too few axes for its flags "
                f"(batch {leaf.has_batch}, head {leaf.has_head}). Set a flag to False."
            )
    return structure, arrays, leaves


def _flag_of_each_array(argument: str, name: str, prefix: PyTree, tree: PyTree) -> list[bool]:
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
        if flag and any(map(is_mapped_specially, jax.tree.leaves(subtree, is_mapped_specially))):
            raise TypeError(
                f"`{argument}` is True for {name}{path}, which holds a Ref or a type with its own "
                "rule for jax.vmap. Only arrays can have such axes: pass those, or use ab.vmap."
            )
        flags += [bool(flag)] * len(flatten(subtree)[1])
    return flags


def _common_size(leaves: Sequence[_Leaf], arrays: Sequence[jax.Array], word: str) -> int:
    axes = [leaf.axes[0 if word == "batch" else 1] for leaf in leaves]
    triples = zip(leaves, arrays, axes, strict=True)
    sizes = [(leaf.name, array.shape[axis]) for leaf, array, axis in triples if axis is not None]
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
    return sizes[0][1] if sizes else 1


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
    grad: PyTree, structure: Structure, outputs: list[_Leaf], program: Jaxpr, sizes: tuple[int, int]
) -> dict[int, Input]:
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
        aval = type_of(program.outvars[i])
        if not jnp.issubdtype(aval.dtype, np.inexact) or given[slot] is None:
            continue
        shape = (*itertools.compress(sizes, [leaf.has_batch, leaf.has_head]), *aval.shape)
        if np.shape(given[slot]) != shape:
            raise ValueError(
                f"`grad` has shape {np.shape(given[slot])} for {leaf.name}, which has shape "
                f"{shape}. Give a cotangent of that shape."
            )
        cotangents[i] = Input(jnp.asarray(given[slot], aval.dtype), leaf.axes)
    return cotangents


def _with_gradients(
    program: Jaxpr, inputs: list[Input], moved: Sequence[int], cotangents: dict[int, Input]
) -> tuple[Jaxpr, list[Input]]:
    """A program that also pulls one pair's cotangents back to the inputs in `moved`."""

    def with_gradients(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(cotangents, arrays[len(inputs) :], strict=True))
        run = functools.partial(evaluate, program)
        outputs, gradients = pull_back(run, arrays[: len(inputs)], moved, given)
        return outputs + gradients

    return _traced(with_gradients, [*inputs, *cotangents.values()])
