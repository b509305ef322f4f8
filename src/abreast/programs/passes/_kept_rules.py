"""Keeping a user's `custom_jvp` rule for the second derivative of a loop over members.

A rule calls its own function for the primal value. Where `SCAN_DROPS_RULES`, the reverse derivative
of a scan inlines that call, unless it stands in a checkpoint. The next derivative would then be
that of the function's body.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.programs._gradients import FlatFunction, of_some
from abreast.programs._jax_versions import SCAN_DROPS_RULES
from abreast.programs._jaxprs import rewrite
from abreast.programs._tracing import evaluate, stage, trace
from abreast.programs._users_rules import caller_of, has_users_rule


def with_rules_kept(jaxpr: Jaxpr) -> Jaxpr:
    return _with_wrapped_calls(jaxpr, _keeping) if SCAN_DROPS_RULES else jaxpr


def _with_wrapped_calls(jaxpr: Jaxpr, wrap: Callable[[FlatFunction], FlatFunction]) -> Jaxpr:
    def wrapped(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not primitives.custom_jvp_call_p or not has_users_rule(eqn):
            return eqn
        with eqn.ctx.manager:
            (call,) = trace(jax.jit(wrap(caller_of(eqn))), [atom.aval for atom in eqn.invars])[
                0
            ].eqns
        replaced: JaxprEqn = eqn.replace(primitive=call.primitive, params=call.params)
        return replaced

    return rewrite(jaxpr, wrapped)


def _keeping(call: FlatFunction) -> FlatFunction:
    kept = jax.custom_jvp(lambda *operands: call(*operands))
    kept.defjvp(functools.partial(_rule, call), symbolic_zeros=True)
    return kept


def _rule(
    call: FlatFunction, primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
) -> tuple[list[jax.Array], list[jax.Array]]:
    moved = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
    staged = stage(
        lambda: jax.jvp(of_some(call, primals), ({i: primals[i] for i in moved},), (moved,))
    )
    program = _with_wrapped_calls(staged.program, lambda inner: jax.checkpoint(_keeping(inner)))
    outputs, output_tangents = staged.rebuild(evaluate(program, *staged.closed_over))
    return outputs, output_tangents
