"""Outputs of shape (n, 1) against targets of shape (n,), which compares each with every other."""

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from abreast.checks._graph import Operation, Value
from abreast.checks._traces import LossTrace
from abreast.programs import ELEMENTWISE
from abreast.trees import PyTree

# JAX's functions by which a user asks for a new axis, and `vmap`, which adds one too.
_ON_PURPOSE = re.compile(
    r"_?(getitem|broadcast_to|atleast_2d|tile|outer)|expand_dims|BatchTrace\..*"
)
_TRIED_EXAMPLES = 64


class _Pairing(NamedTuple):
    """An elementwise operation that combines each example's `column` with every example's `row`."""

    operation: Operation
    column: Value
    row: Value
    axes: tuple[int, int]


def check_loss_pairs_examples(argument: str, traced: LossTrace) -> None:
    """Refuses a loss in which NumPy's rules, and not its author, made an (n, n) matrix."""
    pairings = list(_pairings(traced))
    mistakes = [pairing for pairing in pairings if _looks_unmeant(pairing, traced)]
    # One that compares outputs with outputs, or targets with targets, is about pairs.
    if any(_origin(p.column, traced) == _origin(p.row, traced) for p in pairings):
        return
    if mistakes and _are_only_summed(mistakes, traced):
        shapes = [_unbroadcast(value).shape for value in mistakes[0][1:3]]
        raise ValueError(
            f"`{argument}` combines shapes {shapes[0]} and {shapes[1]}, so for member "
            f"{traced.kind.members[0]} it compares each example with every other. Give outputs and "
            "targets one shape, as with `outputs[:, 0]`; or, if all pairs are meant, write "
            "`a[:, None] - b[None, :]`."
        )


def compares_pairs(traced: LossTrace) -> bool:
    """Whether it has a true (n, n) matrix, as a contrastive loss has."""

    def is_gram_matrix(product: Operation) -> bool:
        shape = product.outputs[0].shape
        is_square = len(shape) == 2 and shape[0] == shape[1] and not shape[0] % traced.examples
        return is_square and all(value.sources & traced.batch for value in product.inputs)

    products = (each for each in traced.graph.operations if each.name == "dot_general")
    return any(map(is_gram_matrix, products)) or any(True for _ in _pairings(traced))


def _pairings(traced: LossTrace) -> Iterator[_Pairing]:
    for operation in traced.graph.operations if traced.examples > 1 else ():
        if operation.name not in ELEMENTWISE:
            continue
        shape = operation.outputs[0].shape
        operands = [value for value in operation.inputs if value.sources & traced.batch]
        for column, row in itertools.permutations(operands, 2):
            ours, theirs = _varying_axes(column), _varying_axes(row)
            for i, j in itertools.product(ours - theirs, theirs - ours):
                if i < j and shape[i] == shape[j] and not shape[i] % traced.examples:
                    yield _Pairing(operation, column, row, (i, j))


def _looks_unmeant(pairing: _Pairing, traced: LossTrace) -> bool:
    trains = [_origin(value, traced)[0] for value in (pairing.column, pairing.row)]
    if not any(trains) or _got_an_axis(pairing.row) is not False:
        return False
    return not (all(trains) and _got_an_axis(pairing.column))  # as in `a[:, None] - b`


def _origin(value: Value, traced: LossTrace) -> tuple[bool, frozenset[int]]:
    """Whether it depends on the member, and on which arrays of the batch."""
    return min(value.sources) < min(traced.batch), value.sources & traced.batch


def _broadcasts(value: Value) -> Iterator[Operation]:
    """Those that made it, the last first, through any casts."""
    while value.maker and value.maker.name in ("broadcast_in_dim", "convert_element_type"):
        if value.maker.name == "broadcast_in_dim":
            yield value.maker
        value = value.maker.inputs[0]


