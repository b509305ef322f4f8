"""Saying why two programs cannot be packed."""

from abreast.programs._jaxprs import type_of
from abreast.programs.packs._outline import Outline, Step
from abreast.programs.packs._rule import UNPADDED


def why_apart(one: Outline, other: Outline) -> str | None:
    """How `one` differs from `other`, as a phrase with `one` for its subject."""
    if one.obstacle:
        return f"it {one.obstacle}"
    if other.obstacle:
        return f"the other {other.obstacle}"
    for ours, theirs in zip(one.steps, other.steps, strict=False):
        name, other_name = ours.eqn.primitive.name, theirs.eqn.primitive.name
        if name != other_name:
            return f"it has {name} where the other has {other_name}"
        if ours.key != theirs.key:
            inner = map(why_apart, ours.inner, theirs.inner)
            cause = "no rule packs" if ours.rule is UNPADDED else "a size or setting differs in"
            here = f"{cause} `{name}` of ({_operands(ours)}) and of ({_operands(theirs)})"
            return next(filter(None, inner), here)
    if len(one.steps) != len(other.steps):
        return f"it has {'more' if len(one.steps) > len(other.steps) else 'fewer'} operations"
    return None if one.key == other.key else "its inputs or results differ in number or type"


def _operands(step: Step) -> str:
    return ", ".join(type_of(atom).str_short() for atom in step.eqn.invars)
