"""Random bits and keys that cost less on the CPU, with exactly the same values.

JAX lowers its default generator there to a loop, which passes over whole arrays five times and is
slow to start and to compile. The primitives here mean exactly JAX's, take their types and batching
from those, and differ only in how they are lowered.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters import batching, mlir

from abreast.programs._jax_versions import PLAIN_DRAW_PARAMS
from abreast.programs._jaxprs import rewrite
from abreast.programs._tracing import evaluate, trace
from abreast.programs.passes import _threefry
from abreast.programs.passes._unfused import unfused
from abreast.trees import to_host

_IMPL = "threefry2x32"
_MOST_DRAWS = 2**29  # from one key; more may need counters of 64 bits


def with_fast_random_bits(jaxpr: Jaxpr) -> Jaxpr:
    if jax.debug_key_reuse.value:  # its checker would take our fold_in to use up a key
        return jaxpr

    def swap(eqn: JaxprEqn) -> JaxprEqn:
        is_covered = eqn.primitive in _FAST and is_plain_threefry(eqn)
        return eqn.replace(primitive=_FAST[eqn.primitive]) if is_covered else eqn

    rewritten: Jaxpr = rewrite(jaxpr, swap)
    return rewritten


def run_with_fast_random_bits(fn: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
    """Calls `fn`, and lists the arrays that it returns."""
    jaxpr, closed_over = trace(fn, [jax.typeof(array) for array in arrays])
    return evaluate(with_fast_random_bits(jaxpr), *arrays, *closed_over)


def fold_in_each(key: jax.Array, count: int) -> jax.Array:
    """`fold_in(key, i)` for each `i` below `count`. For JAX's default keys, nothing compiles."""
    numbers = np.arange(count, dtype=np.uint32)
    if key.dtype != jax.random.key_dtype(_IMPL):
        keys: jax.Array = jax.lax.map(functools.partial(jax.random.fold_in, key), numbers)
        return keys
    return _as_keys(jax.device_put(_threefry.fold_in_on_host(to_host(key), numbers)))


def is_plain_threefry(eqn: JaxprEqn) -> bool:
    keys: Any = eqn.invars[0].aval
    settings = [item for item in eqn.params.items() if item[0] not in ("shape", "bit_width")]
    draws = math.prod(eqn.params.get("shape", ()))
    return (
        keys.dtype == jax.random.key_dtype(_IMPL)
        and all(setting in PLAIN_DRAW_PARAMS for setting in settings)
        and isinstance(draws, int)  # not symbolic, as in an export
        and draws <= _MOST_DRAWS
    )


def _bits(keys: jax.Array, *, shape: tuple[int, ...], bit_width: int, **_: object) -> jax.Array:
    draw = functools.partial(_threefry.bits, count=math.prod(shape), width=bit_width)
    return _unfused(draw, jax.random.key_data(keys)).reshape((*keys.shape, *shape))


def _split(keys: jax.Array, *, shape: tuple[int, ...], **_: object) -> jax.Array:
    split = functools.partial(_threefry.split, count=math.prod(shape))
    return _as_keys(_unfused(split, jax.random.key_data(keys)).reshape(*keys.shape, *shape, 2))


def _fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    return _as_keys(_unfused(_threefry.fold_in, jax.random.key_data(keys), numbers))


def _as_keys(data: jax.Array) -> jax.Array:
    keys: jax.Array = jax.random.wrap_key_data(data, impl=_IMPL)
    return keys


def _unfused(fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Fused, the cipher would be repeated in each consumer, and a chain of keys compile slowly."""
    with jax.numpy_rank_promotion("allow"):
        return unfused(fn, *arrays)


def _lowered_as(standard: Primitive, written_out: Callable[..., jax.Array]) -> Primitive:
    fast = Primitive(f"abreast_{standard.name}")
    fast.multiple_results = standard.multiple_results

    def batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: object) -> Any:
        batched = jax.vmap(functools.partial(standard.bind, **params), tuple(axes))
        (output,) = run_with_fast_random_bits(batched, *operands)
        return ([output], [0]) if fast.multiple_results else (output, 0)

    fast.def_impl(standard.bind)
    fast.def_effectful_abstract_eval(standard.abstract_eval)
    batching.primitive_batchers[fast] = batch
    mlir.register_lowering(fast, mlir.lower_fun(standard.bind, standard.multiple_results))
    mlir.register_lowering(fast, mlir.lower_fun(written_out, multiple_results=False), "cpu")
    return fast


_FAST = {
    primitives.random_bits_p: _lowered_as(primitives.random_bits_p, _bits),
    primitives.random_split_p: _lowered_as(primitives.random_split_p, _split),
    primitives.random_fold_in_p: _lowered_as(primitives.random_fold_in_p, _fold_in),
}
