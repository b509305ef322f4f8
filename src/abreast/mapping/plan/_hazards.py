"""What in a member's program would make a faster plan differ from the loop."""

from jax.extend.core import Jaxpr, JaxprEqn, primitives

from abreast.mapping._job import Task
from abreast.programs import contains, equations_under, own_outputs, type_of
from abreast.trees import draws_as_in_a_loop

_DRAWS = "random_bits", "random_split", "random_fold_in"


def batching_hazard(task: Task) -> str | None:
    """Why a batched run would differ from the loop, if it would."""
    views = [task.own_inputs]
    if len(task.sizes) > 1:  # what is own in the grid may be shared along one of its axes
        views += [[feed.axes[axis] is not None for feed in task.feeds] for axis in range(2)]
    return next(filter(None, (_last_hazard(task.program, own) for own in views)), None)


def gradient_scales(program: Jaxpr) -> bool:
    """Whether reverse mode works on it and is linear in the cotangent, as fusing needs."""
    return all(_scales(eqn) for outer in program.eqns for eqn in equations_under(outer))


def _last_hazard(program: Jaxpr, own_inputs: list[bool]) -> str | None:
    found = []
    own_outputs(program, own_inputs, lambda eqn, own, _: found.append(_hazard(eqn, own)))
    return next(filter(None, reversed(found)), None)


def _hazard(eqn: JaxprEqn, own: list[bool]) -> str | None:
    if eqn.primitive is primitives.custom_vjp_call_p and not any(own):
        return "a batched custom_vjp of shared values would see the sum of the cotangents"
    branches_apart = eqn.primitive is primitives.cond_p and own[0]
    if branches_apart and (eqn.effects or contains(eqn, primitives.while_p)):
        return "a batched cond would run the loop or effect of the branch not taken"
    if eqn.primitive is primitives.while_p and any(own) and eqn.effects:
        return "a batched while_loop would repeat its effects for finished members"
    if any(own) and _draws_differently_when_batched(eqn):
        return "batched rbg keys would draw other values than a loop does"
    return None


def _draws_differently_when_batched(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in _DRAWS:
        return not draws_as_in_a_loop(type_of(eqn.invars[0]).dtype)
    return eqn.primitive.name == "rng_bit_generator"


def _scales(eqn: JaxprEqn) -> bool:
    # A custom backward rule may clip, and float16 gradients rely on a scaled loss.
    if eqn.effects or eqn.primitive in (primitives.while_p, primitives.custom_vjp_call_p):
        return False
    dtypes = (str(getattr(var.aval, "dtype", "")) for var in eqn.outvars)
    return not any(dtype.startswith(("float16", "float8")) for dtype in dtypes)
