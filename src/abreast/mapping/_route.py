"""`route`: each example goes to its own expert, and pays for that one only.

Examples are sorted by expert and cut into blocks that belong to one expert each. The number of
blocks has a static bound, whatever the skew, so the engine can loop over them. A block runs at the
smallest of a few static sizes that holds it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping._maps import vmap
from abreast.mapping._members import Members
from abreast.programs import cached
from abreast.trees import Kind, PyTree, describe, is_array, is_inexact, is_key, kinds_of, listed

# As multiples of an expert's mean load: a cold expert, an even share with its noise, and hot ones.
_BLOCK_SIZES = (0.1875, 1.0625, 1.25, 2, 4)


class _Blocks(NamedTuple):
    expert: Any  # (blocks,)
    filled: Any  # (blocks,): how many rows are real; the rest repeat the last of those
    examples: Any  # (blocks, largest size)


def route(
    experts: Members,
    index: Any,
    x: PyTree,
    weights: Any = None,
    *,
    fn: Callable[[PyTree, PyTree], PyTree] | None = None,
) -> PyTree:
    """Sends example `i` to expert `index[i]`. No example is dropped, and shapes are static.

    Args:
        experts: a `Members` or a list, of one kind or several.
        index: integers of shape `(examples,)`, or `(examples, k)` with `weights`. One that is out
            of range raises if concrete, and gives NaN if traced.
        x: a pytree of arrays with examples on axis 0.
        weights: the shape of `index`. The result is the sum over k, weighted as given.
        fn: `fn(expert, x_i)` handles one example, with no batch axis. By default, `expert(x_i)`.

    >>> experts = Members([{"a": jnp.array(2)}, {"a": jnp.array(10)}])
    >>> route(experts, jnp.array([1, 0, 1]), jnp.arange(3), fn=lambda e, x: e["a"] + x).tolist()
    [10, 3, 12]
    """
    experts = experts if isinstance(experts, Members) else Members(listed("experts", experts))
    index = _checked_index(index, weights, len(experts))
    x = _checked_examples(x, len(index))
    apply = fn or (lambda expert, example: expert(example))
    choices = index.reshape(-1)
    per_example = math.prod(index.shape[1:])

    result = None
    for kind in kinds_of(experts):
        if choices.size:
            sizes = _block_sizes(choices.size, len(experts))
            blocks, places = cached(_sorter, sizes[-1])(choices, np.array(kind.members))
            blocks = blocks._replace(examples=blocks.examples // per_example)
            outputs = _run_blocks(apply, kind, blocks, sizes, x)
        else:
            empty = jax.tree.map(lambda a: a[:0], x)
            outputs, places = vmap(apply, (None, 0))(kind.member(0), empty), choices
        _check_agreement(result, outputs, kind)
        result = _picked(outputs, places, result)

    if weights is None:
        return result
    return jax.tree.map(functools.partial(_weighted_sum, jnp.asarray(weights)), result)


def _block_sizes(choices: int, experts: int) -> list[int]:
    return sorted({min(choices, math.ceil(choices / experts * size)) for size in _BLOCK_SIZES})


def _sorter(size: int) -> Callable[[jax.Array, np.ndarray], tuple[_Blocks, jax.Array]]:
    return jax.jit(functools.partial(_sort_into_blocks, size=size))


def _sort_into_blocks(choices: Any, experts: Any, size: int) -> tuple[_Blocks, Any]:
    """The blocks of `experts`, and each choice's row among them, or -1 if it chose another."""
    count = len(experts)
    local = jnp.searchsorted(experts, choices, method="scan_unrolled")
    is_ours = experts[jnp.minimum(local, count - 1)] == choices
    local = jnp.where(is_ours, local, count)
    order = jnp.argsort(local)
    load = jnp.bincount(local, length=count)
    first_row = jnp.cumsum(load) - load
    block_count = (load + size - 1) // size
    first_block = jnp.cumsum(block_count) - block_count

    block = jnp.arange(min(len(choices), (len(choices) + count * (size - 1)) // size))
    expert = jnp.searchsorted(first_block, block, side="right", method="scan_unrolled") - 1
    offset = (block - first_block[expert]) * size
    # Padding with zeros could give NaN gradients; an example that the expert sees anyway cannot.
    rank = jnp.minimum(offset[:, None] + jnp.arange(size), load[expert, None] - 1)
    examples = order[first_row[expert, None] + rank]
    blocks = _Blocks(expert, jnp.clip(load[expert] - offset, 0, size), examples)

    row = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return blocks, jnp.where(is_ours, (first_block * size - first_row)[local] + row, -1)


def _run_blocks(
    apply: Callable[..., PyTree], kind: Kind, blocks: _Blocks, sizes: list[int], x: PyTree
) -> PyTree:
    """The outputs of all blocks, one after another on axis 0."""

    def run_rows(size: int, arrays: tuple[Any, ...], examples: PyTree) -> PyTree:
        examples = jax.tree.map(lambda a: a[:size], examples)
        outputs = vmap(apply, (None, 0), strategy="vmap")(kind.structure.build(arrays), examples)
        return jax.tree.map(lambda y: _padded(y, sizes[-1]), outputs)

    # Without its own checkpoint, each branch would fill in zeros for the others' residuals.
    branches = [jax.checkpoint(functools.partial(run_rows, s), prevent_cse=False) for s in sizes]

    def skip(*operands: Any) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(branches[0], *operands))

    def run_block(block: _Blocks) -> PyTree:
        arrays = kind.map_stacked(lambda array: array[block.expert])
        examples = jax.tree.map(lambda a: a[block.examples], x)
        choice = jnp.sum(block.filled > np.array([0, *sizes[:-1]]))
        return jax.lax.switch(choice, [skip, *branches], arrays, examples)

    outputs = vmap(run_block, strategy="scan")(blocks)
    return jax.tree.map(lambda y: y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]), outputs)


