"""A convolution that stays fast on the CPU when it is batched, looped over or differentiated.

XLA's CPU backend has a tuned kernel only for ungrouped, channels-last convolutions. It brings
others into that form only outside loops, and `vmap` over kernels makes grouped ones; what is left
runs up to 200 times slower. The primitive here means exactly `conv_general_dilated`, takes its
derivatives and batching from that, and differs only in how it is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters import ad, batching, mlir

from abreast.programs._jaxprs import rewrite
from abreast.programs._tracing import evaluate, trace
from abreast.programs.passes._convolution_forms import convolve_on_cpu

_STANDARD = primitives.conv_general_dilated_p
_convolution_p = Primitive("abreast_convolution")


def with_fast_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    def swap(eqn: JaxprEqn) -> JaxprEqn:
        return eqn.replace(primitive=_convolution_p) if eqn.primitive is _STANDARD else eqn

    rewritten: Jaxpr = rewrite(jaxpr, swap)
    return rewritten


def run_with_fast_convolutions(fn: Callable[..., Any], *arrays: Any) -> Any:
    """Calls `fn`, which returns one array."""
    jaxpr, closed_over = trace(fn, [jax.typeof(array) for array in arrays])
    return evaluate(with_fast_convolutions(jaxpr), *arrays, *closed_over)[0]


def _transpose(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    of_lhs = ad.is_undefined_primal(lhs)
    unknown, known = (lhs, rhs) if of_lhs else (rhs, lhs)

    def pull_back(cotangent: Any, known: Any) -> Any:
        def linear(operand: Any) -> Any:
            return _STANDARD.bind(*((operand, known) if of_lhs else (known, operand)), **params)

        return jax.linear_transpose(linear, unknown.aval)(cotangent)

    gradient = run_with_fast_convolutions(pull_back, cotangent, known)
    return [gradient, None] if of_lhs else [None, gradient]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    standard = functools.partial(_STANDARD.bind, **params)
    return run_with_fast_convolutions(jax.vmap(standard, tuple(axes)), *operands), 0


_convolution_p.def_impl(_STANDARD.bind)
_convolution_p.def_effectful_abstract_eval(_STANDARD.abstract_eval)
ad.defjvp(
    _convolution_p,
    lambda tangent, lhs, rhs, **params: _convolution_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, rhs, **params: _convolution_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_convolution_p] = _transpose
batching.primitive_batchers[_convolution_p] = _batch
mlir.register_lowering(_convolution_p, mlir.lower_fun(_STANDARD.bind, multiple_results=False))
mlir.register_lowering(
    _convolution_p, mlir.lower_fun(convolve_on_cpu, multiple_results=False), platform="cpu"
)
