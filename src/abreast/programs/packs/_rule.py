"""What a rule is: when one equation of several kinds is the same, and how it runs padded."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, cast

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from abreast.programs._fingerprint import Fingerprint
from abreast.programs._jaxprs import shape_of, with_only
from abreast.programs._tracing import Staged
from abreast.programs.packs._padding import Padding, Shape, Sizes, sizes_of
from abreast.trees import is_array, is_inexact_type, is_number, static_key

Arrays = Sequence[jax.Array]
Trace = Callable[[JaxprEqn], Staged]


@dataclasses.dataclass(frozen=True)
class Site:
    """One equation of each kind, with the padded operands.

    Attributes:
        shapes: the padded shape of each result.
        run_inner: runs the equation's inner program of that number, for results of those shapes.
        run_traced: the same, for the program that a function traces from each kind's equation.
    """

    eqns: Sequence[JaxprEqn]
    operands: Arrays
    shapes: Sequence[Shape]
    padding: Padding
    run_inner: Callable[[int, Padding, Arrays, Sequence[Shape] | None], list[jax.Array]]
    run_traced: Callable[[Trace, Padding, Arrays, Sequence[Shape]], list[jax.Array]]

    @property
    def eqn(self) -> JaxprEqn:
        return self.eqns[0]

    def sizes(self, operand: int) -> list[Sizes]:
        return sizes_of([eqn.invars[operand] for eqn in self.eqns])

    def result_sizes(self, result: int = 0) -> list[Sizes]:
        return sizes_of([eqn.outvars[result] for eqn in self.eqns])

    def bind(self, *operands: jax.Array, **changes: object) -> list[jax.Array]:
        return bind(self.eqn, operands, **changes)

    def sealed(self, array: jax.Array, *, result: int = 0) -> jax.Array:
        """A result whose cotangent is zero in the padding."""
        if not (self.padding.is_differentiated and is_inexact_type(jax.typeof(array))):
            return array
        return self.padding.filled(array, self.result_sizes(result))


class Rule(NamedTuple):
    """How a primitive is packed.

    Attributes:
        key: all that must be equal in the kinds, besides dtypes, ranks and the inner programs.
            None for an equation that the rule does not cover.
        run: gives the results, each of at least its true shape.
        inner: the programs in an equation that are packed in turn.
    """

    key: Callable[[JaxprEqn], Hashable]
    run: Callable[[Site], Arrays]
    inner: Callable[[JaxprEqn], Sequence[Jaxpr]] = lambda eqn: ()


def bind(eqn: JaxprEqn, operands: Arrays, **changes: object) -> list[jax.Array]:
    primitive = eqn.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | changes))
    return cast(list[jax.Array], results if primitive.multiple_results else [results])


def settings(eqn: JaxprEqn, *left_out: str) -> Hashable:
    """Its parameters, which must hold no code."""
    return tuple(
        (name, static_key(value) if is_number(value) or is_array(value) else value)
        for name, value in eqn.params.items()
        if name not in left_out
    )


def lengths(eqn: JaxprEqn, operand: int, axes: Iterable[int]) -> Shape:
    """For the key of a rule that cannot pad those axes."""
    shape = shape_of(eqn.invars[operand])
    return tuple(shape[axis] for axis in axes)


def exactly(eqn: JaxprEqn) -> Fingerprint:
    """Equal for equations that differ in nothing but their operands' values."""
    return Fingerprint(with_only(eqn))


def as_it_is(site: Site) -> Arrays:
    return site.bind(*site.operands)


# For every primitive with no rule of its own: nothing about it may differ.
UNPADDED = Rule(exactly, as_it_is)
