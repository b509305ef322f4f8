"""What the driver keeps on the devices for each member, and the shape of a step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.driver._arrays import cast_like
from abreast.trees import PyTree

# Typed as a step sees them. On the host they are NumPy's, and in `Cohort.types` only types.
Named = dict[str, jax.Array]
# Indices of examples; None for all.
Rows = jax.Array | None
# For each weight of a schedule-free optimizer, the names of its `z` and `b1` in that one's state.
Averages = dict[str, tuple[str, str]]


class State(NamedTuple):
    """What a step changes.

    Attributes:
        arrays: those of the member's own arrays that change.
        optimizer: the leaves of its optimizer's state.
        best: `arrays` at the best score so far; empty unless the best is kept.
        is_halted: a step must leave such a member as it is, and sets this when one fails.
    """

    arrays: Named
    optimizer: Named
    best: Named
    is_halted: jax.Array | np.ndarray | np.bool_

    def advanced(self, arrays: Named, optimizer: Named, has_failed: jax.Array) -> "State":
        """With the results of a step, in the old types. A member that is frozen keeps its own."""
        is_halted = self.is_halted | has_failed
        arrays = _select(is_halted, self.arrays, cast_like(arrays, self.arrays))
        # The optimizer's state does not wait for the checks, so that it can be updated in place.
        optimizer = _select(self.is_halted, self.optimizer, cast_like(optimizer, self.optimizer))
        return State(arrays, optimizer, self.best, is_halted)

    def for_evaluation(self, averages: Averages) -> Named:
        """`arrays`, of one member or of many, as they are scored and handed back.

        A schedule-free optimizer takes gradients at other weights than those that it averages. The
        step that fails spoils its state, so a failed member keeps the weights that it has.
        """

        def average(y: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
            b1, has_failed = (
                jnp.expand_dims(x, range(x.ndim, y.ndim)) for x in (b1, self.is_halted)
            )
            return jnp.where(has_failed, y, ((y - (1 - b1) * z) / b1).astype(y.dtype))

        state = self.optimizer
        found = {n: average(self.arrays[n], state[z], state[b1]) for n, (z, b1) in averages.items()}
        return self.arrays | found


class Constants(NamedTuple):
    """What belongs to one member, and no step changes. `place` is its cohort's in a pack."""

    arrays: Named
    key: jax.Array
    hyper: Named
    rows: Rows = None
    validation_rows: Rows = None
    place: jax.Array | None = None


class Own(NamedTuple):
    """Arrays with the names and shapes of some in `State.arrays`, such as their gradients."""

    arrays: Named


class Common(NamedTuple):
    """What all members get in one call. `position` says which steps to take."""

    shared: Named
    data: PyTree
    position: np.ndarray | jax.Array


# It is written for one member, and also gives the mean of each number that it reports.
Step = Callable[[State, Constants, Common], tuple[State, list[jax.Array]]]


def _select(condition: jax.typing.ArrayLike, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jax.lax.select(condition, a, b), if_true, if_false)


def as_reported(value: jax.typing.ArrayLike) -> jax.Array:
    """In the widest float there is."""
    return jnp.asarray(value).astype(jnp.result_type(float))


def mean_over_steps(
    step: Callable[[State, jax.Array], tuple[State, jax.Array]],
    state: State,
    start: int | jax.Array,
    stop: int | jax.Array,
    shape: tuple[int, ...] = (),
) -> tuple[State, jax.Array]:
    """The state after `step(state, index)` for each index, and the mean of what it reports."""
    count = as_reported(stop - start)

    def body(index: jax.Array, carry: PyTree) -> PyTree:
        state, total, lost = carry
        state, value = step(state, jnp.asarray(index).astype(np.uint32))
        # Kahan's sum, since a plain one drifts over many steps.
        term = value / count - lost
        grown = total + term
        return state, grown, jnp.where(jnp.isfinite(grown), (grown - total) - term, 0)

    zero = as_reported(np.zeros(shape, np.float32))
    state, mean, _ = jax.lax.fori_loop(start, stop, body, (state, zero, zero))
    return state, mean


def under_flags(
    step: Step,
    averages: Averages,
    state: State,
    constants: Constants,
    flags: jax.Array,
    common: Common,
) -> tuple[State, jax.Array]:
    """A step as the driver calls it. The report ends with whether the member has failed.

    The flags say whether the member takes part, and whether its arrays are its best so far. They
    are inputs, so that a change of either compiles nothing.
    """
    is_active, is_best = flags
    best = _select(is_best, state.for_evaluation(averages), state.best) if state.best else {}
    given = State(state.arrays, state.optimizer, {}, state.is_halted | ~is_active)
    new, values = step(given, constants, common)
    has_failed = jnp.where(is_active, new.is_halted, state.is_halted)
    report = jnp.stack([as_reported(value) for value in (*values, has_failed)])
    return State(new.arrays, new.optimizer, best, has_failed), report
