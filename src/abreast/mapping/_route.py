"""`route`: each example goes to its own expert, and pays for that one only.

Examples are sorted by expert and cut into batches that belong to one expert each. The number of
batches has a static bound, whatever the skew, so the engine can loop over them. A batch runs at
the smallest of a few static sizes that holds it.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from abreast.mapping._engine import is_jit_disabled
from abreast.mapping._maps import vmap
from abreast.mapping._members import Members
from abreast.mapping.describe import member_type
from abreast.mapping.run import checkpointed, only_if
from abreast.programs import cached, effects_of, refusing_draws, stage
from abreast.support import check_integers_fit, guessed, is_symbolic
from abreast.trees import (
    Kind,
    PyTree,
    can_call_again,
    describe,
    is_array,
    is_inexact,
    is_key,
    kinds_of,
    listed,
)

# As multiples of an expert's mean load: a cold expert, an even share with its noise, and hot ones.
_BATCH_SIZES = (0.1875, 1.0625, 1.25, 2, 4)


class _Batches(NamedTuple):
    expert: jax.Array  # (batches,)
    filled: jax.Array  # (batches,): how many rows are real; the rest repeat the last of those
    examples: jax.Array  # (batches, largest size)


class _HasEffects(Exception):
    """An expert has effects, which the rows that fill a batch would repeat."""


def route(
    experts: Members | Iterable[PyTree],
    index: ArrayLike,
    x: PyTree,
    weights: ArrayLike | None = None,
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

    Returns:
        What `fn` returns, with the examples on axis 0: shape `(...)` becomes `(examples, ...)`.

    >>> experts = Members([{"a": jnp.array(2)}, {"a": jnp.array(10)}])
    >>> route(experts, jnp.array([1, 0, 1]), jnp.arange(3), fn=lambda e, x: e["a"] + x).tolist()
    [10, 3, 12]
    """
    experts = experts if isinstance(experts, Members) else Members(listed("experts", experts))
    index = checked_index(index, weights, len(experts), "experts")
    x = checked_examples(x, index.shape[0])
    apply = fn or (lambda expert, example: expert(example))
    choices, per_example = index.reshape(index.size), math.prod(index.shape[1:])
    can_loop = not isinstance(choices, jax.core.Tracer) and choices.size
    if can_loop and is_jit_disabled() and can_call_again():
        rows = np.arange(choices.size) // per_example
        chosen = jax.tree.map(lambda a: a[rows], x)
        result = vmap(lambda e, example: apply(experts[int(e)], example))(choices, chosen)
    else:
        apply = refusing_draws("An expert", apply)
        try:
            result = _run_in_batches(apply, experts, choices, per_example, x)
        except _HasEffects:
            result = _run_in_turn(apply, experts, choices, per_example, x)
    if weights is None:
        return result
    check_integers_fit("`weights`", weights)
    return jax.tree.map(functools.partial(_weighted_sum, jnp.asarray(weights)), result)


