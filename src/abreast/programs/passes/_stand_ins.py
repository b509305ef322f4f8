"""Primitives that mean exactly one of JAX's, and differ only in how they are lowered."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import batching, mlir

from abreast.programs._tracing import evaluate, trace
from abreast.support import is_symbolic

Pass = Callable[[Jaxpr], Jaxpr]


def run_after(rewrite: Pass, fn: Callable[..., object], *arrays: object) -> list[jax.Array]:
    """The arrays that `fn(*arrays)` returns, computed by its rewritten program."""
    jaxpr, closed_over = trace(fn, [jax.typeof(array) for array in arrays])
    return evaluate(rewrite(jaxpr), *arrays, *closed_over)


def stand_in(
    name: str,
    standard: Primitive,
    lowered: Callable[..., jax.Array],
    swap_in: Pass,
    platform: str | None = "cpu",
) -> Primitive:
    """Takes its types and batching from `standard`. `swap_in` puts it into a batched program.

    It runs as `lowered` on `platform`, or with None on all, and elsewhere as `standard`.
    """
    fast = Primitive(f"abreast_{name}")
    fast.multiple_results = standard.multiple_results

    def batch(arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: object) -> object:
        batched = jax.vmap(functools.partial(standard.bind, **params), tuple(axes))
        (output,) = run_after(swap_in, batched, *arrays)
        return ([output], [0]) if fast.multiple_results else (output, 0)

    def lower(*arrays: jax.Array, **params: object) -> object:
        if any(is_symbolic(*jax.typeof(array).shape) for array in arrays):
            return standard.bind(*arrays, **params)
        output = lowered(*arrays, **params)
        return [output] if fast.multiple_results else output

    fast.def_impl(standard.bind)
    fast.def_effectful_abstract_eval(standard.abstract_eval)
    batching.primitive_batchers[fast] = batch
    mlir.register_lowering(fast, mlir.lower_fun(standard.bind, standard.multiple_results))
    mlir.register_lowering(fast, mlir.lower_fun(lower, standard.multiple_results), platform)
    return fast
