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

    def step(time: jax.Array, carry: _Carry) -> _Carry:
        arrays, is_halted, completed, totals = carry
        every_array = roles.ordered(inputs.shared, constants.arrays, arrays)
        key = jax.random.fold_in(constants.key, origin + time)
        given = is_halted, every_array, key, constants.hyper
        new, report, is_halted = pack.call("step", constants.place, *given)
        values = as_reported(jnp.array(report))
        has_value = ~(jnp.isnan(values) | is_halted)  # a NaN means that there is nothing to report
        terms = jnp.concatenate([jnp.where(has_value, values, 0), as_reported(has_value)])
        completed += (~is_halted).astype(np.uint32)
        return cast_like(new, arrays), is_halted, completed, added(totals, terms * WEIGHT_SCALE)

    def report(index: jax.Array, carry: _Carry) -> _Carry:
        start, stop, rows = index * every, jnp.minimum((index + 1) * every, count), carry[-1]
        *rest, totals = jax.lax.fori_loop(start, stop, step, (*carry[:-1], rows[index]))
        return *rest, jax.lax.dynamic_update_index_in_dim(rows, totals, index, 0)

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
