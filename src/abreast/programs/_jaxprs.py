"""Reading and editing jaxprs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn, Literal, Var, primitives

from abreast.programs._jax_versions import constants, is_jaxpr, opened, with_equations
from abreast.trees import is_key, unwrapped

Atom = Var | Literal
MOST_BYTES_HELD = 256 << 10  # by one part of a cached program, which keeps its arrays alive
# A parameter of this name only says how an equation is lowered. No transform ever sees it.
LOWERED_AS = "abreast_lowered_as"


def type_of(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(type_of(atom).shape)


def scattered_sizes(eqn: JaxprEqn) -> tuple[int, ...]:
    """How much of each axis one update of a scatter covers."""
    numbers, updates = eqn.params["dimension_numbers"], shape_of(eqn.invars[2])
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (updates[axis] for axis in numbers.update_window_dims)
    return tuple(1 if a in single else next(windows) for a in range(len(shape_of(eqn.invars[0]))))


def equations_under(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Itself, and those of the programs in it at any depth."""
    yield eqn
    for body in inner_jaxprs(eqn):
        for inner in body.eqns:
            yield from equations_under(inner)


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    for param in (value for name, value in eqn.params.items() if name != LOWERED_AS):
        for value in param if isinstance(param, tuple) else (param,):
            if is_jaxpr(value):
                yield opened(value)


def constants_in(program: Jaxpr, closed_over: Sequence[jax.Array]) -> list[np.ndarray]:
    """The values that a trace has fixed: its literals, and the known arrays that it closed over."""
    equations = (eqn for outer in program.eqns for eqn in equations_under(outer))
    atoms = [*(atom for eqn in equations for atom in eqn.invars), *program.outvars]
    values = [*(atom.val for atom in atoms if isinstance(atom, Literal)), *closed_over]
    known = (x for x in values if not isinstance(x, jax.core.Tracer | jax.Ref))
    readable = (x for x in known if not isinstance(x, jax.Array) or x.is_fully_addressable)
    with jax.core.eval_context():
        return [np.asarray(unwrapped(x) if isinstance(x, jax.Array) else x) for x in readable]


def rewrite(jaxpr: Jaxpr, change: Callable[[JaxprEqn], JaxprEqn | None]) -> Jaxpr:
    """Applies `change` to the equations at every depth, and leaves out those for which it is None.

    Untouched jaxprs keep their identity.
    """
    done: dict[int, object] = {}

    def in_value(value: object) -> object:
        if type(value) is tuple:
            items = tuple(map(in_value, value))
            return value if _identical(items, value) else items
        if is_jaxpr(value) and id(value) not in done:
            old = opened(value).eqns
            new = [change(in_eqn(eqn)) for eqn in old]
            kept = [eqn for eqn in new if eqn is not None]
            done[id(value)] = value if _identical(new, old) else with_equations(value, kept)
        return done.get(id(value), value)

    def in_eqn(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: in_value(value) for name, value in eqn.params.items()}
        unchanged = _identical(params.values(), eqn.params.values())
        return eqn if unchanged else eqn.replace(params=params)

    return cast(Jaxpr, in_value(jaxpr))


def holds_large_arrays(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether it is of a jitted function that closed over those."""
    held = map(jax.typeof, constants(jaxpr))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in held) > MOST_BYTES_HELD


def with_own_holders(jaxpr: Jaxpr, originals: list[object]) -> Jaxpr:
    """Swaps each inner jaxpr that holds large arrays for a copy, and adds it to `originals`."""

    def copy_holders(eqn: JaxprEqn) -> JaxprEqn:
        held = {n: v for n, v in eqn.params.items() if is_jaxpr(v) and holds_large_arrays(v)}
        originals.extend(held.values())
        copies = {name: with_equations(value, opened(value).eqns) for name, value in held.items()}
        return eqn.replace(params=eqn.params | copies) if held else eqn

    return rewrite(jaxpr, copy_holders)


def _identical(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def inline_jits(jaxpr: Jaxpr, held: list[jax.Array] | None = None) -> Jaxpr:
    """Replaces calls of jitted functions, outside loops and branches, with their equations.

    One that holds arrays stays, unless they are small and `held` is given: then they are added to
    that, and become the last inputs.
    """
    inliner = _Inliner(list(jaxpr.invars), held)
    outvars = inliner.copy(jaxpr, jaxpr.invars, [])
    return cast(Jaxpr, jaxpr.replace(invars=inliner.inputs, eqns=inliner.eqns, outvars=outvars))


class _Inliner:
    """Not a closure that calls itself, which would keep all it has made until a full collection."""

    def __init__(self, inputs: list[Var], held: list[jax.Array] | None) -> None:
        self.inputs, self._held = inputs, held
        self.eqns: list[JaxprEqn] = []

    def copy(
        self, body: Jaxpr, operands: Sequence[Atom], arrays: Sequence[jax.Array]
    ) -> Sequence[Atom]:
        renamed = dict(zip(body.invars, operands, strict=True))
        if self._held is not None:
            for var, array in zip(body.constvars, arrays, strict=True):
                self._held.append(array)
                self.inputs.append(Var(var.aval))
                renamed[var] = self.inputs[-1]

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]

        for eqn in body.eqns:
            callee = eqn.params["jaxpr"] if eqn.primitive is primitives.jit_p else None
            if callee is not None and self._can_inline(callee) and not must_stay(eqn):
                results = self.copy(opened(callee), read(eqn.invars), constants(callee))
            else:
                results = fresh = [Var(var.aval) for var in eqn.outvars]
                self.eqns.append(eqn.replace(invars=read(eqn.invars), outvars=fresh))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    def _can_inline(self, callee: ClosedJaxpr) -> bool:
        arrays = constants(callee)
        if not arrays or self._held is None:
            return not arrays
        return not holds_large_arrays(callee) and not any(map(is_key, arrays))


def must_stay(call: JaxprEqn) -> bool:
    """Whether a jitted call may not be inlined. One that is `unfused` would lose its mark."""
    return bool(call.effects) or (call.ctx.xla_metadata or {}).get("inlineable") == "false"


def with_only(eqn: JaxprEqn) -> Jaxpr:
    """The program of this one equation, with an input for each operand."""
    operands = [Var(atom.aval) for atom in eqn.invars]
    alone = eqn.replace(invars=[*operands])
    names = DebugInfo("equation", "", None, None)
    return Jaxpr([], operands, eqn.outvars, [alone], eqn.effects, names)


def pruned(jaxpr: Jaxpr, outputs: Sequence[Atom]) -> Jaxpr:
    """The equations that `outputs` depend on."""
    needed, kept = set(variables(outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return cast(Jaxpr, jaxpr.replace(eqns=kept[::-1], outvars=list(outputs)))


def zero_outputs(jaxpr: Jaxpr) -> list[bool]:
    """For each output, whether it is plainly a positive zero that is repeated or converted."""
    flat = inline_jits(jaxpr)
    zeros: set[Var] = set()

    def is_zero(atom: Atom) -> bool:
        if not isinstance(atom, Literal):
            return atom in zeros
        return not (shape_of(atom) or is_key(atom.aval) or any(np.asarray(atom.val).tobytes()))

    for eqn in flat.eqns:
        is_copy = eqn.primitive.name in ("broadcast_in_dim", "convert_element_type")
        zeros.update(eqn.outvars if is_copy and is_zero(eqn.invars[0]) else ())
    return list(map(is_zero, flat.outvars))


def variables(atoms: Sequence[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
