"""Taking each member's gradient in the forward loop, while its values are still in the cache.

When a member's only output is a real scalar, its derivative is one gradient that a cotangent merely
scales. So the loop can keep gradients instead of activations, and nothing is recomputed. This is a
`custom_jvp`, which leaves forward mode and higher derivatives working.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from abreast.mapping.run._sweep import Sweep
from abreast.programs import FlatFunction, Tangents, moving, of_some, push_forward
from abreast.programs.passes import run_with_rules_kept

_Tangent = Callable[..., jax.Array]

# The tangent of the members' values. Its operands are the inputs, `count` gradients and as many
# tangents. Only its transpose reads the gradients: they can be NaN where forward mode is finite, as
# behind a `where`. So all else runs `exact`, the plain forward derivative of inputs and tangents.
_tangent_p = Primitive("abreast_fused_tangent")


def with_fused_gradient(sweep: Sweep) -> FlatFunction:
    mapped = jax.custom_jvp(lambda *inputs: sweep(*inputs))
    mapped.defjvp(functools.partial(_value_and_tangent, sweep), symbolic_zeros=True)
    return mapped


def _value_and_tangent(
    sweep: Sweep, primals: Sequence[jax.Array], tangents: Tangents
) -> tuple[list[jax.Array], list[jax.Array]]:
    moved = moving(tangents)
    positions, count = list(moved), len(primals)

    def plainly(*operands: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        inputs, directions = operands[:count], dict(zip(positions, operands[count:], strict=True))
        return push_forward(sweep, inputs, directions)

    is_summed = sweep.reductions[0] == "sum"
    if not moved or not (is_summed or all(sweep.mapped[i] for i in moved)):
        return plainly(*primals, *moved.values())  # a shared input has a gradient for each member

    def value_and_gradients(*inputs: jax.Array) -> list[jax.Array]:
        differentiated = jax.value_and_grad(lambda chosen: of_some(sweep.fn, inputs)(chosen)[0])
        value, gradients = differentiated({i: inputs[i] for i in positions})
        return [value, *gradients.values()]

    def exact(*operands: jax.Array) -> jax.Array:
        return plainly(*operands)[1][0]

    reductions = list(sweep.reductions)
    reductions.extend("stack" if sweep.mapped[i] else "sum" for i in moved)
    # The gradient has taken each rule out of the checkpoint that kept it.
    step = functools.partial(run_with_rules_kept, value_and_gradients)
    fused = dataclasses.replace(sweep, fn=step, reductions=reductions)
    value, *gradients = fused(*primals)
    operands = *primals, *gradients, *moved.values()
    tangent = _tangent_p.bind(*operands, exact=exact, count=len(moved), aval=jax.typeof(value))
    return [value], [tangent]


def _without_gradients(operands: Sequence[Any], count: int) -> list[Any]:
    return [*operands[: -2 * count], *operands[-count:]]


def _evaluate(*operands: jax.Array, exact: _Tangent, count: int, aval: ShapedArray) -> jax.Array:
    return exact(*_without_gradients(operands, count))


def _jvp(
    operands: Sequence[jax.Array], tangents: Tangents, **params: Any
) -> tuple[jax.Array, jax.Array]:
    moved = moving(tangents)
    (value,), (tangent,) = push_forward(lambda *xs: [_evaluate(*xs, **params)], operands, moved)
    return value, tangent


def _transpose(
    cotangent: jax.Array | ad.Zero, *operands: Any, count: int, **_: object
) -> list[jax.Array | None]:
    def scaled(gradient: jax.Array, tangent: Any) -> jax.Array | None:
        if isinstance(cotangent, ad.Zero) or not ad.is_undefined_primal(tangent):
            return None
        scale = jnp.expand_dims(cotangent, range(cotangent.ndim, gradient.ndim))
        # What cuts a gradient off, as `relu` does, cuts off an infinite cotangent too.
        scale = jnp.where((gradient == 0) & ~jnp.isfinite(scale), 0, scale)
        return (scale.astype(gradient.dtype) * gradient).astype(tangent.aval.dtype)

    cotangents = map(scaled, operands[-2 * count : -count], operands[-count:])
    return [None] * (len(operands) - count) + list(cotangents)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    exact: _Tangent,
    count: int,
    aval: ShapedArray,
) -> tuple[jax.Array, int]:
    # All get the axis first, where the transpose looks for it.
    batched = jax.vmap(lambda *arrays: arrays[-2 * count :], tuple(axes))(*operands)
    size, input_axes = len(batched[0]), axes[: -2 * count]
    exact = jax.vmap(exact, (*input_axes, *[0] * count))
    aval = jax.typeof(jax.eval_shape(lambda y: jax.lax.broadcast(y, (size,)), aval))
    return _tangent_p.bind(
        *operands[: -2 * count], *batched, exact=exact, count=count, aval=aval
    ), 0


_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *_, exact, count, aval: aval)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
