"""Seeing what a user's derivative rule does, before a derivative is asked for."""

from collections.abc import Hashable

import jax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.programs._fingerprint import read_rule
from abreast.programs._gradients import FlatFunction, pull_back
from abreast.programs._primitives import is_code
from abreast.programs._tracing import trace
from abreast.trees import is_inexact_type


def has_users_rule(eqn: JaxprEqn) -> bool:
    """The rules of JAX and the frameworks, such as that of `relu`, are plain arithmetic."""
    if eqn.primitive is not primitives.custom_jvp_call_p:
        return eqn.primitive is primitives.custom_vjp_call_p
    return any(read_rule(rule).may_be_users for rule in filter(is_code, eqn.params.values()))


def programs_in_rule(eqn: JaxprEqn) -> list[Jaxpr]:
    """Those that a forward rule holds. The user's code may be in them, traced already."""
    if eqn.primitive is not primitives.custom_jvp_call_p:
        return []
    return [p for rule in filter(is_code, eqn.params.values()) for p in read_rule(rule).programs]


def is_library_code(value: object) -> bool:
    """Whether all that it can reach is of JAX or a framework, and cannot change."""
    state = read_rule(value)
    return not (state.may_be_users or state.can_change)


def library_rule(eqn: JaxprEqn) -> Hashable:
    """Equal for one forward rule of JAX or a framework, at any shapes. None for a user's."""
    states = [read_rule(rule, any_shape=True) for rule in filter(is_code, eqn.params.values())]
    if any(state.may_be_users for state in states):
        return None
    return tuple(state.key for state in states)


def derivative_by_users_rule(eqn: JaxprEqn) -> Jaxpr | None:
    """From its operands and cotangents to gradients. None if it has no such rule, or that fails."""
    if not has_users_rule(eqn):
        return None
    operands = [atom.aval for atom in eqn.invars]
    first = eqn.params["num_consts"]  # a rule has no derivative for what it closed over
    moved = [i for i, aval in enumerate(operands) if i >= first and is_inexact_type(aval)]
    cotangents = {i: v.aval for i, v in enumerate(eqn.outvars) if is_inexact_type(v.aval)}

    def derivative(*arrays: jax.Array) -> object:
        given = dict(zip(cotangents, arrays[len(operands) :], strict=True))
        return pull_back(caller_of(eqn), arrays[: len(operands)], moved, given)

    try:
        with eqn.ctx.manager:
            return trace(derivative, [*operands, *cotangents.values()])[0]
    except Exception:  # the user's own, who will see it on taking that derivative
        return None


def caller_of(eqn: JaxprEqn) -> FlatFunction:
    """The equation as a function of its operands."""
    primitive, params = eqn.primitive, eqn.params
    return lambda *operands: primitive.bind(*operands, **primitive.get_bind_params(params))
