"""What each of a member's arrays is for, found from the trace of the user's function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import jax
from jax.extend.core import Jaxpr

from abreast.programs import evaluate, inline_jits, own_outputs, pull_back, stage, trace
from abreast.training.driver._arrays import array_names
from abreast.training.driver._state import Named
from abreast.trees import Kind, PathPredicate, PyTree, is_inexact, signature

T = TypeVar("T")
# Weights train, state is what the user's function changes, and the other two stay as they are.
Role = Literal["weight", "state", "frozen", "shared"]


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """The role of each array of a kind. Sorts a member's arrays by it, and joins them again."""

    kind: Kind
    each: tuple[Role, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return array_names(self.kind.structure.paths)

    def named(self, *roles: Role) -> list[str]:
        """The names of the arrays with those roles, in order."""
        return list(self.pick(self.names, *roles))

    def pick(self, arrays: Sequence[T], *roles: Role) -> dict[str, T]:
        triples = zip(self.names, arrays, self.each, strict=True)
        return {name: array for name, array, role in triples if role in roles}

    def ordered(self, *parts: Named) -> list[jax.Array | None]:
        """A member's arrays in order, with None for those that `parts` lack. Later parts win."""
        arrays = {name: array for part in parts for name, array in part.items()}
        return [arrays.get(name) for name in self.names]


def type_of_a_row(array: jax.Array, keeps_weak: bool = True) -> jax.ShapeDtypeStruct:
    shape, dtype, is_weak = signature(array)
    return jax.ShapeDtypeStruct(shape[1:], dtype, weak_type=is_weak and keeps_weak)


def whole_type(array: jax.Array) -> jax.ShapeDtypeStruct:
    shape, dtype, is_weak = signature(array)
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)


def member_types(kind: Kind) -> list[jax.ShapeDtypeStruct]:
    pairs = zip(kind.arrays, kind.shared, strict=True)
    return [whole_type(array) if is_shared else type_of_a_row(array) for array, is_shared in pairs]


def trains_alone(kind: Kind) -> list[bool]:
    """For each array, whether it is a floating weight that belongs to one member."""
    triples = zip(kind.arrays, kind.stacked, kind.structure.is_state, strict=True)
    return [stacked and is_inexact(array) and not is_state for array, stacked, is_state in triples]


def find_roles(
    argument: str,
    fn: Callable[..., tuple[list[jax.Array], PyTree]],
    kind: Kind,
    others: Sequence[PyTree],
    trainable: PathPredicate | None,
) -> Roles:
    """The roles under `fn(arrays, *others) -> (arrays, result)`.

    Weights are the candidates that `trainable` accepts; if there are any, the result is the loss.
    """
    trains = [
        flag and (trainable is None or bool(trainable(path)))
        for flag, path in zip(trains_alone(kind), kind.structure.paths, strict=True)
    ]
    return roles_in(argument, stage(fn, member_types(kind), *others).program, kind, trains)


def roles_in(argument: str, traced: Jaxpr, kind: Kind, trains: Sequence[bool]) -> Roles:
    """The same from the trace of such a function, given which arrays are weights if unchanged."""
    paths, program = kind.structure.paths, inline_jits(traced)
    changed = [program.outvars[i] is not program.invars[i] for i in range(len(paths))]
    doubtful = [i for i in range(len(paths)) if changed[i] and trains[i]]
    for i in _reached_by_gradient(program, doubtful):
        raise ValueError(
            f"`loss` gives back a new value for {paths[i]} of member {kind.members[0]}, which also "
            "has a gradient, so it could be state or a weight. If it is state, leave it out with "
            "`trainable`; if it is a weight, give it back unchanged."
        )

    roles: list[Role] = ["weight" if flag else "frozen" for flag in trains]
    for i, is_shared in enumerate(kind.shared):
        if is_shared and changed[i]:
            raise ValueError(
                f"`{argument}` changes {paths[i]}, which is shared, so members would overwrite "
                "each other. Stop sharing it, or run that part in inference mode."
            )
        if is_shared or changed[i]:
            roles[i] = "shared" if is_shared else "state"
    return Roles(kind, tuple(roles))


def _reached_by_gradient(program: Jaxpr, inputs: Sequence[int]) -> list[int]:
    """Those of `inputs` whose gradient is not zero by construction."""
    if not inputs:
        return []

    def gradients(cotangent: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        return pull_back(functools.partial(evaluate, program), arrays, inputs, {-1: cotangent})[1]

    backward, _ = trace(gradients, [var.aval for var in (program.outvars[-1], *program.invars)])
    reached = own_outputs(backward, [i == 0 for i in range(len(backward.invars))])
    return [i for i, flag in zip(inputs, reached, strict=True) if flag]
