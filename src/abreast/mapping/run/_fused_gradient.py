"""Taking each member's gradient in the forward loop, while its values are still in the cache.

When a member's only output is a real scalar, its derivative is one gradient that a cotangent merely
scales. So the loop can keep gradients instead of activations, and nothing is recomputed. This is a
`custom_jvp`, which leaves forward mode and higher derivatives working.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from abreast.mapping.run._sweep import Arrays, Sweep


def with_fused_gradient(sweep: Sweep, forward_chunk: int | None) -> Callable[..., Arrays]:
    forward = dataclasses.replace(sweep, chunk=forward_chunk or sweep.chunk)
    is_summed = sweep.reductions[0] == "sum"

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Arrays, Arrays]:
        moved = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def of_moved(fn: Callable[..., Arrays], inputs: Sequence[Any]) -> Callable[..., Any]:
            return lambda chosen: fn(*(chosen.get(i, x) for i, x in enumerate(inputs)))[0]

        if not moved or not (is_summed or all(sweep.mapped[i] for i in moved)):
            # A shared input would need a separate gradient from every member.
            value, tangent = jax.jvp(
                of_moved(sweep, primals), ({i: primals[i] for i in moved},), (moved,)
            )
            return [value], [tangent]

        def value_and_gradients(*inputs: Any) -> Arrays:
            differentiated = jax.value_and_grad(of_moved(sweep.fn, inputs))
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

    mapped = jax.custom_jvp(lambda *inputs: forward(*inputs))
    mapped.defjvp(rule, symbolic_zeros=True)
    return mapped
