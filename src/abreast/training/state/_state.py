"""What a run keeps on the devices for each member, and what a compiled call is given."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees import PyTree

# Arrays by name. Depending on the stage, they are traced, on a device, NumPy's or only types.
Named = dict[str, jax.Array]
# For each weight of a schedule-free optimizer, the names of its `z` and `b1` in that one's state.
Averages = dict[str, tuple[str, str]]
# Beside optax's leaves, `State.optimizer` may hold the count of batches so far, and a float32 copy
# of each 16-bit weight. No name from a path has a hyphen there.
STEP, MASTER = "fit-step", "fit-float32."
# A name in `hyper` that starts so is not the user's. It holds each member's row in the tables of
# floats, for a function that several configs of a search share.
ROW_OF = "abreast_row_of_"
# Weighted sums are scaled by this power of two, so that they do not overflow before their mean.
WEIGHT_SCALE = 2.0**-16


class State(NamedTuple):
    """What training changes.

    Attributes:
        arrays: the member's weights, and the state that its loss or step updates.
        optimizer: the leaves of its optimizer's state.
        best: `arrays` at the best score so far; empty unless the best is kept.
    """

    arrays: Named
    optimizer: Named
    best: Named

    def for_evaluation(self, averages: Averages, as_they_are: jax.typing.ArrayLike) -> Named:
        """`arrays`, of one member or of many, as they are scored and handed back.

        A schedule-free optimizer takes gradients at other weights than those that it averages.
        `as_they_are` marks the members for which its state does not apply, such as failed ones.
        """

        def average(y: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
            b1, flag = (jnp.expand_dims(x, range(np.ndim(x), y.ndim)) for x in (b1, as_they_are))
            return jnp.where(flag, y, ((y - (1 - b1) * z) / b1).astype(y.dtype))

        state = self.optimizer
        found = {n: average(self.arrays[n], state[z], state[b1]) for n, (z, b1) in averages.items()}
        return self.arrays | found


class Constants(NamedTuple):
    """What belongs to one member, and no training changes.

    Attributes:
        arrays: its frozen arrays.
        rows: where the indices of its training examples start in `Inputs.rows`, if it has its own.
        validation_rows: likewise, for its held-out examples.
        place: the position of its group in its pack, if that has several.
    """

    arrays: Named
    key: jax.Array
    hyper: Named
    rows: jax.Array | None = None
    validation_rows: jax.Array | None = None
    place: jax.Array | None = None


class Status(NamedTuple):
    """How a member is doing. It is an input of each call, so a change of it compiles nothing.

    Attributes:
        is_active: whether it trains. Any other member is left as it is.
        is_best: whether its arrays are its best so far, and are not yet copied there.
        totals: the sums of the numbers that it reports and of their weights; see `added`.
        best_score: for early stopping on the device, with the sign that makes lower better.
        waited: the epochs since that score.
    """

    is_active: jax.Array
    has_failed: jax.Array
    is_best: jax.Array
    totals: jax.Array
    best_score: jax.Array | None = None
    waited: jax.Array | None = None


class Inputs(NamedTuple):
    """What all members get in one call.

    Attributes:
        shared: the arrays that they share.
        rows: the indices of examples, of which each member reads its own stretch.
        position: the epoch, or for `iterate` the step; and then the number of a stream's batch.
    """

    shared: Named
    data: PyTree
    rows: np.ndarray | jax.Array | None
    position: np.ndarray | jax.Array


def with_step(hyper: Named, optimizer: Named) -> Named:
    """The keyword arguments for a loss: `hyper`, and `step` if the run counts batches."""
    return hyper | {"step": optimizer[STEP]} if STEP in optimizer else hyper


def as_reported(value: jax.typing.ArrayLike) -> jax.Array:
    """The value in the widest float there is."""
    return jnp.asarray(value).astype(jnp.result_type(float))


def added(totals: jax.Array, terms: jax.Array) -> jax.Array:
    """Kahan's sum, since a plain one drifts over many steps. Row 1 holds what row 0 has lost."""
    corrected = terms - totals[1]
    grown = totals[0] + corrected
    return jnp.stack([grown, jnp.where(jnp.isfinite(grown), (grown - totals[0]) - corrected, 0)])
