"""The one chunk loop: runs a flat function along one axis, a few members at a time."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.mapping._job import Reduction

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
            step = self._step(self.size, own_are_rows=False, in_scan=False)
            return self._joined([step(own, shared)])

        steps, rest = divmod(self.size, self.chunk)
        if self.unrolled:
            return self._joined(self._run_unrolled(own, shared))
        body = [x[: self.size - rest] for x in own] if rest else own
        parts = [self._run_scanned(steps, body, shared)]
        if rest:
            last = self._step(rest, own_are_rows=False, in_scan=False)
            parts.append(last([x[self.size - rest :] for x in own], shared))
        return self._joined(parts)

    def _step(self, count: int, own_are_rows: bool, in_scan: bool) -> Callable[..., Arrays]:
        """Runs `count` members; with `own_are_rows`, one member whose arrays have no axis."""

        def member(own: Arrays, shared: Arrays) -> Arrays:
            sources = {True: iter(own), False: iter(shared)}
            return self.fn(*(next(sources[mapped]) for mapped in self.mapped))

        def step(own: Arrays, shared: Arrays) -> Arrays:
            if count == 1 and self.axis_name is None:
                outputs = member(own if own_are_rows else [x[0] for x in own], shared)
                if own_are_rows:
                    return self._each(outputs, sum=lambda y: _total(y[None]))
                return self._each(outputs, sum=lambda y: _total(y[None]), stack=lambda y: y[None])
            out_axes = [None if reduction == "same" else 0 for reduction in self.reductions]
            batched = jax.vmap(member, (0, None), out_axes, self.axis_name, count)
            return self._each(batched(own, shared), sum=_total)

        # Inside a scan the two passes are in different loops, so XLA cannot merge them.
        return jax.checkpoint(step, prevent_cse=not in_scan) if self.recompute else step

    def _run_scanned(self, steps: int, own: Arrays, shared: Arrays) -> Arrays:
        one_by_one = self.chunk == 1
        step = self._step(self.chunk, own_are_rows=one_by_one, in_scan=True)
        if not one_by_one:
            own = [x.reshape(steps, self.chunk, *x.shape[1:]) for x in own]
        carried = [i for i, reduction in enumerate(self.reductions) if reduction != "stack"]
        totals = {}
        if carried:
            step = jax.jit(step)  # so that finding the types of the totals costs no second trace
            types = jax.make_jaxpr(lambda: step([x[0] for x in own], shared))().out_avals
            totals = {i: _zeros(types[i]) for i in carried}

        def body(totals: dict[int, Any], own: Arrays) -> tuple[dict[int, Any], dict[int, Any]]:
            outputs = dict(enumerate(step(own, shared)))
            for i, total in totals.items():
                if self.reductions[i] == "sum":
                    outputs[i] = total + outputs[i]
            return {i: outputs.pop(i) for i in totals}, outputs

        totals, stacked = lax.scan(body, totals, own, length=steps)
        if not one_by_one:
            stacked = {i: y.reshape(steps * self.chunk, *y.shape[2:]) for i, y in stacked.items()}
        return [{**totals, **stacked}[i] for i in range(len(self.reductions))]

    def _run_unrolled(self, own: Arrays, shared: Arrays) -> list[Arrays]:
        counts = [min(self.chunk, self.size - start) for start in range(0, self.size, self.chunk)]
        steps = {count: jax.jit(self._step(count, False, in_scan=False)) for count in set(counts)}
        pieces = [lax.split(x, counts) for x in own]
        return [
            steps[count]([piece[i] for piece in pieces], shared) for i, count in enumerate(counts)
        ]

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


def _zeros(aval: Any) -> Any:
    zeros = jnp.zeros_like(jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type))
    varying = tuple(aval.mat.varying)  # inside a shard_map
    return lax.pcast(zeros, varying, to="varying") if varying else zeros


def _total(stacked: Any) -> Any:
    return jnp.sum(widened(stacked), axis=0)
