"""What one member's program costs, and whether members may be batched at all."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from abreast.programs._jax_versions import opened, scan_counts
from abreast.programs._jaxprs import inner_jaxprs
from abreast.trees import draws_as_in_a_loop, is_key

# Operations whose results XLA folds into their consumers instead of storing them.
_VIEWS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "iota", "stop_gradient", "copy", "transpose"}
)


@dataclasses.dataclass
class Profile:
    """The work of one member. "Own" values differ between members; "shared" ones do not.

    Attributes:
        own_flops: in products of two own operands, which batching does not merge.
        mergeable_flops: in products of an own and a shared operand, which batching makes one.
        shared_flops: in products that are the same for every member.
        convolution_flops: the part of the first two that is in convolutions.
        value_bytes: all own intermediate values, counting loop iterations.
        step_bytes: the same, counting each loop body once.
        product_bytes: the part of `value_bytes` that products and convolutions give.
        merged_bytes: the own operands of mergeable products, which batching copies.
        widest_merged: the bytes of their largest result, which batching transposes.
        step_flops: own and mergeable flops, counting each loop body once.
        operations: how many own operations give those values, counting loop iterations.
        loops: how many loops it has.
        gradient_scales: whether reverse mode works on it and is linear in the cotangent.
        hazard: why a batched run would differ from the loop, if it would.
    """

    own_flops: int = 0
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
    gradient_scales: bool = True
    hazard: str | None = None

    @property
    def flops(self) -> int:
        return self.own_flops + self.mergeable_flops


def size_in_bytes(aval: Any) -> int:
    if not hasattr(aval, "dtype"):
        return 0
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def profile(jaxpr: Jaxpr, own_inputs: Sequence[bool]) -> Profile:
    found = Profile()
    _visit(jaxpr, own_inputs, found, repeats=1)
    return found


def own_outputs(jaxpr: Jaxpr, own_inputs: Sequence[bool]) -> list[bool]:
    """For each output, whether it can differ between members."""
    return _visit(jaxpr, own_inputs, Profile(), repeats=1)


def _visit(jaxpr: Jaxpr, own_inputs: Sequence[bool], found: Profile, repeats: int) -> list[bool]:
    own = {var for var, flag in zip(jaxpr.invars, own_inputs, strict=True) if flag}

    def flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in own for atom in atoms]

    for eqn in jaxpr.eqns:
        results = _visit_eqn(eqn, flags(eqn.invars), found, repeats)
        own.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


def _visit_eqn(eqn: JaxprEqn, own: list[bool], found: Profile, repeats: int) -> list[bool]:
    inner = list(inner_jaxprs(eqn))
    found.gradient_scales &= _gradient_scales(eqn)
    if eqn.primitive is primitives.custom_vjp_call_p and not any(own):
        found.hazard = "a batched custom_vjp of shared values would see the sum of the cotangents"
    if eqn.primitive is primitives.scan_p:
        return _visit_scan(eqn, own, found, repeats)
    if eqn.primitive is primitives.cond_p:
        if own[0] and (eqn.effects or any(map(_has_while_loop, inner))):
            found.hazard = "a batched cond would run the loop or effect of the branch not taken"
        by_branch = [_visit(branch, own[1:], found, repeats) for branch in inner]
        return [own[0] or any(column) for column in zip(*by_branch, strict=True)]
    if eqn.primitive is primitives.while_p:
        found.loops += 1
        if any(own) and eqn.effects:
            found.hazard = "a batched while_loop would repeat its effects for finished members"
    elif len(inner) == 1 and _is_called_with(inner[0], eqn):
        return _visit(inner[0], own, found, repeats)
    for body in inner:
        _visit(body, [any(own)] * len(body.invars), found, repeats)
    _count(eqn, own, found, repeats)
    return [any(own) or eqn.primitive is primitives.axis_index_p] * len(eqn.outvars)


def _gradient_scales(eqn: JaxprEqn) -> bool:
    # A custom backward rule may clip, and float16 gradients rely on a scaled loss.
    if eqn.effects or eqn.primitive in (primitives.while_p, primitives.custom_vjp_call_p):
        return False
    dtypes = (str(getattr(var.aval, "dtype", "")) for var in eqn.outvars)
    return not any(dtype.startswith(("float16", "float8")) for dtype in dtypes)


def _is_called_with(body: Jaxpr, eqn: JaxprEqn) -> bool:
    shapes = [[getattr(v.aval, "shape", None) for v in x.invars] for x in (body, eqn)]
    return shapes[0] == shapes[1] and len(body.outvars) == len(eqn.outvars)


def _visit_scan(eqn: JaxprEqn, own: list[bool], found: Profile, repeats: int) -> list[bool]:
    body, (consts, carried) = opened(eqn.params["jaxpr"]), scan_counts(eqn)
    while True:
        results = own_outputs(body, own)
        carry = [a or b for a, b in zip(own[consts : consts + carried], results, strict=False)]
        widened = [*own[:consts], *carry, *own[consts + carried :]]
        if widened == own:
            break
        own = widened
    found.loops += 1
    _visit(body, own, found, repeats * eqn.params["length"])
    return [*carry, *results[carried:]]


def _count(eqn: JaxprEqn, own: list[bool], found: Profile, repeats: int) -> None:
    flops = repeats * _flops(eqn)
    if not any(own):
        found.shared_flops += flops
        return
    if flops:
        found.step_flops += flops // repeats
        if all(own):
            found.own_flops += flops
        else:
            found.mergeable_flops += flops
            found.merged_bytes += size_in_bytes(eqn.invars[own.index(True)].aval)
            found.widest_merged = max(found.widest_merged, size_in_bytes(eqn.outvars[0].aval))
        if eqn.primitive is not primitives.dot_general_p:
            found.convolution_flops += flops
    if eqn.primitive.name not in _VIEWS:
        size = sum(size_in_bytes(var.aval) for var in eqn.outvars)
        found.value_bytes += repeats * size
        found.step_bytes += size
        found.operations += repeats
        found.product_bytes += repeats * size * bool(flops)
    if _draws_differently_when_batched(eqn):
        found.hazard = "batched rbg keys would draw other values than a loop does"


def _flops(eqn: JaxprEqn) -> int:
    if eqn.primitive is primitives.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(shape_of(eqn.invars[0])[axis] for axis in contracted)
    elif "window_strides" in eqn.params and "feature_group_count" in eqn.params:
        kernel = shape_of(eqn.invars[1])
        terms = math.prod(kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    else:
        return 0
    return 2 * terms * math.prod(shape_of(eqn.outvars[0]))


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _has_while_loop(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive is primitives.while_p or any(map(_has_while_loop, inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
    )


def _draws_differently_when_batched(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "rng_bit_generator":
        return True
    if eqn.primitive.name not in ("random_bits", "random_split", "random_fold_in"):
        return False
    key: Any = eqn.invars[0].aval
    return is_key(key) and not draws_as_in_a_loop(key.dtype)
