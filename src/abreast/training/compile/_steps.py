"""What `iterate` runs on the device: one member's steps, and a block's.

Most arrays are checked after every step, and a member that fails keeps their last values. For a
buffer, of which a step writes only a few rows, that would cost far more than the step. So buffers
are checked after each report, and a member that fails is put back where the call began.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs import equations_under, inner_jaxprs, shape_of, stage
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
    select,
)
from abreast.training.trace import Group
from abreast.trees import PyTree

_LEAST_BUFFER_BYTES = 32 << 10
# A member's arrays, whether it is halted, the steps that it has completed, and its totals.
_Carry = tuple[Named, jax.Array, jax.Array, jax.Array]


def buffers_of(pack: Pack) -> set[str]:
    """The names of the large arrays that no step computes whole."""
    return set.intersection(*map(_buffers, pack.groups))


def take_steps(
    pack: Pack, every: int, state: State, constants: Constants, status: Status, inputs: Inputs
) -> tuple[State, Status, jax.Array]:
    """One member's steps, which `inputs.position` gives as the first and a count.

    `status.totals` has a row for each report of the call. It also gives the steps before the one
    in which it was found to have failed. The buffers of a member that is not active mean nothing.
    """
    roles, place, buffers = pack.groups[0].roles, constants.place, buffers_of(pack)
    guarded = [name for name in state.arrays if name not in buffers]
    origin, count = inputs.position

    def checked(part: int, names: Sequence[str], old: Named, new: Named) -> jax.Array:
        """That part of the "check" program for those arrays. The others are not read."""

        def check(*args: PyTree) -> list[jax.Array]:
            found = pack.call("check", *args)[part]
            return [jnp.array([found[name] for name in names if name in found], np.int32)]

        counts: jax.Array = stage(check, place, old, new).part(0)(place, old, new)
        return counts

    def step(time: jax.Array, carry: _Carry) -> _Carry:
        arrays, is_halted, completed, totals = carry
        every_array = roles.ordered(inputs.shared, constants.arrays, arrays)
        key = jax.random.fold_in(constants.key, origin + time)
        new, report = pack.call("step", place, every_array, key, constants.hyper)
        new = cast_like(new, arrays)
        is_halted |= checked(0, guarded, arrays, new).any()
        new |= select(is_halted, *({name: x[name] for name in guarded} for x in (arrays, new)))
        values = as_reported(jnp.array(report))
        has_value = ~(jnp.isnan(values) | is_halted)  # a NaN means that there is nothing to report
        terms = jnp.concatenate([jnp.where(has_value, values, 0), as_reported(has_value)])
        completed += (~is_halted).astype(np.uint32)
        return new, is_halted, completed, added(totals, terms * WEIGHT_SCALE)

    def report(index: jax.Array, loop: tuple[_Carry, jax.Array]) -> tuple[_Carry, jax.Array]:
        (arrays, is_halted, completed, rows), before = loop
        steps = index * every, jnp.minimum((index + 1) * every, count)
        carry = arrays, is_halted, completed, rows[index]
        arrays, is_halted, completed, totals = jax.lax.fori_loop(steps[0], steps[1], step, carry)
        after = non_finite(arrays, arrays)
        is_spoiled = (after > before).any() & ~is_halted
        rows = jax.lax.dynamic_update_index_in_dim(rows, totals, index, 0)
        completed -= is_spoiled.astype(np.uint32)
        return (arrays, is_halted | is_spoiled, completed, rows), after

    non_finite = functools.partial(checked, 1, sorted(buffers))
    carry = state.arrays, ~status.is_active, jnp.uint32(0), status.totals
    first, reports = (carry, non_finite(state.arrays, state.arrays)), (count + every - 1) // every
    last, _ = jax.lax.fori_loop(np.uint32(0), reports, report, first)
    arrays, is_halted, completed, totals = last
    status = Status(~is_halted, status.is_active & is_halted, status.is_best, totals)
    return state._replace(arrays=arrays), status, completed


def advance_steps(
    every: int,
    has_buffers: bool,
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
    return select(status.is_active, new, state) if has_buffers else new, means, completed


def _buffers(group: Group) -> set[str]:
    program = group.programs["step"].variants[0].program
    if program.effects:  # such a step must not be taken twice
        return set()
    computed = {
        shape_of(result)
        for outer in program.eqns
        for eqn in equations_under(outer)
        if not any(inner_jaxprs(eqn))
        and not eqn.primitive.name.startswith(("scatter", "dynamic_update_slice"))
        for result in eqn.outvars
    }
    types = group.types[0].arrays.items()
    large = (n for n, t in types if math.prod(t.shape) * t.dtype.itemsize > _LEAST_BUFFER_BYTES)
    return {name for name in large if group.types[0].arrays[name].shape not in computed}
