"""Taking the work that is the same for every member out of the loop over members."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var, no_effects, primitives

from abreast.programs._costs import profile
from abreast.programs._jaxprs import equations_under, inline_jits, variables
from abreast.programs._primitives import is_opaque


def hoist_shared_work(jaxpr: Jaxpr, own_inputs: Sequence[bool]) -> tuple[Jaxpr, Jaxpr]:
    """Splits a program into `(once, each)`.

    `once` takes the shared inputs. `each` takes all inputs and then the results of `once`. Only
    matrix products and what feeds them move, since a stored broadcast costs more than a fused one.
    """
    jaxpr = inline_jits(jaxpr)
    shared_inputs = [var for var, own in zip(jaxpr.invars, own_inputs, strict=True) if not own]
    shared, movable = set(shared_inputs), []
    for eqn in jaxpr.eqns:
        is_shared = not eqn.effects and shared.issuperset(variables(eqn.invars))
        if is_shared and all(map(_can_run_once, equations_under(eqn))):
            shared.update(eqn.outvars)
            movable.append(eqn)

    needed: set[Var] = set()
    moved: set[int] = set()
    for eqn in reversed(movable):
        if needed.intersection(eqn.outvars) or _has_products(jaxpr, eqn):
            needed.update(variables(eqn.invars))
            moved.add(id(eqn))

    early = [eqn for eqn in jaxpr.eqns if id(eqn) in moved]
    late = [eqn for eqn in jaxpr.eqns if id(eqn) not in moved]
    read_late = {*variables(jaxpr.outvars), *(v for eqn in late for v in variables(eqn.invars))}
    handed_on = [var for eqn in early for var in eqn.outvars if var in read_late]
    once = jaxpr.replace(invars=shared_inputs, eqns=early, outvars=handed_on, effects=no_effects)
    return once, jaxpr.replace(invars=[*jaxpr.invars, *handed_on], eqns=late)


def _can_run_once(eqn: JaxprEqn) -> bool:
    # A custom backward rule would see the sum of all members' cotangents.
    has_backward_rule = eqn.primitive is primitives.custom_vjp_call_p
    return not (has_backward_rule or is_opaque(eqn) or eqn.primitive.name == "rng_uniform")


def _has_products(jaxpr: Jaxpr, eqn: JaxprEqn) -> bool:
    return bool(profile(jaxpr.replace(invars=[], eqns=[eqn], outvars=[]), []).shared_flops)
