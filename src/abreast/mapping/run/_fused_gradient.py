"""Taking each member's gradient in the forward loop, while its values are still in the cache.

When a member's only output is a real scalar, its derivative is one gradient that a cotangent merely
scales. So the loop can keep gradients instead of activations, and nothing is recomputed. This is a
`custom_jvp`, which leaves forward mode and higher derivatives working.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from abreast.mapping.run._sweep import Sweep
from abreast.programs import FlatFunction, of_some


def with_fused_gradient(sweep: Sweep, forward_chunk: int | None) -> FlatFunction:
    loop = dataclasses.replace(sweep.loop, chunk=forward_chunk or sweep.loop.chunk)
    forward = dataclasses.replace(sweep, loop=loop)
    mapped = jax.custom_jvp(lambda *inputs: forward(*inputs))
    mapped.defjvp(functools.partial(_value_and_tangent, sweep), symbolic_zeros=True)
    return mapped


def _value_and_tangent(
    sweep: Sweep, primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[list[jax.Array], list[jax.Array]]:
    moved = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    is_summed = sweep.reductions[0] == "sum"
    if not moved or not (is_summed or all(sweep.mapped[i] for i in moved)):
        # A shared input would need a separate gradient from every member.
        return jax.jvp(of_some(sweep, primals), ({i: primals[i] for i in moved},), (moved,))

    def value_and_gradients(*inputs: jax.Array) -> list[jax.Array]:
        differentiated = jax.value_and_grad(lambda chosen: of_some(sweep.fn, inputs)(chosen)[0])
        value, gradients = differentiated({i: inputs[i] for i in moved})
        return [value, *gradients.values()]

    reductions = list(sweep.reductions)
    reductions.extend("stack" if sweep.mapped[i] else "sum" for i in moved)
    fused = dataclasses.replace(sweep, fn=value_and_gradients, reductions=reductions)
    value, *gradients = fused(*primals)
    terms = [
        jnp.sum(gradient * tangent, axis=range(value.ndim, gradient.ndim)).astype(value.dtype)
        for gradient, tangent in zip(gradients, moved.values(), strict=True)
    ]
    return [value], [sum(terms[1:], start=terms[0])]
