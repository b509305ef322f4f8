"""Keeping a user's `custom_jvp` rule for the second derivative of a loop over members.

Where `SCAN_DROPS_RULES`, the reverse derivative of a scan inlines such a call unless it stands in a
checkpoint, and so the next derivative would be that of the function's body. The same goes for the
call that a rule makes for its primal value.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.programs._gradients import FlatFunction, Tangents, moving, push_forward
from abreast.programs._jax_versions import SCAN_DROPS_RULES
from abreast.programs._jaxprs import rewrite, zero_outputs
from abreast.programs._tracing import evaluate, stage, trace
from abreast.programs._users_rules import caller_of, has_users_rule
from abreast.programs.passes._stand_ins import run_after


def with_rules_kept(jaxpr: Jaxpr) -> Jaxpr:
    return rewrite(jaxpr, _kept) if SCAN_DROPS_RULES else jaxpr


def run_with_rules_kept(fn: FlatFunction, *arrays: jax.Array) -> list[jax.Array]:
    return run_after(with_rules_kept, fn, *arrays) if SCAN_DROPS_RULES else fn(*arrays)


def _kept(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not primitives.custom_jvp_call_p or not has_users_rule(eqn):
        return eqn
    call = caller_of(eqn)
    with_rule: jax.custom_jvp[Any] = jax.custom_jvp(lambda *operands: call(*operands))
    with_rule.defjvp(functools.partial(derivative_with_rules_kept, call), symbolic_zeros=True)
    with eqn.ctx.manager:
        types = [atom.aval for atom in eqn.invars]
        (new,) = trace(jax.jit(jax.checkpoint(with_rule)), types)[0].eqns
    replaced: JaxprEqn = eqn.replace(primitive=new.primitive, params=new.params)
    return replaced


def derivative_with_rules_kept(
    call: FlatFunction, primals: Sequence[jax.Array], tangents: Tangents
) -> tuple[list[jax.Array], Tangents]:
    """What a `custom_jvp` rule returns, for the derivative that `call` has anyway."""
    staged = stage(lambda: push_forward(call, primals, moving(tangents)))
    program = with_rules_kept(staged.program)
    outputs, changes = staged.rebuild(evaluate(program, *staged.closed_over))
    # A zero that JAX does not know to be one would meet infinite slopes, and give NaN.
    pairs = zip(changes, staged.rebuild(zero_outputs(staged.program))[1], strict=True)
    return outputs, [SymbolicZero(jax.typeof(t)) if is_zero else t for t, is_zero in pairs]
