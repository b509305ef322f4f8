"""Keeping the weight gradient of a narrow layer, such as a classifier's last, fast on the CPU.

JAX computes it as `(outputs, inputs)` and transposes that. XLA folds the transposition into the
product, whose rows are then too short to fill a vector register, and it takes four times as long.
"""

import functools
from typing import cast

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.mapping._jaxprs import rewrite, trace

_OVER_EXAMPLES = ((0,), (0,)), ((), ())
_NARROW = range(2, 16)
_FEWEST_INPUTS = 128
_FEWEST_EXAMPLES = 32  # with fewer, the product costs no more than its transposition


def with_wide_products(jaxpr: Jaxpr) -> Jaxpr:
    rewritten: Jaxpr = rewrite(jaxpr, lambda eqn: _pinned(eqn) if _is_narrow(eqn) else eqn)
    return rewritten


def _is_narrow(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not primitives.dot_general_p:
        return False
    lhs, rhs = (cast(ShapedArray, atom.aval) for atom in eqn.invars)
    return (
        eqn.params["dimension_numbers"] == _OVER_EXAMPLES
        and lhs.ndim == rhs.ndim == 2
        and lhs.dtype == rhs.dtype == np.float32
        and all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape))  # not symbolic
        and lhs.shape[0] >= _FEWEST_EXAMPLES
        and lhs.shape[1] in _NARROW
        and rhs.shape[1] >= _FEWEST_INPUTS
    )


def _pinned(eqn: JaxprEqn) -> JaxprEqn:
    """The same product, as one call, with a barrier that nothing is folded across."""
    product = functools.partial(eqn.primitive.bind, **eqn.params)

    @jax.jit
    def wide_product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        result: jax.Array = lax.optimization_barrier(product(lhs, rhs))
        return result

    (call,) = trace(wide_product, [atom.aval for atom in eqn.invars])[0].eqns
    pinned: JaxprEqn = eqn.replace(primitive=call.primitive, params=call.params)
    return pinned
