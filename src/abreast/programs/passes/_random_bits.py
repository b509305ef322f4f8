"""Random bits and keys that cost less on the CPU, with exactly the same values.

JAX lowers its default generator there to a loop, which passes over whole arrays five times and is
slow to start and to compile. The primitives here mean exactly JAX's, take their types and batching
from those, and differ only in how they are lowered.
"""

import functools
import math
from collections.abc import Callable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives

from abreast.programs._jax_versions import PLAIN_DRAW_PARAMS
from abreast.programs._jaxprs import rewrite, type_of
from abreast.programs.passes import _threefry
from abreast.programs.passes._stand_ins import run_after, stand_in
from abreast.programs.passes._unfused import unfused
from abreast.support import is_symbolic

_MOST_DRAWS = 2**29  # from one key; more may need counters of 64 bits


def with_fast_random_bits(jaxpr: Jaxpr) -> Jaxpr:
    if jax.debug_key_reuse.value:  # its checker would take our fold_in to use up a key
        return jaxpr

    def swap(eqn: JaxprEqn) -> JaxprEqn:
        is_covered = eqn.primitive in _FAST and is_plain_threefry(eqn)
        return eqn.replace(primitive=_FAST[eqn.primitive]) if is_covered else eqn

    return rewrite(jaxpr, swap)


def run_with_fast_random_bits(fn: Callable[..., object], *arrays: jax.Array) -> list[jax.Array]:
    """Calls `fn`, and lists the arrays that it returns."""
    return run_after(with_fast_random_bits, fn, *arrays)


def is_plain_threefry(eqn: JaxprEqn) -> bool:
    settings = [item for item in eqn.params.items() if item[0] not in ("shape", "bit_width")]
    draws = math.prod(eqn.params.get("shape", ()))
    return (
        type_of(eqn.invars[0]).dtype == jax.random.key_dtype(_threefry.IMPL)
        and all(setting in PLAIN_DRAW_PARAMS for setting in settings)
        and not is_symbolic(draws)
        and draws <= _MOST_DRAWS
    )


def draws_by_position(eqn: JaxprEqn) -> bool:
    """Whether `bits_at` gives the draws of this equation, or `keys_at` its keys."""
    with eqn.ctx.manager:
        return bool(jax.threefry_partitionable.value) and is_plain_threefry(eqn)


def bits_at(keys: jax.Array, positions: jax.Array, width: int) -> jax.Array:
    """Shape `(*keys.shape, *positions.shape)`: what each key draws at those flat positions."""

    def draw(data: jax.Array, positions: jax.Array) -> jax.Array:
        data = data.reshape(*keys.shape, *[1] * (positions.ndim - 1), 2)
        return _threefry.bits_at(data, positions.astype("uint32"), width)

    return _unfused(draw, keys, positions)


def keys_at(keys: jax.Array, positions: jax.Array) -> jax.Array:
    """Likewise, the keys at those flat positions of a split of each key."""
    return _fold_in(keys.reshape((*keys.shape, *[1] * positions.ndim)), positions)


def _bits(keys: jax.Array, *, shape: tuple[int, ...], bit_width: int, **_: object) -> jax.Array:
    draw = functools.partial(_threefry.bits, count=math.prod(shape), width=bit_width)
    return _unfused(draw, keys).reshape((*keys.shape, *shape))


def _split(keys: jax.Array, *, shape: tuple[int, ...], **_: object) -> jax.Array:
    split = functools.partial(_threefry.split, count=math.prod(shape))
    return _threefry.as_keys(_unfused(split, keys).reshape(*keys.shape, *shape, 2))


def _fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    return _threefry.as_keys(_unfused(_threefry.fold_in, keys, numbers))


def _unfused(fn: Callable[..., jax.Array], keys: jax.Array, *arrays: jax.Array) -> jax.Array:
    """Fused, the cipher would be repeated in each consumer, and a chain of keys compile slowly."""
    with jax.numpy_rank_promotion("allow"):
        return unfused(fn)(jax.random.key_data(keys), *arrays)


def _lowered_as(standard: Primitive, written_out: Callable[..., jax.Array]) -> Primitive:
    return stand_in(standard.name, standard, written_out, with_fast_random_bits)


_FAST = {
    primitives.random_bits_p: _lowered_as(primitives.random_bits_p, _bits),
    primitives.random_split_p: _lowered_as(primitives.random_split_p, _split),
    primitives.random_fold_in_p: _lowered_as(primitives.random_fold_in_p, _fold_in),
}
