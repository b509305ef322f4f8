"""A convolution that stays fast on the CPU when it is batched, looped over or differentiated.

XLA's CPU backend has a tuned kernel only for ungrouped, channels-last convolutions. It brings
others into that form only outside loops, and `vmap` over kernels makes grouped ones; what is left
runs up to 200 times slower. The primitive here means exactly `conv_general_dilated`, takes its
derivatives and batching from that, and differs only in how it is lowered.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, primitives
from jax.interpreters import ad

from abreast.programs._jaxprs import rewrite
from abreast.programs.passes._convolution_forms import convolve_on_cpu
from abreast.programs.passes._stand_ins import run_after, stand_in

_STANDARD = primitives.conv_general_dilated_p


def with_fast_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    def swap(eqn: JaxprEqn) -> JaxprEqn:
        return eqn.replace(primitive=_convolution_p) if eqn.primitive is _STANDARD else eqn

    return rewrite(jaxpr, swap)


def run_with_fast_convolutions(fn: Callable[..., object], *arrays: object) -> jax.Array:
    """Calls `fn`, which returns one array."""
    return run_after(with_fast_convolutions, fn, *arrays)[0]


def _transpose(cotangent: object, lhs: Any, rhs: Any, **params: object) -> list[jax.Array | None]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    of_lhs = ad.is_undefined_primal(lhs)
    unknown, known = (lhs, rhs) if of_lhs else (rhs, lhs)

    def pull_back(cotangent: jax.Array, known: jax.Array) -> object:
        def linear(operand: jax.Array) -> object:
            return _STANDARD.bind(*((operand, known) if of_lhs else (known, operand)), **params)

        return jax.linear_transpose(linear, unknown.aval)(cotangent)

    gradient = run_with_fast_convolutions(pull_back, cotangent, known)
    return [gradient, None] if of_lhs else [None, gradient]


_convolution_p = stand_in("convolution", _STANDARD, convolve_on_cpu, with_fast_convolutions)
ad.defjvp(
    _convolution_p,
    lambda tangent, lhs, rhs, **params: _convolution_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, rhs, **params: _convolution_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_convolution_p] = _transpose
