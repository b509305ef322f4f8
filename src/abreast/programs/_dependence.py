"""Which values of a program are a member's own, and which are shared by all members.

The rules are those of `jax.vmap`: an own value is one that it would batch.
"""

from collections.abc import Callable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from abreast.programs._jax_versions import opened, scan_counts
from abreast.programs._jaxprs import Atom, inner_jaxprs
from abreast.programs._primitives import CALLS
from abreast.support import guessed

Loops = tuple[int, ...]  # the lengths of the scans around an equation
# Gets an equation, whether each operand is own, and its loops.
Visitor = Callable[[JaxprEqn, list[bool], Loops], None]

_ONE_FOR_ONE = "optimization_barrier", "device_put"
_ALWAYS_OWN = "axis_index", "new_ref", "rng_uniform"


def own_outputs(
    jaxpr: Jaxpr, own_inputs: Sequence[bool], visit: Visitor | None = None, loops: Loops = ()
) -> list[bool]:
    """For each output, whether it can differ between members. `visit` sees every equation."""
    own = {var for var, flag in zip(jaxpr.invars, own_inputs, strict=True) if flag}

    def flags(atoms: Sequence[Atom]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in own for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = flags(eqn.invars)
        if visit is not None:
            visit(eqn, operands, loops)
        results = own_results(eqn, operands, visit, loops)
        own.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)
    return flags(jaxpr.outvars)


def only_calls(eqn: JaxprEqn) -> bool:
    """Whether its results are just those of the programs in it, on its own operands."""
    return eqn.primitive in (primitives.scan_p, primitives.cond_p) or eqn.primitive.name in CALLS


def members_part_ways(eqn: JaxprEqn, own: list[bool]) -> bool:
    """Whether it is a `cond` or a `while_loop` whose predicate can differ between members."""
    if eqn.primitive is primitives.while_p:
        return _settled_while(eqn, own)[1]
    return eqn.primitive is primitives.cond_p and own[0]


def own_results(
    eqn: JaxprEqn, own: list[bool], visit: Visitor | None = None, loops: Loops = ()
) -> list[bool]:
    inner, name = list(inner_jaxprs(eqn)), eqn.primitive.name
    if eqn.primitive is primitives.scan_p:
        return _own_results_of_scan(eqn, own, visit, loops)
    if eqn.primitive is primitives.while_p:
        return _own_results_of_while(eqn, own, visit, loops)
    if eqn.primitive is primitives.cond_p:
        operands = [own[0] or flag for flag in own[1:]]
        by_branch = [own_outputs(branch, operands, visit, loops) for branch in inner]
        return [own[0] or any(column) for column in zip(*by_branch, strict=True)]
    if name in CALLS:
        return own_outputs(inner[0], own, visit, loops)
    if name in _ONE_FOR_ONE:
        return own
    for body in inner:
        own_outputs(body, [any(own)] * len(body.invars), visit, loops)
    return [any(own) or name in _ALWAYS_OWN] * len(eqn.outvars)


def _own_results_of_scan(
    eqn: JaxprEqn, own: list[bool], visit: Visitor | None, loops: Loops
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
        own_outputs(body, own, visit, (*loops, *guessed([eqn.params["length"]])))
    return [*carry, *results[carried:]]


def _own_results_of_while(
    eqn: JaxprEqn, own: list[bool], visit: Visitor | None, loops: Loops
) -> list[bool]:
    carry, _ = _settled_while(eqn, own)
    if visit is not None:
        for program, consts in _parts_of_while(eqn, own):
            own_outputs(program, [*consts, *carry], visit, loops)
    return carry


def _settled_while(eqn: JaxprEqn, own: list[bool]) -> tuple[list[bool], bool]:
    """Which carried values are own, and whether the predicate is."""
    (test, test_consts), (body, body_consts) = _parts_of_while(eqn, own)
    carry = own[len(test_consts) + len(body_consts) :]
    while True:
        if own_outputs(test, [*test_consts, *carry])[0]:
            return [True] * len(carry), True
        results = own_outputs(body, [*body_consts, *carry])
        spread = [a or b for a, b in zip(carry, results, strict=True)]
        if spread == carry:
            return carry, False
        carry = spread


def _parts_of_while(eqn: JaxprEqn, own: list[bool]) -> list[tuple[Jaxpr, list[bool]]]:
    """Its test and its body, each with the flags of its constants."""
    split = eqn.params["cond_nconsts"]
    test, body = opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])
    return [(test, own[:split]), (body, own[split : split + eqn.params["body_nconsts"]])]
