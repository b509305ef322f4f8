"""What each of a member's arrays is for, found from the trace of the user's function."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from abreast.checks import Role
from abreast.programs import Staged, evaluate, inline_jits, own_outputs, pull_back, trace
from abreast.training.state import Named, array_names
from abreast.trees import (
    Kind,
    Opened,
    PyTree,
    Structure,
    describe,
    first_difference,
    flatten,
    is_inexact,
    is_key,
    member_types,
)

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """The role of each array of a kind. Sorts a member's arrays by it, and joins them again."""

    kind: Kind
    each: tuple[Role, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return array_names(self.kind.structure.paths)

    @functools.cached_property
    def types(self) -> list[Any]:
        """Those of one member's arrays. None that changes is weak, since a step would end that."""
        pairs = zip(member_types(self.kind), self.each, strict=True)
        return [
            t.update(weak_type=False) if role in ("weight", "state") else t for t, role in pairs
        ]

    def named(self, *roles: Role) -> list[str]:
        """The names of the arrays with those roles, in order."""
        return list(self.pick(self.names, *roles))

    def pick(self, arrays: Sequence[T], *roles: Role) -> dict[str, T]:
        triples = zip(self.names, arrays, self.each, strict=True)
        return {name: array for name, array, role in triples if role in roles}

    def ordered(self, *parts: Named) -> list[Any]:
        """A member's arrays in order, with None for those that `parts` lack. Later parts win."""
        arrays = {name: array for part in parts for name, array in part.items()}
        return [arrays.get(name) for name in self.names]

    def to_optax(self, arrays: Named) -> PyTree:
        """Those of `arrays` that train, as optax holds them."""
        weights = {name: arrays[name] for name in self.named("weight")}
        return for_optax(self.kind.structure, self.ordered(weights))

    def from_optax(self, weights: PyTree) -> Named:
        return dict(zip(self.named("weight"), jax.tree.leaves(weights), strict=True))


def for_optax(structure: Structure, weights: Sequence[jax.Array | None]) -> PyTree:
    """The weights in the member's own shape, so that masks written for one member apply."""

    def is_opened(node: object) -> bool:
        return isinstance(node, Opened)

    tree = structure.arrays_only(weights)
    return jax.tree.map(lambda x: x.nested() if is_opened(x) else x, tree, is_leaf=is_opened)


def find_roles(argument: str, traced: Jaxpr, kind: Kind, trains: Sequence[bool]) -> Roles:
    """The roles in a program whose first inputs and outputs are the member's arrays.

    Those that `trains` marks are weights unless they change. If any is, the last output is a loss.
    """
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


def with_outputs(staged: Staged, outputs: PyTree) -> Staged:
    """The same trace, giving a tree of the program's variables. So nothing is traced again."""
    program = staged.program.replace(outvars=jax.tree.leaves(outputs))
    return Staged(program, staged.closed_over, jax.tree.map(lambda var: var.aval, outputs))


def arrays_after(
    argument: str, kind: Kind, member: PyTree, advice: str, may_widen: bool
) -> list[jax.Array]:
    """The arrays of a member that the user's function gave back, if it is still of its kind.

    With `may_widen`, an array may change its width, as statistics kept in half precision do.
    """
    who = f"member {kind.members[0]}"
    structure, after = flatten(member)
    if structure != kind.structure:
        path, expected, found = first_difference(kind.structure, structure)
        raise ValueError(
            f"`{argument}` must give back the member with only its arrays changed, but for {who} "
            f"it has {found} at {path}, where the member has {expected}. {advice}"
        )
    for path, old, new in zip(structure.paths, member_types(kind), after, strict=True):
        is_held = new.dtype == old.dtype or (may_widen and _can_hold(old, new))
        if new.shape != old.shape or not is_held:
            raise ValueError(
                f"`{argument}` turns {path or 'the state'} of {who} from {describe(old)} into "
                f"{describe(new)}. State must keep its shape and type; start it as it will end."
            )
    return after


def _can_hold(old: jax.ShapeDtypeStruct, new: jax.Array) -> bool:
    """Whether a cast of `new` back to the type of `old` changes no more than its width."""
    if is_key(old) or is_key(new) or old.dtype == bool:
        return bool(old.dtype == new.dtype)
    return is_inexact(new) == is_inexact(old) and jnp.iscomplexobj(new) <= jnp.iscomplexobj(old)
