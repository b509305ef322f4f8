"""Which values of a program are a member's own, and which are shared by all members."""

from collections.abc import Callable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from abreast.programs._jax_versions import opened, scan_counts
from abreast.programs._jaxprs import Atom, inner_jaxprs

# Gets an equation, whether each operand is own, and how often the scans around it repeat it.
Visitor = Callable[[JaxprEqn, list[bool], int], None]


def own_outputs(
    jaxpr: Jaxpr, own_inputs: Sequence[bool], visit: Visitor | None = None, repeats: int = 1
) -> list[bool]:
    """For each output, whether it can differ between members. `visit` sees every equation."""
    own = {var for var, flag in zip(jaxpr.invars, own_inputs, strict=True) if flag}

    def flags(atoms: Sequence[Atom]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in own for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = flags(eqn.invars)
        if visit is not None:
            visit(eqn, operands, repeats)
        results = _own_results(eqn, operands, visit, repeats)
        own.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


def only_calls(eqn: JaxprEqn) -> bool:
    """Whether its results are just those of the programs in it, on its own operands."""
    if eqn.primitive in (primitives.scan_p, primitives.cond_p):
        return True
    inner = list(inner_jaxprs(eqn))
    return len(inner) == 1 and _interface(inner[0]) == _interface(eqn)


def _interface(part: Jaxpr | JaxprEqn) -> tuple[list[object], int]:
    """The shapes of its inputs, and the number of its outputs."""
    return [getattr(atom.aval, "shape", None) for atom in part.invars], len(part.outvars)


def _own_results(eqn: JaxprEqn, own: list[bool], visit: Visitor | None, repeats: int) -> list[bool]:
    inner = list(inner_jaxprs(eqn))
    if eqn.primitive is primitives.scan_p:
        return _own_results_of_scan(eqn, own, visit, repeats)
    if eqn.primitive is primitives.cond_p:
        by_branch = [own_outputs(branch, own[1:], visit, repeats) for branch in inner]
        return [own[0] or any(column) for column in zip(*by_branch, strict=True)]
    if only_calls(eqn):
        return own_outputs(inner[0], own, visit, repeats)
    for body in inner:
        own_outputs(body, [any(own)] * len(body.invars), visit, repeats)
    return [any(own) or eqn.primitive is primitives.axis_index_p] * len(eqn.outvars)


def _own_results_of_scan(
    eqn: JaxprEqn, own: list[bool], visit: Visitor | None, repeats: int
) -> list[bool]:
    body, (consts, carried) = opened(eqn.params["jaxpr"]), scan_counts(eqn)
    while True:  # a carry that turns own in one iteration may make another own in the next
        results = own_outputs(body, own)
        carry = [a or b for a, b in zip(own[consts : consts + carried], results, strict=False)]
        spread = [*own[:consts], *carry, *own[consts + carried :]]
        if spread == own:
            break
        own = spread
    if visit is not None:
        own_outputs(body, own, visit, repeats * eqn.params["length"])
    return [*carry, *results[carried:]]
