"""Whether cutting held-out examples into batches changes what a user's function gives."""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from abreast.checks._graph import Graph, Operation
from abreast.programs import ELEMENTWISE, stage
from abreast.trees import PyTree, flatten, is_inexact, to_host

_TOLERANCE = 1e-3  # as a share of the largest value compared


def mixes_examples(
    predict: Callable[[PyTree, PyTree], PyTree],
    member: PyTree,
    batch: PyTree,
    tried: dict[Hashable, bool] | None = None,
) -> bool:
    """Whether an example's output depends on the other examples in `batch`, or on its place there.

    The trace settles this for most networks. The rest are run, once for each sequence of operations
    that is not yet in `tried`.
    """
    structure, arrays = flatten(member)
    staged = stage(lambda batch, arrays: predict(structure.build(arrays), batch), batch, arrays)
    graph, tried = Graph(staged.program), {} if tried is None else tried
    examples = frozenset(range(len(jax.tree.leaves(batch))))
    if all(_keeps_rows_apart(operation, examples) for operation in graph.operations):
        return False
    key = tuple(operation.name for operation in graph.operations)
    if key not in tried:
        run, weights = jax.jit(staged), nudged(arrays, structure.is_state)
        tried[key] = _rows_change(lambda batch: run(batch, weights), batch)
    return tried[key]


def nudged(arrays: Sequence[jax.Array], is_state: Sequence[bool]) -> list[jax.Array | np.ndarray]:
    """With the weights moved a little, since at zero a function may not show what it does."""

    def moved(array: jax.Array) -> np.ndarray:
        nudge = 0.1 * np.sin(np.arange(1, array.size + 1, dtype=np.float32)).reshape(array.shape)
        return np.asarray(to_host(array) + nudge, array.dtype)

    # A large matrix is not zero, and a backbone is too large to copy.
    is_moved = (is_inexact(x) and x.size <= 1 << 20 for x in arrays)
    triples = zip(arrays, is_moved, is_state, strict=True)
    return [moved(x) if flag and not state else x for x, flag, state in triples]


def _keeps_rows_apart(operation: Operation, examples: frozenset[int]) -> bool:
    """Whether row `i` of its result plainly comes from row `i` alone of what has examples."""
    has_rows = [bool(value.sources & examples) for value in operation.inputs]
    if not any(has_rows):
        return True
    name, params, shape = operation.name, operation.eqn.params, operation.outputs[0].shape
    pairs = list(zip(operation.inputs, has_rows, strict=True))
    if not shape or any(value.shape[:1] != shape[:1] for value, flag in pairs if flag):
        return False
    if name in ELEMENTWISE:  # any other operand must be the same for every row
        others = (value for value, flag in pairs if not flag)
        return all(value.shape[:1] in ((), (1,)) or not _varies(value.maker) for value in others)
    if name == "dot_general":
        (summed, _), (paired, _) = params["dimension_numbers"]
        return has_rows == [True, False] and 0 not in summed and not paired
    if name == "broadcast_in_dim":
        return bool(params["broadcast_dimensions"][0] == 0)
    if name == "concatenate":
        return all(has_rows)
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return 0 not in params["axes"]
    return name in ("slice", "squeeze", "split") or (name == "reshape" and not params["dimensions"])


def _varies(maker: Operation | None) -> bool:
    """Whether what it gives may differ along axis 0."""
    if maker is None or maker.name != "broadcast_in_dim":
        return True
    return 0 in maker.eqn.params["broadcast_dimensions"] and maker.inputs[0].shape[0] > 1


def _rows_change(outputs_of: Callable[[PyTree], PyTree], batch: PyTree) -> bool:
    """Each half of the batch is run again, in the other's place and beside other examples."""
    batch = jax.tree.map(to_host, batch)
    count = len(jax.tree.leaves(batch)[0])
    half = count // 2

    def swapped(array: np.ndarray, keeps_first: bool) -> np.ndarray:
        first, second = array[:half], array[half:]
        return np.concatenate(
            [other_examples(second), first] if keeps_first else [second, other_examples(first)]
        )

    before = jax.tree.leaves(outputs_of(batch))
    for keeps_first in True, False:
        again = outputs_of(jax.tree.map(lambda x, k=keeps_first: swapped(x, k), batch))
        rows = slice(half) if keeps_first else slice(half, None)
        for old, new in zip(before, jax.tree.leaves(again), strict=True):
            if old.shape[:1] != (count,):
                return True
            if not _is_close(to_host(old)[rows], np.roll(to_host(new), half, axis=0)[rows]):
                return True
    return False


def other_examples(examples: np.ndarray) -> np.ndarray:
    """Other examples, in which integers are still valid ids."""
    if is_inexact(examples):
        return np.asarray(examples / 2 + 0.25, examples.dtype)
    return np.broadcast_to(examples[:1], examples.shape)


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    one, other = (np.asarray(x, np.complex128) for x in (one, other))
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, 0, _TOLERANCE * largest, equal_nan=True)
