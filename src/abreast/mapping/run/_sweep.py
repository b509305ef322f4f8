"""Running one member's function along one mapped axis: batched within a chunk, looped across."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from abreast.mapping._job import Reduction
from abreast.mapping.run._chunk_loop import ChunkLoop, ChunkResult, Start
from abreast.programs import FlatFunction
from abreast.support import widened


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Maps `fn` over axis 0 of its mapped inputs. Summed outputs come back widened.

    Attributes:
        fn: one member's function.
        mapped: for each input, whether it has the axis.
        reductions: for each output, what becomes of it along the axis.
    """

    fn: FlatFunction
    mapped: Sequence[bool]
    reductions: Sequence[Reduction]
    loop: ChunkLoop
    axis_name: Hashable | None = None

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        own = [x for x, mapped in zip(inputs, self.mapped, strict=True) if mapped]
        shared = [x for x, mapped in zip(inputs, self.mapped, strict=True) if not mapped]
        fn = self.fn
        if not self.loop.is_one_step:
            # An input that is wide outside the loop has its gradient summed in the wide type.
            shared, fn = list(map(widened, shared)), narrowing(fn, [x.dtype for x in inputs])

        def member(own: list[jax.Array]) -> list[jax.Array]:
            sources = {True: iter(own), False: iter(shared)}
            return fn(*(next(sources[mapped]) for mapped in self.mapped))

        def chunk(count: int, start: Start, own: list[jax.Array], carry: tuple[()]) -> ChunkResult:
            outputs = self._together(member, count, own)
            rows, terms, same = (self._those(outputs, how) for how in ("stack", "sum", "same"))
            sums = {i: jnp.sum(widened(y), axis=0) for i, y in terms.items()}
            return ChunkResult(rows, carry, sums, same)

        result = self.loop(chunk, own, has_totals=any(how != "stack" for how in self.reductions))
        outputs = {**result.rows, **dict(result.sums), **dict(result.last)}
        return [outputs[i] for i in range(len(outputs))]

    def _together(self, member: FlatFunction, count: int, own: list[jax.Array]) -> list[jax.Array]:
        out_axes = [None if reduction == "same" else 0 for reduction in self.reductions]
        if count == 1 and self.axis_name is None:  # unbatched, so that a cond takes one branch
            outputs = member([lax.squeeze(x, [0]) for x in own])
            return [y if at is None else y[None] for y, at in zip(outputs, out_axes, strict=True)]
        return jax.vmap(member, 0, out_axes, self.axis_name, count)(own)

    def _those(self, outputs: Sequence[jax.Array], reduction: str) -> dict[int, jax.Array]:
        return {i: y for i, y in enumerate(outputs) if self.reductions[i] == reduction}


def narrowing(fn: FlatFunction, dtypes: Sequence[np.dtype]) -> FlatFunction:
    """`fn` for inputs that may have been widened from `dtypes`."""

    def narrowed(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, dtypes, strict=True)
        return fn(*(x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs))

    return narrowed
