"""Reading and editing jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives

from abreast.programs._jax_versions import constants, is_jaxpr, opened

Atom = Var | Literal


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(type_of(atom).shape)


def equations_under(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Itself, and those of the programs in it at any depth."""
    yield eqn
    for body in inner_jaxprs(eqn):
        for inner in body.eqns:
            yield from equations_under(inner)


def contains(eqn: JaxprEqn, primitive: Primitive) -> bool:
    return any(inner.primitive is primitive for inner in equations_under(eqn))


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for param in eqn.params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if is_jaxpr(value):
                yield opened(value)


def rewrite(jaxpr: Any, change: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """Applies `change` to the equations at every depth. Untouched jaxprs keep their identity."""
    done: dict[int, Any] = {}

    def in_value(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(in_value, value))
            return value if _identical(items, value) else items
        if not is_jaxpr(value):
            return value
        if id(value) not in done:
            done[id(value)] = in_jaxpr(value)
        return done[id(value)]

    def in_jaxpr(whole: Any) -> Any:
        body = opened(whole)
        eqns = [change(in_eqn(eqn)) for eqn in body.eqns]
        if _identical(eqns, body.eqns):
            return whole
        edited = body.replace(eqns=eqns)
        return edited if whole is body else whole.replace(jaxpr=edited)

    def in_eqn(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: in_value(value) for name, value in eqn.params.items()}
        unchanged = _identical(list(params.values()), list(eqn.params.values()))
        return eqn if unchanged else eqn.replace(params=params)

    return in_jaxpr(jaxpr)


def _identical(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def inline_jits(jaxpr: Jaxpr) -> Jaxpr:
    """Replaces calls of jitted functions, outside loops and branches, with their equations."""
    eqns: list[JaxprEqn] = []

    def copy(body: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        renamed = dict(zip(body.invars, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for eqn in body.eqns:
            callee = eqn.params["jaxpr"] if eqn.primitive is primitives.jit_p else None
            if callee is not None and not constants(callee) and not eqn.effects:
                results = copy(opened(callee), read(eqn.invars))
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(eqn.replace(invars=read(eqn.invars), outvars=results))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    outvars = copy(jaxpr, jaxpr.invars)
    inlined: Jaxpr = jaxpr.replace(eqns=eqns, outvars=outvars)
    return inlined


def pruned(jaxpr: Jaxpr, outputs: Sequence[Any]) -> Jaxpr:
    """The equations that `outputs` depend on."""
    needed, kept = set(variables(outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    part: Jaxpr = jaxpr.replace(eqns=kept[::-1], outvars=list(outputs))
    return part


def variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
