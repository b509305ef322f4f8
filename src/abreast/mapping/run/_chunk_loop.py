"""The one chunk loop: takes the rows of some arrays a chunk at a time."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from abreast.programs import stage
from abreast.support import covers
from abreast.trees import PyTree, is_inexact


class ChunkResult(NamedTuple):
    """What one chunk gives, and what the whole loop does. Each part is a pytree of arrays.

    Attributes:
        rows: with a row for each that was given.
        carry: handed to the next chunk.
        sums: added up over the chunks.
        last: only the last chunk's count.
    """

    rows: PyTree
    carry: PyTree = ()
    sums: PyTree = ()
    last: PyTree = ()


Start = jax.Array | np.int32
# Gets the number of rows in the chunk, the position of the first, those rows, and the carry.
ChunkFunction = Callable[[int, Start, PyTree, PyTree], ChunkResult]


@dataclasses.dataclass(frozen=True)
class ChunkLoop:
    """A loop over `size` rows, `chunk` at a time, with a short last chunk for the rest.

    Padding the rest instead would repeat effects, or put NaN into gradients.

    Attributes:
        unroll: how many chunks are written out side by side, in each turn of the loop.
        recompute: whether the backward pass works each chunk out again, which bounds memory.
        in_place: whether scanned chunks read and write their rows where they are. Reshaping
            arguments and results into chunks, or joining the rest to them, makes XLA copy them.
        keeps_effects: whether each scanned chunk runs as the branch of a `cond`. The derivative of
            a scan drops an effect whose result is unused, and runs one of shared values only once.
            It leaves a branch whole, if that depends on the step and has a result.
    """

    size: int
    chunk: int
    unroll: int = 1
    recompute: bool = False
    in_place: bool = False
    keeps_effects: bool = False

    @property
    def is_one_step(self) -> bool:
        return covers(self.chunk, self.size)

    def __call__(
        self, fn: ChunkFunction, rows: PyTree, carry: PyTree = (), has_totals: bool = False
    ) -> ChunkResult:
        """`has_totals` says whether `fn` gives `sums` or `last`."""
        if self.is_one_step:
            return self._checkpointed(functools.partial(fn, self.size))(np.int32(0), rows, carry)
        if covers(self.chunk * self.unroll, self.size):
            return self._written_out(fn, rows, carry)
        return self._scanned(fn, rows, carry, has_totals)

    def _checkpointed(
        self, fn: Callable[..., ChunkResult], in_scan: bool = False
    ) -> Callable[..., ChunkResult]:
        # Inside a scan the two passes are in different loops, so XLA cannot merge them.
        return checkpointed(fn, prevent_cse=not in_scan) if self.recompute else fn

    def _written_out(self, fn: ChunkFunction, rows: PyTree, carry: PyTree) -> ChunkResult:
        starts = range(0, self.size, self.chunk)
        counts = [min(self.chunk, self.size - start) for start in starts]
        jitted = {n: jax.jit(self._checkpointed(functools.partial(fn, n))) for n in {*counts}}
        arrays, structure = jax.tree.flatten(rows)
        pieces = [lax.split(x, counts) for x in arrays]
        results: list[ChunkResult] = []
        for i, (start, count) in enumerate(zip(starts, counts, strict=True)):
            chunk = jax.tree.unflatten(structure, [piece[i] for piece in pieces])
            results.append(jitted[count](np.int32(start), chunk, carry))
            carry = results[-1].carry
        joined = _joined(*(result.rows for result in results))
        sums = functools.reduce(_added, (result.sums for result in results))
        return results[-1]._replace(rows=joined, sums=sums)

    def _scanned(
        self, fn: ChunkFunction, rows: PyTree, carry: PyTree, has_totals: bool
    ) -> ChunkResult:
        steps, rest = divmod(self.size, self.chunk)
        in_place, is_single = self.in_place, self.chunk == 1
        # Not a constant, which would keep a function that holds this map from being packed.
        starts = lax.iota(np.int32, steps) * np.int32(self.chunk)
        scanned = jax.tree.map(self._in_chunks, rows) if is_single or not in_place else None

        def chunk_at(count: int, start: Start, given: PyTree, carry: PyTree) -> ChunkResult:
            if given is None and in_place:
                given = jax.tree.map(lambda x: _rows_at(x, start, count), rows)
            elif given is None:
                given = jax.tree.map(lambda x: x[self.size - count :], rows)
            elif is_single:
                given = jax.tree.map(lambda x: x[None], given)
            return fn(count, start, given, carry)

        def gathered(totals: ChunkResult, start: Start, new: ChunkResult) -> ChunkResult:
            if not has_totals:
                return ChunkResult((), new.carry)
            write = functools.partial(_with_rows, start=start)
            written = jax.tree.map(write, totals.rows, new.rows) if in_place else ()
            return new._replace(rows=written, sums=_added(totals.sums, new.sums))

        step = self._checkpointed(functools.partial(chunk_at, self.chunk), in_scan=True)
        totals, has_totals = ChunkResult((), carry), in_place or has_totals
        if has_totals:
            step = jax.jit(step)  # so that finding the types of the totals costs no second trace
            types = stage(lambda: step(starts[0], jax.tree.map(lambda x: x[0], scanned), carry))
            totals = self._first_totals(types.result, carry)

        def body(totals: ChunkResult, chunk: PyTree) -> tuple[ChunkResult, PyTree]:
            start, given = chunk
            if self.keeps_effects:
                new, mark = only_if(
                    start >= 0, lambda: (step(start, given, totals.carry), start + 1)
                )
            else:
                new, mark = step(start, given, totals.carry), None
            stacked = () if in_place else new.rows
            if is_single:
                stacked = jax.tree.map(lambda y: lax.squeeze(y, [0]), stacked)
            return gathered(totals, start, new), (stacked, mark)

        totals, (stacked, _) = lax.scan(body, totals, (starts, scanned), unroll=self.unroll)
        if not is_single:
            stacked = jax.tree.map(lambda y: lax.collapse(y, 0, 2), stacked)
        if rest:
            start = np.int32(self.size - rest)
            last = self._checkpointed(functools.partial(chunk_at, rest, start, None))(totals.carry)
            totals = gathered(totals, start, last)
            stacked = () if in_place else _joined(stacked, last.rows)
        return totals if in_place else totals._replace(rows=stacked)

    def _in_chunks(self, array: jax.Array) -> jax.Array:
        steps, rest = divmod(self.size, self.chunk)
        whole = array[: self.size - rest] if rest else array
        return whole if self.chunk == 1 else whole.reshape(steps, self.chunk, *array.shape[1:])

    def _first_totals(self, types: ChunkResult, carry: PyTree) -> ChunkResult:
        sums, last = jax.tree.map(lambda t: blank(t, t.shape), (types.sums, types.last))
        in_place = types.rows if self.in_place else ()
        rows = jax.tree.map(lambda t: blank(t, (self.size, *t.shape[1:])), in_place)
        return ChunkResult(rows, carry, sums, last)


def only_if(condition: jax.Array, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)` as the branch of a `cond` whose other branch gives zeros."""
    staged = stage(fn, *args)

    def zeros(*_: PyTree) -> PyTree:
        return jax.tree.map(lambda aval: blank(aval, aval.shape), staged.result)

    return lax.cond(condition, staged, zeros, *args)