def _unbroadcast(value: Value) -> Value:
    """As the user's code had it."""
    implied = itertools.takewhile(lambda each: not _is_meant(each), _broadcasts(value))
    return [value, *(each.inputs[0] for each in implied)][-1]


def _is_meant(broadcast: Operation) -> bool:
    return broadcast.is_made_by(_ON_PURPOSE)


def _got_an_axis(value: Value) -> bool | None:
    """Whether its last new axis was asked for; None if it got none."""
    raising = (b for b in _broadcasts(value) if len(b.inputs[0].shape) < len(b.outputs[0].shape))
    return next(map(_is_meant, raising), None)


def _varying_axes(value: Value) -> set[int]:
    axes, shape = list(range(len(value.shape))), value.shape
    for broadcast in _broadcasts(value):
        axes = [axes[axis] for axis in broadcast.eqn.params["broadcast_dimensions"]]
        shape = broadcast.inputs[0].shape
    return {axis for axis, size in zip(axes, shape, strict=True) if size != 1}


def _are_only_summed(mistakes: list[_Pairing], traced: LossTrace) -> bool:
    """A true matrix meets another, or has its diagonal or its rows' best entries taken."""
    axes = {pairing.operation.outputs[0]: set(pairing.axes) for pairing in mistakes}
    is_summed = False
    for operation in traced.graph.operations:
        if not (pair := next((axes[x] for x in operation.inputs if x in axes), None)):
            continue
        others = (value for value in operation.inputs if value not in axes)
        if operation.name == "reduce_sum":
            is_summed = True
        elif operation.name not in ELEMENTWISE or any(pair <= _varying_axes(x) for x in others):
            return False
        else:
            axes[operation.outputs[0]] = pair
    return is_summed


def check_metric_pairs_examples(
    name: str, metric: Callable[[PyTree, PyTree], object], outputs: PyTree, data: PyTree
) -> None:
    """Refuses a metric that ignores which output is whose, until an axis of length 1 is dropped."""
    leaves = jax.tree.leaves(outputs)
    rows = np.unique(np.linspace(0, len(leaves[0]) - 1, _TRIED_EXAMPLES).astype(int))
    outputs, data = jax.tree.map(lambda x: x[rows], (outputs, data))
    for output, target in itertools.product(*map(jax.tree.leaves, (outputs, data))):
        if {output.shape[1:], target.shape[1:]} != {(), (1,)}:
            continue
        # The targets stand in for outputs, which may be constant before training. A logarithm
        # needs them away from 0 and 1.
        for values in target, 0.05 + 0.9 * target:
            guess = values.reshape(output.shape).astype(output.dtype)
            minds = functools.partial(_minds_the_order, metric, outputs, output)
            flat = _swapped(data, target, target.ravel())
            if minds(guess, data) is False and minds(guess.ravel(), flat):
                shapes = [str(x.shape).replace(str(len(rows)), "n", 1) for x in (output, target)]
                raise ValueError(
                    f"metrics[{name!r}] combines outputs of shape {shapes[0]} with data of shape "
                    f"{shapes[1]}, so it compares each example with every other. Give both one "
                    "shape, as with `outputs[:, 0]` in `predict`."
                )


def _minds_the_order(
    metric: Callable[[PyTree, PyTree], object],
    outputs: PyTree,
    old: np.ndarray,
    new: np.ndarray,
    data: PyTree,
) -> bool | None:
    """Whether the metric changes if the `new` outputs are shuffled. None if it has no value."""
    orders = new, np.random.default_rng(0).permutation(new)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            values = np.array([metric(_swapped(outputs, old, x), data) for x in orders], float)
    except Exception:  # it was not written for such outputs, so it says nothing of the true ones
        return None
    if values.shape != (2,) or not np.isfinite(values).all():
        return None
    return not np.isclose(values[0], values[1], 1e-4, 1e-6)


def _swapped(tree: PyTree, old: np.ndarray, new: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: np.array(new if x is old else x), tree)
