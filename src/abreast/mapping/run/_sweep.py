"""The one chunk loop: runs a flat function along one axis, a few members at a time."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.mapping._job import Reduction
from abreast.trees import is_inexact

Arrays = list[Any]


def wide_dtype(dtype: Any) -> Any:
    """The type in which sums of `dtype` are accumulated."""
    if jnp.issubdtype(dtype, np.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype


def widened(array: Any) -> Any:
    wide = wide_dtype(array.dtype)
    return array if wide == array.dtype else array.astype(wide)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Maps `fn` over axis 0 of its mapped inputs. Summed outputs come back widened.

    Attributes:
        fn: one member's function, from arrays to a list of arrays.
        mapped: for each input, whether it has the axis.
        reductions: for each output, what becomes of it along the axis.
    """

    fn: Callable[..., Arrays]
    mapped: Sequence[bool]
    reductions: Sequence[Reduction]
    size: int
    chunk: int
    unrolled: bool = False
    recompute: bool = False
    axis_name: Hashable | None = None

    def __call__(self, *inputs: Any) -> Arrays:
        own = [x for x, mapped in zip(inputs, self.mapped, strict=True) if mapped]
        shared = [x for x, mapped in zip(inputs, self.mapped, strict=True) if not mapped]
        if self.chunk >= self.size:
            return list(self._checkpointed(functools.partial(self._step, self.size))(own, shared))
        # A shared input that is wide outside the loop has its gradient summed in the wide type.
        inner = dataclasses.replace(self, fn=narrowing(self.fn, [x.dtype for x in inputs]))
        run = inner._run_unrolled if self.unrolled else inner._run_scanned
        return run(own, [widened(x) for x in shared])

    def _step(self, count: int, own: Arrays, shared: Arrays) -> Arrays:
        """Runs `count` members together."""

        def member(own: Arrays, shared: Arrays) -> Arrays:
            sources = {True: iter(own), False: iter(shared)}
            return self.fn(*(next(sources[mapped]) for mapped in self.mapped))

        if count == 1 and self.axis_name is None:  # unbatched, so that a cond takes one branch
            outputs = member([lax.squeeze(x, [0]) for x in own], shared)
            return self._each(outputs, sum=lambda y: _total(y[None]), stack=lambda y: y[None])
        out_axes = [None if reduction == "same" else 0 for reduction in self.reductions]
        batched = jax.vmap(member, (0, None), out_axes, self.axis_name, count)
        return self._each(batched(own, shared), sum=_total)

    def _checkpointed(self, step: Callable[..., Arrays], in_scan: bool = False) -> Any:
        # Inside a scan the two passes are in different loops, so XLA cannot merge them.
        return jax.checkpoint(step, prevent_cse=not in_scan) if self.recompute else step

    def _run_unrolled(self, own: Arrays, shared: Arrays) -> Arrays:
        counts = [min(self.chunk, self.size - start) for start in range(0, self.size, self.chunk)]
        steps = {
            n: jax.jit(self._checkpointed(functools.partial(self._step, n))) for n in {*counts}
        }
        pieces = [lax.split(x, counts) for x in own]
        return self._joined(
            [steps[n]([piece[i] for piece in pieces], shared) for i, n in enumerate(counts)]
        )

    def _run_scanned(self, own: Arrays, shared: Arrays) -> Arrays:
        """A loop over whole chunks, and a short step for the rest.

        Padding the rest instead would repeat effects, or put NaN into gradients. When memory is
        bounded, steps read and write their rows in place: reshaping arguments and results into
        chunks, or joining the rest to them, makes XLA copy them whole.
        """
        steps, rest = divmod(self.size, self.chunk)
        in_place = self.recompute
        scans_rows = not in_place or self.chunk == 1
        whole = [x[: self.size - rest] if rest else x for x in own] if scans_rows else None
        if whole and self.chunk > 1:
            whole = [x.reshape(steps, self.chunk, *x.shape[1:]) for x in whole]

        def step_at(count: int, start: Any, rows: Arrays | None) -> Arrays:
            if rows is None:
                rows = [_rows(x, start, count) for x in own]
            elif self.chunk == 1:
                rows = [x[None] for x in rows]
            return self._step(count, rows, shared)

        def gathered(totals: dict[int, Any], start: Any, outputs: Arrays) -> dict[int, Any]:
            return {i: _GATHER[self.reductions[i]](t, outputs[i], start) for i, t in totals.items()}

        step = self._checkpointed(functools.partial(step_at, self.chunk), in_scan=True)
        starts = np.arange(steps, dtype=np.int32) * self.chunk
        carried = [i for i, how in enumerate(self.reductions) if in_place or how != "stack"]
        totals = {}
        if carried:
            step = jax.jit(step)  # so that finding the types of the totals costs no second trace
            types = jax.make_jaxpr(lambda: step(starts[0], whole and [x[0] for x in whole]))()
            totals = {i: self._empty(types.out_avals[i], self.reductions[i]) for i in carried}

        def body(totals: dict[int, Any], chunk: Any) -> tuple[dict[int, Any], dict[int, Any]]:
            outputs = step(*chunk)
            stacked = {i: y for i, y in enumerate(outputs) if i not in totals}
            if self.chunk == 1:
                stacked = {i: lax.squeeze(y, [0]) for i, y in stacked.items()}
            return gathered(totals, chunk[0], outputs), stacked

        totals, stacked = lax.scan(body, totals, (starts, whole))
        if self.chunk > 1:
            stacked = {i: y.reshape(steps * self.chunk, *y.shape[2:]) for i, y in stacked.items()}
        if rest:
            start = np.int32(self.size - rest)
            last = self._checkpointed(functools.partial(step_at, rest, start, None))()
            totals = gathered(totals, start, last)
            stacked = {i: jnp.concatenate([y, last[i]]) for i, y in stacked.items()}
        return [{**totals, **stacked}[i] for i in range(len(self.reductions))]

    def _empty(self, aval: Any, reduction: Reduction) -> Any:
        shape = (self.size, *aval.shape[1:]) if reduction == "stack" else aval.shape
        empty = jnp.zeros_like(jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type))
        if is_inexact(empty):
            # Adding to -0.0 changes nothing. With 0.0, XLA would also start a result and a gradient
            # of one shape as copies of one block of zeros, which would live in the scratch.
            empty = -empty
        varying = tuple(aval.mat.varying)  # inside a shard_map
        return lax.pcast(empty, varying, to="varying") if varying else empty

    def _joined(self, parts: Sequence[Arrays]) -> Arrays:
        if len(parts) == 1:
            return parts[0]
        return self._each(
            list(zip(*parts, strict=True)),
            stack=jnp.concatenate,
            sum=lambda ys: sum(ys[1:], start=ys[0]),
            same=lambda ys: ys[0],
        )

    def _each(self, outputs: Sequence[Any], **by_reduction: Callable[[Any], Any]) -> Arrays:
        return [
            by_reduction[reduction](output) if reduction in by_reduction else output
            for output, reduction in zip(outputs, self.reductions, strict=True)
        ]


def narrowing(fn: Callable[..., Arrays], dtypes: Sequence[Any]) -> Callable[..., Arrays]:
    def narrowed(*arrays: Any) -> Arrays:
        pairs = zip(arrays, dtypes, strict=True)
        return fn(*(x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs))

    return narrowed


def _rows(array: Any, start: Any, count: int) -> Any:
    return lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)


def _with_rows(result: Any, rows: Any, start: Any) -> Any:
    if not is_inexact(result):
        return lax.dynamic_update_slice_in_dim(result, rows, start, 0)
    # Unlike an overwrite, a sum has a derivative that only reads the cotangent.
    window = lax.ScatterDimensionNumbers(tuple(range(rows.ndim)), (), (0,))
    return lax.scatter_add(
        result, jnp.reshape(start, 1), rows, window, unique_indices=True, mode="promise_in_bounds"
    )


_GATHER: dict[Reduction, Callable[[Any, Any, Any], Any]] = {
    "stack": _with_rows,
    "sum": lambda total, output, start: total + output,
    "same": lambda total, output, start: output,
}


def _total(stacked: Any) -> Any:
    return jnp.sum(widened(stacked), axis=0)