def _padded(rows: Any, length: int) -> Any:
    if not is_array(rows) or is_key(rows):
        raise TypeError(f"An expert must return numeric arrays, not {describe(rows)}.")
    return jnp.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _picked(outputs: PyTree, places: Any, others: PyTree | None) -> PyTree:
    def pick(rows: Any, other: Any = None) -> Any:
        if other is None:  # integers have no NaN, and get their lowest value
            is_integer = jnp.issubdtype(rows.dtype, np.integer)
            other = np.nan if is_inexact(rows) else is_integer and np.iinfo(rows.dtype).min
        is_ours = (places >= 0).reshape(-1, *[1] * (rows.ndim - 1))
        return jnp.where(is_ours, rows[jnp.maximum(places, 0)], other)

    return jax.tree.map(pick, outputs, *([] if others is None else [others]))


def _weighted_sum(weights: Any, rows: Any) -> Any:
    rows = rows.reshape(*weights.shape, *rows.shape[1:])
    weighted = rows * weights.reshape(*weights.shape, *[1] * (rows.ndim - weights.ndim))
    return weighted.sum(1) if weights.ndim == 2 else weighted


def _check_agreement(earlier: PyTree | None, outputs: PyTree, kind: Kind) -> None:
    def shapes(tree: PyTree) -> dict[str, Any]:
        pairs = jax.tree.leaves_with_path(tree)
        return {f"result{jax.tree_util.keystr(path)}": y.shape[1:] for path, y in pairs}

    if earlier is not None and shapes(earlier) != shapes(outputs):
        raise ValueError(
            f"Expert {kind.members[0]} gives the shapes {shapes(outputs)}, but expert 0 gives "
            f"{shapes(earlier)}. All experts must agree."
        )


def _checked_index(index: Any, weights: Any, experts: int) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(index))
    index = jnp.asarray(index) if is_traced else np.asarray(index)
    if index.dtype.kind not in "iu" or index.ndim not in (1, 2):
        raise ValueError(
            f"`index` must be integers of shape (examples,) or (examples, k), but is "
            f"{describe(index)}."
        )
    if (index.shape[:1] if weights is None else np.shape(weights)) != index.shape:
        found = "none were given" if weights is None else f"they have {np.shape(weights)}"
        raise ValueError(f"`weights` must have the shape of `index`, {index.shape}, but {found}.")
    if not is_traced and len(outside := np.argwhere((index < 0) | (index >= experts))):
        raise IndexError(
            f"index{outside[0].tolist()} is {index[tuple(outside[0])]}, but there are {experts} "
            f"experts. Give 0 to {experts - 1}."
        )
    return jnp.asarray(index).astype(int)


def _checked_examples(x: PyTree, examples: int) -> PyTree:
    for path, leaf in jax.tree.leaves_with_path(x):
        if not is_array(leaf) or leaf.shape[:1] != (examples,):
            raise ValueError(
                f"x{jax.tree_util.keystr(path)} is {describe(leaf)}, but `index` has {examples} "
                "examples. Every array in `x` needs that many on axis 0."
            )
    return jax.tree.map(jnp.asarray, x)
