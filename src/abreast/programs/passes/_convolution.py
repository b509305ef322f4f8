"""Convolutions that stay fast when they are batched, looped over or differentiated.

XLA's CPU backend has a tuned kernel only for ungrouped, channels-last convolutions. It brings
others into that form only outside loops, and `vmap` over kernels makes grouped ones; what is left
runs up to 200 times slower. Each primitive here means exactly `conv_general_dilated`, takes its
derivatives and batching from that, and differs only in how it is lowered.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters import ad

from abreast.programs._jaxprs import rewrite
from abreast.programs.passes._convolution_forms import Form, convolve_as
from abreast.programs.passes._stand_ins import run_after, stand_in

_STANDARD = primitives.conv_general_dilated_p


def with_convolutions_as(form: Form, jaxpr: Jaxpr) -> Jaxpr:
    def swap(eqn: JaxprEqn) -> JaxprEqn:
        is_convolution = eqn.primitive is _STANDARD or eqn.primitive is _primitive("fitted")
        return eqn.replace(primitive=_primitive(form)) if is_convolution else eqn

    return jaxpr if form == "native" else rewrite(jaxpr, swap)


def run_with_fast_convolutions(
    fn: Callable[..., object], *arrays: object, form: Form = "fitted"
) -> jax.Array:
    """Calls `fn`, which returns one array."""
    return run_after(functools.partial(with_convolutions_as, form), fn, *arrays)[0]


def _transpose(
    form: Form, cotangent: object, lhs: Any, rhs: Any, **params: object
) -> list[jax.Array | None]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    of_lhs = ad.is_undefined_primal(lhs)
    unknown, known = (lhs, rhs) if of_lhs else (rhs, lhs)

    def pull_back(cotangent: jax.Array, known: jax.Array) -> object:
        def linear(operand: jax.Array) -> object:
            return _STANDARD.bind(*((operand, known) if of_lhs else (known, operand)), **params)

        return jax.linear_transpose(linear, unknown.aval)(cotangent)

    gradient = run_with_fast_convolutions(pull_back, cotangent, known, form=form)
    return [gradient, None] if of_lhs else [None, gradient]


@functools.cache
def _primitive(form: Form) -> Primitive:
    primitive = stand_in(
        f"{form}_convolution",
        _STANDARD,
        functools.partial(convolve_as, form),
        functools.partial(with_convolutions_as, form),
        "cpu" if form == "fitted" else None,
    )
    ad.defjvp(
        primitive,
        lambda tangent, lhs, rhs, **params: primitive.bind(tangent, rhs, **params),
        lambda tangent, lhs, rhs, **params: primitive.bind(lhs, tangent, **params),
    )
    ad.primitive_transposes[primitive] = functools.partial(_transpose, form)
    return primitive
