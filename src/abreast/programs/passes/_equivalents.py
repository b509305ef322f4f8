"""A function whose derivatives are taken from another that gives the same values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from abreast.programs._gradients import FlatFunction, Tangents, batch_first, moving
from abreast.programs._rule_state import Sealed
from abreast.programs.passes._kept_rules import rewritten_derivative, with_rules_kept

# Gets the positions of the inputs that move.
Equivalent = Callable[[frozenset[int]], FlatFunction]


def with_derivative_from(fn: FlatFunction, equivalent: Equivalent) -> FlatFunction:
    """Neither of the two is called unless it is needed."""
    result: jax.custom_jvp[Any] = jax.custom_jvp(lambda *inputs: batch_first(fn(*inputs)))
    result.defjvp(functools.partial(_rule, Sealed(equivalent)), symbolic_zeros=True)
    return result


def _rule(
    equivalent: Sealed[Equivalent], primals: Sequence[jax.Array], tangents: Tangents
) -> tuple[list[jax.Array], Tangents]:
    fn = equivalent.content(frozenset(moving(tangents)))
    keep = functools.partial(with_rules_kept, of_libraries=False)
    return rewritten_derivative(fn, keep, primals, tangents)
