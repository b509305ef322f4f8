"""What one member's program costs."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.programs._dependence import only_calls, own_outputs
from abreast.programs._jaxprs import Atom, shape_of, type_of
from abreast.support import guessed

FLOPS_A_SECOND, BYTES_A_SECOND = 6e10, 4e10  # on one core of a CPU
# Operations whose results XLA folds into their consumers instead of storing them.
VIEWS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "iota", "stop_gradient", "copy", "transpose"}
)


@dataclasses.dataclass
class Profile:
    """The work of one member. "Own" values differ between members; "shared" ones do not.

    Attributes:
        flops: in products and convolutions that have an own operand.
        mergeable_flops: the part of those with a shared operand too, which batching makes one.
        shared_flops: in products that are the same for every member.
        convolution_flops: the part of `flops` that is in convolutions.
        value_bytes: all own intermediate values, counting loop iterations.
        step_bytes: the same, counting each loop body once.
        product_bytes: the part of `value_bytes` that products and convolutions give.
        merged_bytes: the own operands of mergeable products, which batching copies.
        widest_merged: the bytes of their largest result, which batching transposes.
        step_flops: `flops`, counting each loop body once.
        operations: how many own operations give those values, counting loop iterations.
        loops: how many loops it has.
    """

    flops: int = 0
    mergeable_flops: int = 0
    shared_flops: int = 0
    convolution_flops: int = 0
    value_bytes: int = 0
    step_bytes: int = 0
    product_bytes: int = 0
    merged_bytes: int = 0
    widest_merged: int = 0
    step_flops: int = 0
    operations: int = 0
    loops: int = 0


def size_in_bytes(atom: Atom) -> int:
    aval = type_of(atom)  # a token has no dtype
    return (
        int(math.prod(guessed(aval.shape)) * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0
    )


def profile(jaxpr: Jaxpr, own_inputs: Sequence[bool]) -> Profile:
    found = Profile()
    own_outputs(jaxpr, own_inputs, functools.partial(_count, found))
    return found


def _count(found: Profile, eqn: JaxprEqn, own: list[bool], repeats: int) -> None:
    found.loops += eqn.primitive in (primitives.scan_p, primitives.while_p)
    if only_calls(eqn):
        return
    terms = product_shape(eqn)
    flops = 0 if terms is None else repeats * 2 * math.prod(terms)
    if not any(own):
        found.shared_flops += flops
        return
    if flops:
        found.step_flops += flops // repeats
        found.flops += flops
        if not all(own):
            found.mergeable_flops += flops
            found.merged_bytes += size_in_bytes(eqn.invars[own.index(True)])
            found.widest_merged = max(found.widest_merged, size_in_bytes(eqn.outvars[0]))
        if eqn.primitive is not primitives.dot_general_p:
            found.convolution_flops += flops
    if eqn.primitive.name not in VIEWS:
        size = sum(map(size_in_bytes, eqn.outvars))
        found.value_bytes += repeats * size
        found.step_bytes += size
        found.operations += repeats
        found.product_bytes += repeats * size if flops else 0


def product_shape(eqn: JaxprEqn) -> tuple[int, ...] | None:
    """For a product or a convolution, the axes of its result and those that it sums over."""
    if eqn.primitive is primitives.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = [shape_of(eqn.invars[0])[axis] for axis in contracted]
    elif "window_strides" in eqn.params and "feature_group_count" in eqn.params:
        kernel = shape_of(eqn.invars[1])
        terms = [kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:]]
    else:
        return None
    return tuple(guessed([*shape_of(eqn.outvars[0]), *terms]))