def checkpointed(fn: Callable[..., PyTree], prevent_cse: bool) -> Callable[..., PyTree]:
    """`jax.checkpoint`. Without the `jit`, `checkify` raises at the first index that it checks."""
    return jax.checkpoint(jax.jit(fn), prevent_cse=prevent_cse)


def blank(aval: ShapedArray, shape: tuple[int, ...]) -> jax.Array:
    """Zeros of that type, in that shape."""
    empty = jnp.zeros_like(jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type))
    if any(aval.sharding.spec):
        empty = jax.sharding.reshard(empty, aval.sharding)
    if is_inexact(empty):
        # Adding to -0.0 changes nothing. With 0.0, XLA would also start a result and a gradient
        # of one shape as copies of one block of zeros, which would live in the scratch.
        empty = -empty
    varying = tuple(aval.mat.varying)  # inside a shard_map
    return lax.pcast(empty, varying, to="varying") if varying else empty


def _joined(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _added(one: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(operator.add, one, other)


def _rows_at(array: jax.Array, start: Start, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)


def _with_rows(result: jax.Array, rows: jax.Array, start: Start) -> jax.Array:
    if not is_inexact(result):
        return lax.dynamic_update_slice_in_dim(result, rows, start, 0)
    # Unlike an overwrite, a sum has a derivative that only reads the cotangent.
    window = lax.ScatterDimensionNumbers(tuple(range(rows.ndim)), (), (0,))
    return lax.scatter_add(
        result, jnp.reshape(start, 1), rows, window, unique_indices=True, mode="promise_in_bounds"
    )
