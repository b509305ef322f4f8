"""One optimizer for each member."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.training._hyper import checked_optimizers
from abreast.trees import Kind, Members, PyTree, is_inexact, kinds_of, take_rows, with_arrays


def isolate(
    optimizer: Any, hyper: Mapping[str, Any] | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation over `Members` that treats each member as if it were alone.

    Each member has its own optimizer state, so norms, clipping and NaNs stay within it. State,
    integers and shared leaves get updates of zero. Extra arguments of `update` have one row for
    each member.

    Args:
        optimizer: an optax transformation; with `hyper`, a factory such as `optax.adam`.
        hyper: for each argument of the factory, one value a member.

    >>> grads = Members([{"w": jnp.array(0.5)}, {"w": jnp.array(1000.0)}])
    >>> clip = isolate(optax.clip_by_global_norm(1.0))
    >>> updates, _ = clip.update(grads, clip.init(grads))
    >>> [update["w"].item() for update in updates]
    [0.5, 1.0]
    """
    optimizers = checked_optimizers(optimizer, hyper)

    def kinds(argument: str, members: Any) -> list[Kind]:
        if not isinstance(members, Members):
            raise TypeError(
                f"ab.isolate works on Members, but `{argument}` is a {type(members).__name__}. "
                "Wrap the list of members in ab.Members."
            )
        optimizers.check_size(len(members))
        return kinds_of(members)

    def init(params: Members) -> tuple[PyTree, ...]:
        return tuple(
            jax.vmap(init_member, axis_size=len(kind.members))(
                _weights(kind), optimizers.rows(kind.members)
            )
            for kind in kinds("params", params)
        )

    def update(
        updates: Members, state: Sequence[PyTree], params: Members | None = None, **extra: Any
    ) -> tuple[Members, tuple[PyTree, ...]]:
        gradients = kinds("updates", updates)
        weights = (
            [None] * len(gradients) if params is None else map(_weights, kinds("params", params))
        )
        arrays, states = [], []
        for kind, old_state, old in zip(gradients, state, weights, strict=True):
            rows = jax.tree.map(functools.partial(take_rows, rows=kind.members), extra)
            given = _weights(kind), old_state, old, rows, optimizers.rows(kind.members)
            new, new_state = jax.vmap(update_member, axis_size=len(kind.members))(*given)
            arrays.append(_with_zeros(kind, jax.tree.leaves(new)))
            states.append(new_state)
        return with_arrays(updates, arrays), tuple(states)

    def init_member(weights: Any, values: Any) -> Any:
        return optimizers.of_member(values).init(weights)

    def update_member(gradient: Any, state: Any, weights: Any, extra: Any, values: Any) -> Any:
        return optimizers.of_member(values).update(gradient, state, weights, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def trains_alone(kind: Kind) -> list[bool]:
    """For each array, whether it is a floating weight that belongs to one member."""
    return [
        stacked and is_inexact(array) and not is_state
        for array, stacked, is_state in zip(
            kind.arrays, kind.stacked, kind.structure.is_state, strict=True
        )
    ]


def _weights(kind: Kind) -> PyTree:
    pairs = zip(kind.arrays, trains_alone(kind), strict=True)
    return kind.structure.arrays_only([array if trains else None for array, trains in pairs])


def _with_zeros(kind: Kind, updates: Sequence[Any]) -> list[Any]:
    def zeros(array: Any) -> Any:
        if array is None:
            return None
        return jnp.zeros(array.shape, array.dtype if is_inexact(array) else np.bool_)

    given = iter(updates)
    pairs = zip(kind.arrays, trains_alone(kind), strict=True)
    return [next(given) if trains else zeros(array) for array, trains in pairs]
