"""The programs of an optimizer: its first state, and its answer to a gradient."""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.support import wide_dtype, widened
from abreast.training.state import MASTER, STEP, Averages, Named, cast_like, named_leaves, select
from abreast.training.trace._optimizer import Optimizer
from abreast.training.trace._roles import Roles
from abreast.trees import PyTree, is_inexact

_PATIENT_STEPS = 100_000  # for which a schedule may stay at zero
NEEDS_LOSS = "The optimizer asks for the loss at other weights."


def first_state(
    roles: Roles, optimizer: Optimizer, counts_steps: bool, arrays: Named, hyper: Named
) -> tuple[Named, PyTree]:
    """A member's first `State.optimizer`, and optax's state with each leaf's name in its place.

    A 16-bit weight trains through a float32 copy, in which small updates add up.
    """
    weights = {name: widened(arrays[name]) for name in roles.named("weight")}
    state = jax.tree.map(jnp.asarray, optimizer.start(roles.to_optax(weights), hyper))
    names, tree = named_leaves(state)
    named = dict(zip(names, jax.tree.leaves(state), strict=True))
    named |= {MASTER + name: x for name, x in weights.items() if x is not arrays[name]}
    named |= {STEP: jnp.zeros((), np.int32)} if counts_steps else {}
    return cast_like(named, named), jax.tree.unflatten(tree, names)


def updated(
    roles: Roles,
    optimizer: Optimizer,
    optax_state: PyTree,
    conjugated: Collection[str],
    loss: Callable[..., PyTree],
    # The rest are the inputs of the program.
    arrays: Named,
    changed: Named,
    moments: Named,
    gradient: Named,
    value: jax.Array,
    hyper: Named,
    loss_inputs: tuple[list[jax.Array], PyTree, jax.Array] | None,
) -> tuple[Named, Named, jax.Array, jax.Array]:
    """The member's next arrays and optimizer state, and whether the batch failed or was skipped.

    Args:
        changed: the state that the loss gave back with `value`.
        loss_inputs: all of the member's arrays, the batch and the key. Few optimizers ask for the
            loss again, so for most it is None, and one trace serves batches of every size.
    """
    weights = {name: moments.get(MASTER + name, arrays[name]) for name in gradient}
    slopes = cast_like(gradient | {name: gradient[name].conj() for name in conjugated}, weights)

    def value_fn(others: PyTree) -> jax.Array:
        if loss_inputs is None:
            raise NotImplementedError(NEEDS_LOSS)
        every, batch, key = loss_inputs
        replaced = cast_like(roles.from_optax(others), gradient)
        own = roles.ordered(dict(zip(roles.names, every, strict=True)), replaced)
        found: jax.Array = loss(own, batch, key, hyper)[0]
        return found

    old, state = roles.to_optax(weights), jax.tree.map(moments.__getitem__, optax_state)
    updates, state = optimizer.step(roles.to_optax(slopes), state, old, hyper, value, value_fn)
    weights = roles.from_optax(optax.apply_updates(old, updates))
    new_moments = dict(zip(*map(jax.tree.leaves, (optax_state, state)), strict=True))
    _check_no_fraction_is_lost(moments, new_moments)
    new_moments |= {MASTER + name: x for name, x in weights.items() if MASTER + name in moments}
    new_moments |= {STEP: moments[STEP] + 1} if STEP in moments else {}

    weights = cast_like(weights, gradient)
    floats = {name: x for name, x in changed.items() if is_inexact(x)}
    is_bad_batch = _any([~jnp.isfinite(value), *(jnp.isnan(x).any() for x in floats.values())])
    # The count, since under `optax.MultiSteps` the flag of the last update lingers.
    counts = [each.total_notfinite for each in _states_of(optax.ApplyIfFiniteState, optax_state)]
    is_skipped = _any([new_moments[name] > moments[name] for name in counts])
    if counts:
        changed = select(is_skipped, {name: arrays[name] for name in changed}, changed)
        is_bad_batch &= ~is_skipped
    return weights | changed, cast_like(new_moments, moments), is_bad_batch, is_skipped


def complex_weights_to_conjugate(roles: Roles, optimizer: Optimizer, hyper: Named) -> list[str]:
    """JAX's gradient for a complex weight is the conjugate of the way up, and optax leaves it so.

    These are the weights for which the optimizer does not undo that. `hyper` has a row a member.
    """
    types = roles.pick(roles.types, "weight")
    if not (names := [name for name, x in types.items() if jnp.iscomplexobj(x)]):
        return []
    zeros = {name: jnp.zeros(x.shape, wide_dtype(x.dtype)) for name, x in types.items()}
    weights = roles.to_optax(zeros)
    gradient = roles.to_optax({n: x + 1j if n in names else x for n, x in zeros.items()})

    def first_moves(hyper: Named) -> PyTree:
        def step(carry: PyTree) -> PyTree:
            count, state, _ = carry
            updates, new = optimizer.step(gradient, state, weights, hyper)
            moves = [roles.from_optax(updates)[name].imag.sum().astype(float) for name in names]
            return count + 1, cast_like(new, state), jnp.stack(moves)

        def is_still(carry: PyTree) -> PyTree:
            count, _, moves = carry
            return (count < _PATIENT_STEPS) & ~jnp.any(moves)

        state = jax.tree.map(jnp.asarray, optimizer.start(weights, hyper))
        return jax.lax.while_loop(is_still, step, (0, state, jnp.zeros(len(names))))[-1]

    moves = jax.lax.map(first_moves, hyper) if hyper else first_moves({})[None]
    is_undone = (np.asarray(moves) > 0).any(0)
    return [name for name, flag in zip(names, is_undone, strict=True) if not flag]


def averages_in(roles: Roles, optax_state: PyTree) -> Averages:
    """The weights that a schedule-free optimizer averages, if there is one in that state."""
    found = {}
    for state in _states_of(optax.contrib.ScheduleFreeState, optax_state):
        as_leaves: PyTree = {name: name for name in roles.names}
        by_path = dict(jax.tree.leaves_with_path(roles.to_optax(as_leaves)))
        for path, z in jax.tree.leaves_with_path(state.z):
            if path not in by_path:
                raise TypeError(
                    "`optimizer` reshapes the weights for a schedule-free optimizer, so their "
                    "evaluation values cannot be found. Put the schedule-free one outermost."
                )
            found[by_path[path]] = z, state.b1
    return found


def _states_of(cls: type, state: PyTree) -> list[PyTree]:
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, cls))
    return [node for node in nodes if isinstance(node, cls)]


def _any(flags: list[jax.Array]) -> jax.Array:
    return jnp.array(flags, bool).any()


def _check_no_fraction_is_lost(old: Named, new: Named) -> None:
    for name, leaf in new.items():
        if is_inexact(jnp.asarray(leaf)) and not is_inexact(old[name]):
            raise TypeError(
                f"`optimizer` starts {name} of its state as an integer, and then gives it a "
                "fraction. Start it as a float."
            )
