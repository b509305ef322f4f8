"""One optimizer for each member."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast import mapping
from abreast.mapping import Members
from abreast.training.state import Named
from abreast.training.trace import (
    Hyper,
    OptimizerLike,
    check_hyper_size,
    checked_hyper,
    checked_optimizer,
    for_optax,
    rows_of,
)
from abreast.trees import Kind, PyTree, flatten, is_inexact, kinds_of, trains_alone, with_arrays


def isolate(
    optimizer: OptimizerLike, hyper: Hyper | None = None
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax optimizer so that it updates each of a `Members` independently.

    Each member has its own optimizer state, so norms, clipping and NaNs stay within it. State,
    integers and shared leaves get updates of zero. Extra arguments of `update` are `Members`,
    arrays with a row for each member, or functions of one member, such as `value_fn`.

    Args:
        optimizer: an optax transformation; with `hyper`, a factory such as `optax.adam`.
        hyper: for each argument of the factory, one value a member.

    Returns:
        A transformation whose `init` and `update` take `Members`, and whose updates are `Members`.
        Its state is a tuple with an entry for each kind, whose arrays have a row for each member.

    >>> grads = Members([{"w": jnp.array(0.5)}, {"w": jnp.array(1000.0)}])
    >>> clip = isolate(optax.clip_by_global_norm(1.0))
    >>> updates, _ = clip.update(grads, clip.init(grads))
    >>> [update["w"].item() for update in updates]
    [0.5, 1.0]
    """
    values = checked_hyper(hyper)
    own = checked_optimizer(optimizer, None if hyper is None else values)

    def kinds(argument: str, members: object) -> list[Kind]:
        if not isinstance(members, Members):
            raise TypeError(
                f"ab.isolate works on Members, but `{argument}` is a {type(members).__name__}. "
                "Wrap the list of members in ab.Members."
            )
        check_hyper_size(values, len(members))
        return kinds_of(members)

    def init(params: Members) -> tuple[PyTree, ...]:
        return tuple(
            _each(kind, own.init, _weights(kind, kind.arrays), rows_of(values, kind.members))
            for kind in kinds("params", params)
        )

    def update(
        updates: Members, state: Sequence[PyTree], params: Members | None = None, **extra: PyTree
    ) -> tuple[Members, tuple[PyTree, ...]]:
        gradients = kinds("updates", updates)
        members = [None] * len(gradients) if params is None else kinds("params", params)
        functions = {name: value for name, value in extra.items() if _is_function(value)}
        arrays, states = [], []
        triples = zip(gradients, state, members, strict=True)
        for number, (kind, old_state, old) in enumerate(triples):
            rows = {n: _rows(x, number, kind) for n, x in extra.items() if n not in functions}
            one = functools.partial(update_member, old, functions)
            pairs = () if old is None else zip(old.arrays, old.stacked, strict=True)
            stacked = [array if is_stacked else None for array, is_stacked in pairs]
            gradient, own_hyper = _weights(kind, kind.arrays), rows_of(values, kind.members)
            new, new_state = _each(kind, one, stacked, gradient, old_state, rows, own_hyper)
            arrays.append(_with_zeros(kind, jax.tree.leaves(new)))
            states.append(new_state)
        return with_arrays(updates, arrays), tuple(states)

    def update_member(
        kind: Kind | None,
        functions: dict[str, Callable[..., PyTree]],
        stacked: Sequence[jax.Array | None],
        gradient: PyTree,
        state: PyTree,
        extra: dict[str, PyTree],
        hyper: Named,
    ) -> PyTree:
        weights = None
        if kind is not None:
            pairs = zip(stacked, kind.arrays, strict=True)
            arrays = [shared if row is None else row for row, shared in pairs]
            weights = _weights(kind, arrays)
            functions = {n: _of_weights(n, fn, kind, arrays) for n, fn in functions.items()}
        return own.update(gradient, state, weights, hyper, [{**extra, **functions}])

    return optax.GradientTransformationExtraArgs(init, update)


def _each(kind: Kind, fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """As `jax.vmap`, but one member at a time where a batch would differ, as for `rbg` keys."""
    # The map gets bare arrays, so that it takes nothing in an optimizer's state for a module.
    leaves, inputs = jax.tree.flatten(arguments)
    outputs = []

    def on_leaves(_: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        results, structure = jax.tree.flatten(fn(*jax.tree.unflatten(inputs, leaves)))
        outputs.append(structure)
        return list(map(jnp.asarray, results))

    rows = np.arange(len(kind.members))  # since there may be no other array to count
    results = mapping.map(on_leaves, rows, *leaves, strategy="vmap")
    return jax.tree.unflatten(outputs[-1], results)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, Members)


def _rows(value: PyTree, number: int, kind: Kind) -> PyTree:
    """The part of an extra argument that belongs to the kind with that number."""
    if isinstance(value, Members):
        own = kinds_of(value)[number]
        return _weights(own, own.arrays)
    return rows_of(value, kind.members)


def _of_weights(
    name: str, fn: Callable[..., PyTree], kind: Kind, arrays: Sequence[jax.Array]
) -> Callable[..., PyTree]:
    """Turns a function of a member into one of its weights, as optax holds them."""

    @functools.wraps(fn)  # a line search reads the signature, to see which keywords to pass on
    def call(weights: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        given, pairs = iter(jax.tree.leaves(weights)), zip(arrays, trains_alone(kind), strict=True)
        member = kind.structure.build([next(given) if trains else old for old, trains in pairs])
        result = fn(member, *args, **kwargs)
        return _weights(kind, flatten(result)[1]) if name == "grad_fn" else result

    return call


def _weights(kind: Kind, arrays: Sequence[jax.Array]) -> PyTree:
    pairs = zip(arrays, trains_alone(kind), strict=True)
    return for_optax(kind.structure, [array if trains else None for array, trains in pairs])


def _with_zeros(kind: Kind, updates: Sequence[jax.Array]) -> list[jax.Array | None]:
    def zeros(array: jax.Array | None) -> jax.Array | None:
        if array is None:
            return None
        return jnp.zeros(array.shape, array.dtype if is_inexact(array) else np.bool_)

    given = iter(updates)
    pairs = zip(kind.arrays, trains_alone(kind), strict=True)
    return [next(given) if trains else zeros(array) for array, trains in pairs]
