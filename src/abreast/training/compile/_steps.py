"""What `iterate` runs on the device: one member's steps, and a block's."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.pack import Pack
from abreast.training.state import (
    WEIGHT_SCALE,
    Constants,
    Inputs,
    Named,
    State,
    Status,
    added,
    as_reported,
    cast_like,
)
from abreast.training.trace import evaluation_key
from abreast.trees import PyTree

# A member's arrays, whether it is halted, the steps that it has completed, and its totals.
_Carry = tuple[Named, jax.Array, jax.Array, jax.Array]


def take_steps(
    pack: Pack, every: int, state: State, constants: Constants, status: Status, inputs: Inputs
) -> tuple[State, Status, jax.Array]:
    """One member's steps, which `inputs.position` gives as the first and a count.

    `status.totals` has a row for each report of the call. It also gives the steps before the one
    in which it failed.
    """
    roles, (origin, count) = pack.groups[0].roles, inputs.position

    def with_report(
        totals: jax.Array, report: PyTree, start: int, is_halted: jax.Array
    ) -> jax.Array:
        """The numbers of `report` stand at `start` among all that are reported."""
        values = as_reported(jnp.array(report))
        has_value = ~(jnp.isnan(values) | is_halted)  # a NaN means that there is nothing to report
        terms = jnp.stack([jnp.where(has_value, values, 0), as_reported(has_value)])
        terms = jnp.pad(terms, [(0, 0), (start, totals.shape[-1] // 2 - start - len(values))])
        return added(totals, terms.ravel() * WEIGHT_SCALE)

    def step(time: jax.Array, carry: _Carry) -> _Carry:
        arrays, is_halted, completed, totals = carry
        every_array = roles.ordered(inputs.shared, constants.arrays, arrays)
        key = jax.random.fold_in(constants.key, origin + time)
        given = is_halted, every_array, key, constants.hyper
        new, report, is_halted = pack.call("step", constants.place, *given)
        completed += (~is_halted).astype(np.uint32)
        return (
            cast_like(new, arrays),
            is_halted,
            completed,
            with_report(totals, report, 0, is_halted),
        )

    def report(index: jax.Array, carry: _Carry) -> _Carry:
        start, stop, rows = index * every, jnp.minimum((index + 1) * every, count), carry[-1]
        first = *carry[:-1], rows[index]
        arrays, is_halted, completed, totals = jax.lax.fori_loop(start, stop, step, first)
        if "evaluate" in pack.groups[0].programs:
            every_array = roles.ordered(inputs.shared, constants.arrays, arrays)
            given = every_array, evaluation_key(constants.key, origin + stop), constants.hyper
            scores = pack.call("evaluate", constants.place, *given)
            totals = with_report(totals, scores, totals.shape[-1] // 2 - len(scores), is_halted)
        rows = jax.lax.dynamic_update_index_in_dim(rows, totals, index, 0)
        return arrays, is_halted, completed, rows

    first = state.arrays, ~status.is_active, jnp.uint32(0), status.totals
    last = jax.lax.fori_loop(np.uint32(0), (count + every - 1) // every, report, first)
    arrays, is_halted, completed, totals = last
    status = Status(~is_halted, status.is_active & is_halted, status.is_best, totals)
    return state._replace(arrays=arrays), status, completed


def advance_steps(
    every: int,
    maps: Sequence[Callable[..., PyTree]],
    state: State,
    constants: Constants,
    status: Status,
    inputs: Inputs,
    held_out: None,
    count: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """`count` steps of a block, with the results of `advance_epochs`. `maps` has `take_steps`."""
    inputs = inputs._replace(position=jnp.stack([inputs.position[0], count]))
    new, status, completed = maps[0](state, constants, status, inputs)
    sums, weights = jnp.split(status.totals[:, :, 0], 2, axis=-1)
    # Only a report with no value is NaN, since that would trip JAX's checks in the unused rows.
    begins = jnp.arange(sums.shape[1], dtype=np.uint32) * np.uint32(every)
    means = sums / jnp.where((begins[None] < completed[:, None])[..., None], weights, 1)
    return new, means, completed
