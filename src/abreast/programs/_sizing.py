"""Giving sizes to a trace of symbolic shapes, which takes far less time than tracing again."""

import functools
from collections.abc import Mapping
from typing import cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from abreast.programs._jaxprs import Atom, inline_jits, inner_jaxprs, shape_of, variables
from abreast.programs._tracing import Staged
from abreast.support import is_symbolic


def sizable(staged: Staged) -> Staged | None:
    """The same trace in a form that `with_sizes` takes, if its sizes are only in its types."""
    program = inline_jits(staged.program)
    is_plain = not program.effects and all(map(_has_sizes_only_in_types, program.eqns))
    return Staged(program, staged.closed_over, staged.result) if is_plain else None


def with_sizes(staged: Staged, sizes: Mapping[str, int]) -> Staged:
    """`sizes` has the value of each symbol, by its name."""
    renamed: dict[Var, Var] = {}

    def sized(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sizes[str(size)] if is_symbolic(size) else size for size in shape)

    @functools.cache
    def sized_type(aval: ShapedArray) -> ShapedArray:
        return cast(ShapedArray, aval.update(shape=sized(aval.shape)))

    def own(atom: Atom) -> Atom:
        if isinstance(atom, Literal):
            return atom
        if atom not in renamed:
            renamed[atom] = Var(sized_type(atom.aval))
        return renamed[atom]

    def equation(eqn: JaxprEqn) -> JaxprEqn:
        shape = {"shape": sized(eqn.params["shape"])} if "shape" in eqn.params else {}
        operands, results = list(map(own, eqn.invars)), list(map(own, eqn.outvars))
        found: JaxprEqn = eqn.replace(operands, variables(results), params=eqn.params | shape)
        return found

    old = staged.program
    ends = {"invars": list(map(own, old.invars)), "outvars": list(map(own, old.outvars))}
    program = old.replace(eqns=list(map(equation, old.eqns)), **ends)
    return Staged(program, staged.closed_over, jax.tree.map(sized_type, staged.result))


def _has_sizes_only_in_types(eqn: JaxprEqn) -> bool:
    symbols = [n for atom in (*eqn.invars, *eqn.outvars) for n in shape_of(atom) if is_symbolic(n)]
    settings = jax.tree.leaves([value for name, value in eqn.params.items() if name != "shape"])
    if any(map(jax.export.is_symbolic_dim, settings)) or (symbols and any(inner_jaxprs(eqn))):
        return False
    return all(str(size).isidentifier() for size in symbols)