def _run_in_batches(
    apply: Callable[..., PyTree], experts: Members, choices: jax.Array, per_example: int, x: PyTree
) -> PyTree:
    """The output for each choice."""
    (count,) = guessed(choices.shape)
    sizes = sorted({min(count, math.ceil(count / len(experts) * size)) for size in _BATCH_SIZES})

    def run(kind: Kind) -> tuple[PyTree, jax.Array]:
        if not count:
            empty = jax.tree.map(lambda a: a[:0], x)
            return vmap(apply, (None, 0))(kind.member(0), empty), choices
        batches, places = cached(_sorter, sizes[-1])(choices, np.array(kind.members))
        batches = batches._replace(examples=batches.examples // per_example)
        return _run_batches(apply, kind, batches, sizes, x), places

    kinds = kinds_of(experts)
    return _joined(kinds, map(run, kinds))


def _run_in_turn(
    apply: Callable[..., PyTree], experts: Members, choices: jax.Array, per_example: int, x: PyTree
) -> PyTree:
    """The output for each choice, with one example after another."""
    kinds, positions = kinds_of(experts), jnp.arange(choices.size)

    def run_kind(kind: Kind, choice: jax.Array, position: jax.Array) -> tuple[PyTree, jax.Array]:
        is_chosen = choice == np.array(kind.members)

        def run() -> PyTree:
            expert = kind.structure.build(kind.map_stacked(lambda a: a[is_chosen.argmax()]))
            example = jax.tree.map(lambda a: a[position // per_example][None], x)
            outputs = vmap(apply, (None, 0))(expert, example)
            return jax.tree.map(lambda y: _padded(y, 1)[0], outputs)

        return only_if(is_chosen.any(), run), jnp.where(is_chosen.any(), position, -1)

    def run_choice(choice: jax.Array, position: jax.Array) -> list[tuple[PyTree, jax.Array]]:
        return [run_kind(kind, choice, position) for kind in kinds]

    return _joined(kinds, vmap(run_choice, strategy="scan")(choices, positions))


def _joined(kinds: list[Kind], parts: Iterable[tuple[PyTree, jax.Array]]) -> PyTree:
    """The output for each choice, from each kind's outputs and the choices' rows among them."""
    result = None
    for kind, (outputs, places) in zip(kinds, parts, strict=True):
        _check_agreement(result, outputs, kind)
        result = _picked(outputs, places, result)
    return result


def _sorter(size: int) -> Callable[[jax.Array, np.ndarray], tuple[_Batches, jax.Array]]:
    return jax.jit(functools.partial(_sort_into_batches, size=size))


def _sort_into_batches(
    choices: jax.Array, experts: jax.Array, size: int
) -> tuple[_Batches, jax.Array]:
    """The batches of `experts`, and each choice's row among them, or -1 if it chose another."""
    count, experts = len(experts), jnp.asarray(experts)  # with jit disabled, it is NumPy's
    local = jnp.searchsorted(experts, choices, method="scan_unrolled")
    is_ours = experts[jnp.minimum(local, count - 1)] == choices
    local = jnp.where(is_ours, local, count)
    order = jnp.argsort(local)
    load = jnp.bincount(local, length=count + 1)[:count]
    first_row = jnp.cumsum(load) - load
    batch_count = (load + size - 1) // size
    first_batch = jnp.cumsum(batch_count) - batch_count

    most = (choices.size + count * (size - 1)) // size
    batch = jnp.arange(most if is_symbolic(most) else min(choices.size, most))
    expert = jnp.searchsorted(first_batch, batch, side="right", method="scan_unrolled") - 1
    offset = (batch - first_batch[expert]) * size
    # Padding with zeros could give NaN gradients; an example that the expert sees anyway cannot.
    rank = jnp.minimum(offset[:, None] + jnp.arange(size)[None], load[expert, None] - 1)
    examples = order[first_row[expert, None] + rank]
    batches = _Batches(expert, jnp.clip(load[expert] - offset, 0, size), examples)

    row = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    shift = (first_batch * size - first_row)[jnp.minimum(local, count - 1)]
    return batches, jnp.where(is_ours, shift + row, -1)


def _run_batches(
    apply: Callable[..., PyTree], kind: Kind, batches: _Batches, sizes: list[int], x: PyTree
) -> PyTree:
    """The outputs of all batches, one after another on axis 0."""

    def run_rows(size: int, arrays: tuple[jax.Array, ...], examples: PyTree) -> PyTree:
        examples = jax.tree.map(lambda a: a[:size], examples)
        outputs = vmap(apply, (None, 0), strategy="vmap")(kind.structure.build(arrays), examples)
        return jax.tree.map(lambda y: _padded(y, sizes[-1]), outputs)

    # Without its own checkpoint, each branch would fill in zeros for the others' residuals.
    branches = [checkpointed(functools.partial(run_rows, s), prevent_cse=False) for s in sizes]

    def skip(*operands: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(branches[0], *operands))

    def run_batch(batch: _Batches) -> PyTree:
        arrays = kind.map_stacked(lambda array: array[batch.expert])
        examples = jax.tree.map(lambda a: a[batch.examples], x)
        choice = jnp.sum(batch.filled > np.array([0, *sizes[:-1]]))
        return jax.lax.switch(choice, [skip, *branches], arrays, examples)

    staged = stage(run_batch, jax.tree.map(lambda a: member_type(a, 0), batches))
    if effects_of(staged.program):
        raise _HasEffects
    outputs = vmap(lambda batch: staged(batch), strategy="scan")(batches)
    return jax.tree.map(lambda y: y.reshape(y.shape[0] * y.shape[1], *y.shape[2:]), outputs)


def _padded(rows: jax.Array, length: int) -> jax.Array:
    if not is_array(rows) or is_key(rows):
        raise TypeError(f"An expert must return numeric arrays, not {describe(rows)}.")
    return jnp.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _picked(outputs: PyTree, places: jax.Array, others: PyTree | None) -> PyTree:
    """Each choice's row of `outputs`, or of `others` if it chose an expert of another kind."""

    def pick(rows: jax.Array, other: jax.Array | None = None) -> jax.Array:
        is_ours = (places >= 0).reshape(-1, *[1] * (rows.ndim - 1))
        fallback = _missing(rows) if other is None else other
        return jnp.where(is_ours, rows[jnp.maximum(places, 0)], fallback)

    return jax.tree.map(pick, outputs) if others is None else jax.tree.map(pick, outputs, others)


def _missing(rows: jax.Array) -> float:
    """NaN, or the lowest value of a type that has none."""
    if jnp.issubdtype(rows.dtype, np.integer):
        return int(np.iinfo(rows.dtype).min)
    return np.nan if is_inexact(rows) else False


def _weighted_sum(weights: jax.Array, rows: jax.Array) -> jax.Array:
    rows = rows.reshape(*weights.shape, *rows.shape[1:])
    weighted = rows * weights.reshape(*weights.shape, *[1] * (rows.ndim - weights.ndim))
    return weighted.sum(1) if weights.ndim == 2 else weighted


def _check_agreement(earlier: PyTree | None, outputs: PyTree, kind: Kind) -> None:
    def shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
        pairs = jax.tree.leaves_with_path(tree)
        return {f"result{jax.tree_util.keystr(path)}": y.shape[1:] for path, y in pairs}

    if earlier is not None and shapes(earlier) != shapes(outputs):
        raise ValueError(
            f"Expert {kind.members[0]} gives the shapes {shapes(outputs)}, but expert 0 gives "
            f"{shapes(earlier)}. All experts must agree."
        )


def checked_index(given: ArrayLike, weights: ArrayLike | None, count: int, noun: str) -> jax.Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    index = jnp.asarray(given) if is_traced else np.asarray(given)
    if index.dtype.kind not in "iu" or index.ndim not in (1, 2):
        raise ValueError(
            f"`index` must be integers of shape (examples,) or (examples, k), but is "
            f"{describe(index)}."
        )
    shape_of_weights = index.shape[:1] if weights is None else np.shape(weights)
    if shape_of_weights != index.shape:
        found = "none were given" if weights is None else f"they have {shape_of_weights}"
        raise ValueError(f"`weights` must have the shape of `index`, {index.shape}, but {found}.")
    if not is_traced and len(outside := np.argwhere((index < 0) | (index >= count))):
        raise IndexError(
            f"index{outside[0].tolist()} is {index[tuple(outside[0])]}, but there are {count} "
            f"{noun}. Give 0 to {count - 1}."
        )
    return jnp.asarray(index).astype(int)


def checked_examples(x: PyTree, examples: int) -> PyTree:
    for path, leaf in jax.tree.leaves_with_path(x):
        if not is_array(leaf) or leaf.shape[:1] != (examples,):
            raise ValueError(
                f"x{jax.tree_util.keystr(path)} is {describe(leaf)}, but `index` has {examples} "
                "examples. Every array in `x` needs that many on axis 0."
            )
        check_integers_fit(f"x{jax.tree_util.keystr(path)}", leaf)
    return jax.tree.map(jnp.asarray, x)
