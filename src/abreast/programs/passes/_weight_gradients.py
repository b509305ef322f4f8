"""Keeping weight gradients, which are products over all examples, fast on the CPU.

Where the examples have several axes, such as a batch of sequences, XLA transposes an operand in
memory before it merges them. Merged beforehand, they need no copy.

JAX computes the gradient as `(outputs, inputs)` and transposes that. XLA folds the transposition
into the product. For a narrow layer, such as a classifier's last, the rows are then too short to
fill a vector register, and it takes four times as long.
"""

import math

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.programs._jaxprs import rewrite, type_of
from abreast.programs._tracing import trace
from abreast.support import is_symbolic

_OVER_EXAMPLES = ((0,), (0,)), ((), ())
_NARROW = range(2, 16)
_FEWEST_INPUTS = 128
_FEWEST_EXAMPLES = 32  # with fewer, the product costs no more than its transposition


def with_fast_weight_gradients(jaxpr: Jaxpr) -> Jaxpr:
    return rewrite(jaxpr, _in_fast_form)


def _in_fast_form(eqn: JaxprEqn) -> JaxprEqn:
    if not _is_over_examples(eqn):
        return eqn
    lhs, rhs = map(type_of, eqn.invars)
    examples, outputs, inputs = math.prod(lhs.shape[:-1]), lhs.shape[-1], rhs.shape[-1]
    is_narrow = examples >= _FEWEST_EXAMPLES and outputs in _NARROW and inputs >= _FEWEST_INPUTS
    if lhs.ndim == 2 and not is_narrow:
        return eqn

    @jax.jit
    def weight_gradient(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        matrices = lhs.reshape(examples, outputs), rhs.reshape(examples, inputs)
        params = {**eqn.params, "dimension_numbers": _OVER_EXAMPLES}
        product: jax.Array = eqn.primitive.bind(*matrices, **params)
        return lax.optimization_barrier(product) if is_narrow else product

    (call,) = trace(weight_gradient, [lhs, rhs])[0].eqns
    replaced: JaxprEqn = eqn.replace(primitive=call.primitive, params=call.params)
    return replaced


def _is_over_examples(eqn: JaxprEqn) -> bool:
    """Whether it is a product that sums over all but the last axis of both its operands."""
    if eqn.primitive is not primitives.dot_general_p:
        return False
    lhs, rhs = map(type_of, eqn.invars)
    leading = tuple(range(lhs.ndim - 1))
    return (
        eqn.params["dimension_numbers"] == ((leading, leading), ((), ()))
        and lhs.ndim == rhs.ndim
        and lhs.ndim >= 2
        and lhs.dtype == rhs.dtype == np.float32
        and not is_symbolic(*lhs.shape, *rhs.shape)
        and not any((*lhs.sharding.spec, *rhs.sharding.spec))  # a split axis cannot be merged
    )
