"""Whether a faster plan is shown to give the loop's results, and if not, what stands in its way."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.mapping._job import Task
from abreast.mapping._options import Options
from abreast.programs import (
    Effect,
    derivative_by_users_rule,
    effects_of,
    equations_under,
    has_batching_rule,
    has_users_rule,
    inner_jaxprs,
    is_callback,
    is_opaque,
    members_part_ways,
    only_calls,
    only_prints,
    operation_name,
    own_outputs,
    own_results,
    programs_in_rule,
    type_of,
)
from abreast.trees import draws_as_in_a_loop, is_inexact_type, is_key

_DRAWS = "random_bits", "random_split", "random_fold_in", "random_gamma"
# Each hides a loop that goes on until its values settle.
_ITERATIVE = frozenset(
    {"random_gamma", "random_gamma_grad", "igamma", "igammac", "igamma_grad_a"}
    | {"regularized_incomplete_beta", "svd", "eig", "eigh", "schur"}
)


class Hazard(NamedTuple):
    """Why members must run one at a time.

    Attributes:
        is_silent: whether a batch could change results or effects with no error. Otherwise it
            follows the operation's own rule for `jax.vmap`, or at worst raises or does not end.
    """

    reason: str
    is_silent: bool = True


_Check = Callable[[JaxprEqn, list[bool]], Hazard | None]


def batching_hazard(task: Task, options: Options) -> Hazard | None:
    """Why a batched run could differ from the loop, if it could."""
    views = [task.own_inputs]
    if len(task.sizes) > 1:  # what is own in the grid may be shared along one of its axes
        views += [[feed.axes[axis] is not None for feed in task.feeds] for axis in range(2)]
    checks = [*CHECKS, _checked_out_of_turn] if options.checked else CHECKS
    found = [
        h for own in views for h in _hazards(task.program, own, checks, options.differentiable)
    ]
    return max(found, key=lambda hazard: hazard.is_silent, default=None)


def copies_leave_a_trace(program: Jaxpr) -> bool:
    """Whether running a member once more, with its result unused, could change anything."""
    has_rule = any(eqn.primitive is primitives.custom_vjp_call_p for eqn in _equations(program))
    return has_rule or bool(effects_of(program))  # a rule may turn a zero into any gradient


def can_fuse_gradient(program: Jaxpr) -> bool:
    """Whether reverse mode works on it and is linear in the cotangent."""
    for eqn in _equations(program):
        if not _scales(eqn):
            return False
        if has_users_rule(eqn):
            derivative = derivative_by_users_rule(eqn)
            if derivative is None or not all(map(_scales, _equations(derivative))):
                return False
    return True


def can_stand_in_a_rule(program: Jaxpr) -> bool:
    """Whether its derivative is the same if it is traced later, inside a `custom_jvp` rule.

    There JAX cannot batch a `custom_vjp`, keep a Ref, or see a check or the name of an outer axis.
    """
    return not any(
        is_opaque(eqn) or has_users_rule(eqn) or (eqn.effects and not only_prints(eqn))
        for eqn in _with_those_of_rules(program)
    )


def why_not_to_try(program: Jaxpr, is_differentiated: bool) -> str | None:
    """Why it must not run on made-up inputs, if it must not."""
    equations = list(_with_those_of_rules(program) if is_differentiated else _equations(program))
    for eqn in filter(has_users_rule, tuple(equations) if is_differentiated else ()):
        if (derivative := derivative_by_users_rule(eqn)) is None:
            return "a derivative rule in it cannot be read beforehand"
        equations += _equations(derivative)
    if any(eqn.primitive is primitives.while_p for eqn in equations):
        return "a loop of unknown length in it might not end on made-up inputs"
    for eqn in equations:
        if eqn.primitive.name in _ITERATIVE:
            return f"its {eqn.primitive.name} might not end on made-up inputs"
    if not all(map(_is_harmless, equations)):
        return "it has effects or callbacks, or an operation that might"
    return None


def _scales(eqn: JaxprEqn) -> bool:
    # A custom backward rule may clip, and float16 gradients rely on a scaled loss.
    if eqn.primitive in (primitives.while_p, primitives.custom_vjp_call_p):
        return False
    dtypes = (str(getattr(var.aval, "dtype", "")) for var in eqn.outvars)
    is_narrow = any(dtype.startswith(("float16", "float8")) for dtype in dtypes)
    return not (is_narrow or eqn.effects or is_opaque(eqn))


def _hazards(
    program: Jaxpr, own_inputs: list[bool], checks: Sequence[_Check], reads_rules: bool
) -> Iterator[Hazard]:
    visited: list[tuple[JaxprEqn, list[bool]]] = []
    own_outputs(program, own_inputs, lambda eqn, own, _: visited.append((eqn, own)))
    for eqn, own in visited:
        yield from filter(None, (check(eqn, own) for check in checks))
        if reads_rules:
            yield from _hazards_of_rules(eqn, own)


def _hazards_of_rules(eqn: JaxprEqn, own: list[bool]) -> Iterator[Hazard]:
    """A derivative that is taken outside the map batches rules that are not in the program."""
    if members_part_ways(eqn, own):
        derivatives = filter(None, map(derivative_by_users_rule, equations_under(eqn)))
        rules = list(derivatives)
        if not all(_is_harmless(inner) for rule in rules for inner in _equations(rule)):
            reason = "a batched cond or while_loop would run a derivative rule out of turn"
            yield Hazard(reason, is_silent=any(map(effects_of, rules)))
    if derivative := derivative_by_users_rule(eqn):
        cotangents = [any(own)] * (len(derivative.invars) - len(own))
        for hazard in _hazards(derivative, [*own, *cotangents], CHECKS, reads_rules=False):
            yield hazard._replace(reason=f"in a derivative rule, {hazard.reason}")


def _equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    return (eqn for outer in program.eqns for eqn in equations_under(outer))


def _with_those_of_rules(program: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in _equations(program):
        yield eqn
        for held in programs_in_rule(eqn):
            yield from _equations(held)


def _is_harmless(eqn: JaxprEqn) -> bool:
    """Whether it ends, and nobody can tell that it ran, whatever its operands are."""
    may_not_end = eqn.primitive is primitives.while_p
    return not (may_not_end or eqn.effects or is_callback(eqn) or is_opaque(eqn))


def _is_harmless_inside(eqn: JaxprEqn) -> bool:
    return all(_is_harmless(inner) for body in inner_jaxprs(eqn) for inner in _equations(body))


def _unknown_primitive(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    name = operation_name(eqn)
    if is_opaque(eqn):
        reason = f"{name} holds a program or function that is not known to batch as it loops"
        return Hazard(reason, is_silent=False)
    if any(own) and not (only_calls(eqn) or has_batching_rule(eqn)):
        return Hazard(f"JAX has no rule to batch this {name}", is_silent=False)
    return None


def _rule_of_shared_value(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    is_backward = eqn.primitive is primitives.custom_vjp_call_p
    if not (is_backward or (eqn.primitive is primitives.custom_jvp_call_p and any(own))):
        return None
    results = zip(eqn.outvars, own_results(eqn, own), strict=True)
    if all(is_own or not is_inexact_type(var.aval) for var, is_own in results):
        return None
    if is_backward:
        return Hazard("a batched custom_vjp of shared values would see the sum of the cotangents")
    reason = "a batched custom_jvp with a shared result would give all members one derivative"
    return Hazard(reason) if has_users_rule(eqn) else None


def _branch_not_taken(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    if eqn.primitive is not primitives.cond_p or not own[0] or _is_harmless_inside(eqn):
        return None
    has_loop = any(inner.primitive is primitives.while_p for inner in equations_under(eqn))
    reason = "a batched cond would run the loop or effect of the branch not taken"
    return Hazard(reason, is_silent=has_loop or bool(eqn.effects))


def _finished_member(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    is_uneven = eqn.primitive is primitives.while_p and members_part_ways(eqn, own)
    if not is_uneven or _is_harmless_inside(eqn):
        return None
    reason = "a batched while_loop would repeat its inner loops and effects for finished members"
    return Hazard(reason, is_silent=bool(eqn.effects))


def _effect_of_each_member(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    effects, name = effects_of(eqn), eqn.primitive.name
    if not effects or any(inner_jaxprs(eqn)):  # then it only passes on those of its equations
        return None
    if Effect.UNKNOWN in effects:
        return Hazard(f"{name} has an effect that is not known to batch as it loops")
    if Effect.ORDERED in effects:
        return Hazard(f"an ordered {name} must run for one member after another")
    if Effect.WRITE in effects and not own[0]:
        return Hazard("members that write to one Ref must do so in turn")
    reason = f"a batched {name} of shared values would run only once"
    return None if any(own) else Hazard(reason, is_silent=name != "debug_print")


def _random_draw(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    name = eqn.primitive.name
    if name == "rng_uniform":
        return Hazard("a batched rng_uniform would give all members one draw")
    if not any(own) or name not in (*_DRAWS, "rng_bit_generator"):
        return None
    key = type_of(eqn.invars[0])
    if is_key(key) and draws_as_in_a_loop(key.dtype):
        return None
    if is_key(key) and "rbg" not in str(key.dtype):
        return Hazard(f"batched keys of type {key.dtype} are not known to draw what a loop does")
    return Hazard("batched rbg keys would draw other values than a loop does")


def _checked_out_of_turn(eqn: JaxprEqn, own: list[bool]) -> Hazard | None:
    reason = "checkify would check the work that a member skips in a batched cond or while_loop"
    return Hazard(reason, is_silent=False) if members_part_ways(eqn, own) else None


# Each gets an equation and which of its operands are own. The fuzzer shows that each is needed.
CHECKS = (
    _unknown_primitive,
    _rule_of_shared_value,
    _branch_not_taken,
    _finished_member,
    _effect_of_each_member,
    _random_draw,
)
