"""Keeping `custom_jvp` rules right for a batch, and for the second derivative of a loop.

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

from abreast.programs._cache import cached_for
from abreast.programs._gradients import FlatFunction, Tangents, batch_first, moving, push_forward
from abreast.programs._jax_versions import SCAN_DROPS_RULES
from abreast.programs._jaxprs import rewrite, shape_of, with_only, zero_outputs
from abreast.programs._tracing import evaluate, stage, trace
from abreast.programs._users_rules import caller_of, has_users_rule
from abreast.programs.passes._stand_ins import Pass, run_after


def with_rules_kept(jaxpr: Jaxpr, of_libraries: bool = True) -> Jaxpr:
    """Keeps the user's rules, and with `of_libraries` also those such as the rule of `relu`."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        has_rule = eqn.primitive is primitives.custom_jvp_call_p
        return (
            _kept(eqn)
            if has_rule and ((of_libraries and _may_have_a_kink(eqn)) or has_users_rule(eqn))
            else eqn
        )

    return rewrite(jaxpr, change) if SCAN_DROPS_RULES else jaxpr


def run_with_rules_kept(fn: FlatFunction, *arrays: jax.Array) -> list[jax.Array]:
    return run_after(with_rules_kept, fn, *arrays) if SCAN_DROPS_RULES else fn(*arrays)


def _may_have_a_kink(eqn: JaxprEqn) -> bool:
    """A library's other rules agree with their functions, and would be costly to recompute."""
    shapes = {shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)}
    return len(shapes - {()}) <= 1 and not eqn.effects


def _kept(eqn: JaxprEqn) -> JaxprEqn:
    if has_users_rule(eqn):
        new = _in_a_checkpoint(eqn)
    else:  # one `jit` for equal calls, so that JAX transforms it only once
        alone = with_only(eqn)
        new = cached_for([alone], _kept, lambda same: _in_a_checkpoint(same[0].eqns[0]))
    replaced: JaxprEqn = eqn.replace(primitive=new.primitive, params=new.params)
    return replaced


def _in_a_checkpoint(eqn: JaxprEqn) -> JaxprEqn:
    with_rule = _with_aligned_rule(eqn, with_rules_kept)
    return _equation_like(eqn, jax.jit(jax.checkpoint(with_rule, prevent_cse=False)))


def with_rules_aligned(jaxpr: Jaxpr) -> Jaxpr:
    """Has each `custom_jvp` function of the user's give a batch on the same axes as its rule."""

    def change(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not primitives.custom_jvp_call_p or not has_users_rule(eqn):
            return eqn
        new = _equation_like(eqn, _with_aligned_rule(eqn, with_rules_aligned))
        replaced: JaxprEqn = eqn.replace(params=new.params)
        return replaced

    return rewrite(jaxpr, change)


def _with_aligned_rule(eqn: JaxprEqn, then: Pass) -> FlatFunction:
    call = caller_of(eqn)
    with_rule: jax.custom_jvp[Any] = jax.custom_jvp(lambda *operands: batch_first(call(*operands)))
    with_rule.defjvp(functools.partial(rewritten_derivative, call, then), symbolic_zeros=True)
    return with_rule


def _equation_like(eqn: JaxprEqn, fn: FlatFunction) -> JaxprEqn:
    with eqn.ctx.manager:
        (new,) = trace(fn, [atom.aval for atom in eqn.invars])[0].eqns
    return new


def rewritten_derivative(
    call: FlatFunction, then: Pass, primals: Sequence[jax.Array], tangents: Tangents
) -> tuple[list[jax.Array], Tangents]:
    """What a `custom_jvp` rule returns, for the derivative that `call` has anyway, after `then`."""
    staged = stage(lambda: push_forward(call, primals, moving(tangents)))
    outputs, changes = staged.rebuild(evaluate(then(staged.program), *staged.closed_over))
    # A zero that JAX does not know to be one would meet infinite slopes, and give NaN.
    pairs = zip(changes, staged.rebuild(zero_outputs(staged.program))[1], strict=True)
    return batch_first(outputs), [
        SymbolicZero(jax.typeof(t)) if is_zero else t for t, is_zero in pairs
    ]
