"""Calling a member's loss, and finding out from its trace what each array is for."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import evaluate, inline_jits, member_type, own_outputs, trace
from abreast.training._isolate import trains_alone
from abreast.trees import (
    Kind,
    PathPredicate,
    PyTree,
    describe,
    first_difference,
    flatten,
    is_array,
    is_inexact,
    is_number,
)

Loss = Callable[[PyTree, PyTree, jax.Array], Any]
# Weights train, state is what the loss changes, and the other two stay as they are.
Role = Literal["weight", "state", "frozen", "shared"]


def loss_and_member(
    argument: str, loss: Loss, kind: Kind, arrays: Sequence[Any], batch: PyTree, key: jax.Array
) -> tuple[jax.Array, PyTree]:
    """The loss of one member, and the member afterwards, whether returned or changed in place."""
    member = kind.structure.build(arrays)
    value = loss(member, batch, key)
    if isinstance(value, tuple) and len(value) == 2:
        value, member = value
    if not (is_number(value) or is_array(value)) or np.shape(value) != ():
        raise TypeError(
            f"`{argument}` must return a scalar or (scalar, member), but for member "
            f"{kind.members[0]} it gives {describe(value)}. Take the mean over the batch."
        )
    return jnp.asarray(value, jnp.result_type(value, float)), member


def call_loss(
    loss: Loss, kind: Kind, arrays: Sequence[Any], batch: PyTree, key: jax.Array
) -> tuple[jax.Array, list[Any]]:
    """The training loss of one member, and its arrays afterwards."""
    who = f"member {kind.members[0]}"
    value, member = loss_and_member("loss", loss, kind, arrays, batch, key)
    structure, after = flatten(member)
    if structure != kind.structure:
        path, expected, found = first_difference(kind.structure, structure)
        raise ValueError(
            f"`loss` must give back the member with only its arrays changed, but for {who} it "
            f"has {found} at {path}, where the member has {expected}. A second result must be the "
            "member, not metrics; and set modes such as train() before the fit."
        )
    for path, old, new in zip(structure.paths, arrays, after, strict=True):
        if new.shape != old.shape or is_inexact(new) != is_inexact(old):
            raise ValueError(
                f"`loss` turns {path} of {who} from {describe(old)} into {describe(new)}. State "
                "must keep its shape and type; start it as it will end."
            )
    return value, after


def find_roles(
    loss: Loss, kind: Kind, batch: PyTree, key: Any, trainable: PathPredicate | None
) -> tuple[Role, ...]:
    """The role of each of the kind's arrays. `batch` and `key` give shapes only."""
    count, paths = len(kind.arrays), kind.structure.paths
    data, treedef = jax.tree.flatten((batch, key))

    def flat_loss(*inputs: Any) -> list[Any]:
        given = jax.tree.unflatten(treedef, inputs[count:])
        value, after = call_loss(loss, kind, inputs[:count], *given)
        return [*after, value]

    types = [
        member_type(a, None if s else 0) for a, s in zip(kind.arrays, kind.shared, strict=True)
    ]
    program = inline_jits(trace(flat_loss, [*types, *data])[0])
    changed = [program.outvars[i] is not program.invars[i] for i in range(count)]
    trains = [
        flag and (trainable is None or bool(trainable(path)))
        for flag, path in zip(trains_alone(kind), paths, strict=True)
    ]
    doubtful = [i for i in range(count) if changed[i] and trains[i]]
    for i in _reached_by_gradient(program, doubtful):
        raise ValueError(
            f"`loss` gives back a new value for {paths[i]} of member {kind.members[0]}, which also "
            "has a gradient, so it could be state or a weight. If it is state, leave it out with "
            "`trainable`; if it is a weight, give it back unchanged."
        )

    roles: list[Role] = []
    for i, shared in enumerate(kind.shared):
        if shared and changed[i]:
            raise ValueError(
                f"`loss` changes {paths[i]}, which is shared, so members would overwrite each "
                "other. Stop sharing it, or run that part in inference mode."
            )
        roles.append(
            "shared" if shared else "state" if changed[i] else "weight" if trains[i] else "frozen"
        )
    return tuple(roles)


def _reached_by_gradient(program: Any, inputs: Sequence[int]) -> list[int]:
    """Those of `inputs` whose gradient is not zero by construction."""
    if not inputs:
        return []

    def pull_back(cotangent: Any, *arrays: Any) -> Any:
        def loss(chosen: dict[int, Any]) -> Any:
            return evaluate(program, *(chosen.get(i, x) for i, x in enumerate(arrays)))[-1]

        return jax.vjp(loss, {i: arrays[i] for i in inputs})[1](cotangent)

    gradient, _ = trace(pull_back, [var.aval for var in (program.outvars[-1], *program.invars)])
    reached = own_outputs(gradient, [i == 0 for i in range(len(gradient.invars))])
    return [i for i, flag in zip(inputs, reached, strict=True) if flag]
