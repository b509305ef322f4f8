"""A traced program as a graph that the checks can walk in both directions."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from abreast.programs import CALLS, callers, inner_jaxprs

_HERE = Path(__file__).parent  # a trace begins in this package, and outer callers are not its


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program.

    Attributes:
        sources: the positions of the program's inputs that it is computed from.
        maker: the operation that gives it; None for an input or a constant.
    """

    shape: tuple[int, ...]
    sources: frozenset[int] = frozenset()
    maker: "Operation | None" = None
    users: "list[Operation]" = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Operation:
    """An equation of a program. `around` has the calls and loops that it is in, innermost first."""

    eqn: JaxprEqn
    around: tuple[JaxprEqn, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def is_made_by(self, function: re.Pattern[str]) -> bool:
        """Whether a function of that qualified name made it. JAX's cached traces remember that."""
        for eqn in self.eqn, *self.around:
            inside = itertools.takewhile(lambda each: _HERE not in each.file.parents, callers(eqn))
            if any(function.fullmatch(caller.name) for caller in inside):
                return True
        return False


class Graph:
    """Calls are replaced by their operations. A loop is one operation, after those of its body."""

    def __init__(self, program: Jaxpr) -> None:
        self.operations: list[Operation] = []
        self.inputs = [Value(_shape(x), frozenset([i])) for i, x in enumerate(program.invars)]
        self.outputs = self._add(program, self.inputs, ())

    def _add(
        self, program: Jaxpr, operands: Sequence[Value], around: tuple[JaxprEqn, ...]
    ) -> list[Value]:
        values = dict(zip(program.invars, operands, strict=True))

        def read(atom: Var | Literal) -> Value:
            if isinstance(atom, Literal) or atom not in values:
                return Value(_shape(atom))
            return values[atom]

        for eqn in program.eqns:
            inputs, bodies = list(map(read, eqn.invars)), list(inner_jaxprs(eqn))
            if eqn.primitive.name in CALLS and len(bodies[0].invars) == len(inputs):
                outputs = self._add(bodies[0], inputs, (eqn, *around))
            else:
                outputs = self._add_operation(Operation(eqn, around, inputs), bodies)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, program.outvars))

    def _add_operation(self, operation: Operation, bodies: Sequence[Jaxpr]) -> list[Value]:
        sources = frozenset[int]().union(*(value.sources for value in operation.inputs))
        for body in bodies:
            # A scan's or a branch's inputs are the last operands.
            last = operation.inputs[-len(body.invars) :]
            lines_up = operation.name in ("scan", "cond") and body.invars
            each = [value.sources for value in last] if lines_up else [sources] * len(body.invars)
            inputs = list(map(Value, map(_shape, body.invars), each))
            self._add(body, inputs, (operation.eqn, *operation.around))
        for value in operation.inputs:
            value.users.append(operation)
        operation.outputs = [Value(_shape(x), sources, operation) for x in operation.eqn.outvars]
        self.operations.append(operation)
        return operation.outputs


def _shape(atom: Var | Literal) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))
