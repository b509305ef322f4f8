"""What `fit` runs on the device: one member's epoch, and a block's loop over epochs."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs.packs import own_number
from abreast.training.data import Stream, batch_of, shuffled, take_examples
from abreast.training.pack import Pack
from abreast.training.state import (
    WEIGHT_SCALE,
    Constants,
    Goal,
    Inputs,
    Named,
    State,
    Status,
    added,
    as_reported,
    cast_like,
    select,
    with_step,
)
from abreast.training.trace import Batches, Job
from abreast.trees import PyTree

_SHUFFLED_AT_ONCE = 1 << 16  # examples, so that a long pass needs no more memory than a short one
# A member's changing arrays, its optimizer's state, whether it is halted, and its `Status.totals`.
_Carry = tuple[Named, Named, jax.Array, jax.Array]
# The epochs done, a block's state and status, its history, and what each member has completed.
_Progress = tuple[jax.Array, State, Status, jax.Array, jax.Array]
_Index = int | jax.Array


def train_epoch(
    job: Job, pack: Pack, state: State, constants: Constants, status: Status, inputs: Inputs
) -> tuple[State, Status]:
    """One member's epoch on arrays, or its update on one batch of a stream."""
    best, is_active = state.best, status.is_active
    if best:  # copied only now, since the score that made them the best came after the last call
        current = state.for_evaluation(pack.groups[0].averages, status.has_failed)
        best = select(is_active & status.is_best, current, best)
    carry = state.arrays, state.optimizer, ~is_active, status.totals
    arrays, optimizer, is_halted, totals = _over_batches(job, pack, constants, inputs, carry)
    has_failed = status.has_failed | (is_active & is_halted)
    status = Status(~is_halted, has_failed, status.is_best & ~is_active, totals)
    return State(arrays, optimizer, best), status


def is_one_stretch(job: Job, pack: Pack) -> bool:
    """Whether all loops of an epoch have a length that is known when it is traced."""
    steps = {batches.steps for batches in _batches(pack)}
    return len(steps) == 1 and _window(job, pack) in steps and not _cycles(job)


def evaluate(
    pack: Pack,
    names: Sequence[str],
    state: State,
    constants: Constants,
    as_they_are: jax.Array,
    inputs: Inputs,
) -> dict[str, PyTree]:
    """The results of one member's programs of those names, on held-out examples."""
    group, place, start = pack.groups[0], constants.place, constants.validation_rows
    current = state.for_evaluation(group.averages, as_they_are)
    arrays = group.roles.ordered(inputs.shared, constants.arrays, current)
    hyper = with_step(constants.hyper, state.optimizer)
    others = {"validate": (constants.key, hyper), "predict": ()}
    inputs = inputs._replace(shared={})
    return {name: pack.call(name, place, arrays, *others[name], start, inputs) for name in names}


def advance_epochs(
    goal: Goal,
    names: Sequence[str],
    capacity: int,
    may_end_early: bool,
    maps: Sequence[Callable[..., PyTree]],
    state: State,
    constants: Constants,
    status: Status,
    inputs: Inputs,
    held_out: Inputs | None,
    count: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Up to `count` epochs of a block, with their validation, best weights and early stopping.

    Args:
        names: those of the history.
        capacity: the most epochs in a call.
        maps: `train_epoch`, and any `evaluate`, each mapped over the block.

    Returns:
        The state; the history, as `(members, capacity, names)`; and for each member, the epochs
        that it completed before it failed, or `count` if it did not.
    """

    def epoch(carry: _Progress) -> _Progress:
        index, state, status, history, completed = carry
        position = jnp.stack([inputs.position[0] + index, np.uint32(0)])
        given = status._replace(totals=jnp.zeros_like(status.totals), best_score=None, waited=None)
        state, new = maps[0](state, constants, given, inputs._replace(position=position))
        sums, weights = new.totals[:, 0, :-1], new.totals[:, 0, -1:]
        # A member that is at rest has no weights, and a NaN for it would trip JAX's checks.
        row = sums / jnp.where(new.is_active[:, None], weights, 1)
        if held_out is not None:
            found = maps[1](state, constants, new.has_failed, held_out._replace(position=position))
            row = jnp.concatenate([row, found["validate"][:, :1]], axis=1)
        if goal.patience is not None:
            scores = row[:, names.index(str(goal.monitor))]
            assert status.best_score is not None and status.waited is not None
            so_far = status.best_score, status.waited
            improved, best, waited = goal.judge(scores, new.is_active, *so_far)
            is_best = new.is_best | improved | (best == np.inf)
            is_active = new.is_active & (waited < goal.patience)
            new = Status(is_active, new.has_failed, is_best, new.totals, best, waited)
        completed = jnp.where(new.has_failed & ~status.has_failed, index, completed)
        history = jax.lax.dynamic_update_index_in_dim(history, row, index, axis=1)
        return index + 1, state, new, history, completed

    def goes_on(carry: _Progress) -> jax.Array:
        index, _, status, *_ = carry
        return (index < count) & (status.is_active.any() if may_end_early else True)

    members = len(status.is_active)
    history = jnp.zeros((members, capacity, len(names)), status.totals.dtype)
    first = jnp.uint32(0), state, status, history, jnp.full(members, count)
    _, state, _, history, completed = jax.lax.while_loop(goes_on, epoch, first)
    return state, history, completed


def _over_batches(
    job: Job, pack: Pack, constants: Constants, inputs: Inputs, carry: _Carry
) -> _Carry:
    """An epoch is one or more stretches, and a stretch is consecutive batches of one pass."""
    stretch = functools.partial(_stretch, job, pack, constants, inputs)
    epoch, steps = inputs.position[0], max(batches.steps for batches in _batches(pack))
    window, count = _window(job, pack), (job.steps_per_epoch or steps) if _cycles(job) else steps
    if not _cycles(job) and window == steps:
        return stretch(carry, epoch, 0, steps)
    # Epochs of `steps_per_epoch` go on from where the last one ended.
    first_pass, first = epoch, jnp.uint32(0)
    if _cycles(job):
        first_pass, first = jnp.divmod(epoch * np.uint32(count), np.uint32(steps))
    start = jnp.asarray(first, np.int32)

    def next_stretch(loop: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
        done, carry = loop
        passes, batch = jnp.divmod(done, steps)
        length = jnp.minimum(jnp.minimum(window, steps - batch), start + count - done)
        number = first_pass + passes.astype(np.uint32)
        return done + length, stretch(carry, number, batch, batch + length)

    return jax.lax.while_loop(lambda loop: loop[0] < start + count, next_stretch, (start, carry))[1]


def _stretch(
    job: Job,
    pack: Pack,
    constants: Constants,
    inputs: Inputs,
    carry: _Carry,
    number: jax.Array,
    start: _Index,
    stop: _Index,
) -> _Carry:
    """The updates on batches `start` to `stop` of the pass with that number."""
    key, all_batches = jax.random.fold_in(constants.key, number), _batches(pack)
    own, width = all_batches[0], _width(pack)
    if pack.pads_batches:
        assert constants.place is not None
        columns = zip(*all_batches, strict=True)
        own = Batches._make(own_number(each, constants.place) for each in columns)
    longest = max(batches.examples for batches in all_batches)
    order = None
    if pack.pads_batches or own.size < own.examples or constants.rows is not None:
        count = min(_window(job, pack) * width, longest) + width * pack.pads_batches
        order = jnp.minimum(start * own.size + jnp.arange(count, dtype=np.int32), own.examples - 1)
        if any(batches.size < batches.examples for batches in all_batches):
            order = jnp.where(own.size < own.examples, shuffled(key, order, own.examples), order)
        if constants.rows is not None:
            order = take_examples(inputs.rows, constants.rows + order)

    def step(is_last: bool | None, index: jax.Array, carry: _Carry) -> _Carry:
        """With `is_last` None, the batch is padded, and the member finds whether it is its last."""
        index, length = jnp.asarray(index, np.int32), own.last if is_last else width
        rows = order if order is None else _slice(order, (index - start) * own.size, length)
        batch = batch_of(inputs.data, rows, job.example_axis)
        batch_key = jax.random.fold_in(key, index.astype(np.uint32) + inputs.position[1])
        variant = index == own.steps - 1 if is_last is None else is_last
        examples = jnp.where(variant, own.last, own.size)
        return _update(pack, constants, inputs.shared, carry, batch, batch_key, variant, examples)

    if pack.pads_batches:
        return _loop(start, _least(stop, own.steps), functools.partial(step, None), carry)
    full = own.steps - (own.last < own.size)
    carry = _loop(start, _least(stop, full), functools.partial(step, False), carry)
    return _loop(full, stop, functools.partial(step, True), carry) if full < own.steps else carry


def _update(
    pack: Pack,
    constants: Constants,
    shared: Named,
    carry: _Carry,
    batch: PyTree,
    key: jax.Array,
    is_last: bool | jax.Array,
    examples: jax.Array,
) -> _Carry:
    """A pack differentiates its loss once, since each kind's gradient takes long to trace."""
    (arrays, optimizer, was_halted, totals), group, place = carry, pack.groups[0], constants.place
    hyper = with_step(constants.hyper, optimizer)
    ordered = functools.partial(group.roles.ordered, shared, constants.arrays, arrays)

    def loss(weights: Named) -> PyTree:
        return pack.call("loss", place, ordered(weights), batch, key, hyper, is_last=is_last)

    weights = {name: arrays[name] for name in group.roles.named("weight")}
    (value, (changed, aux)), gradient = jax.value_and_grad(loss, has_aux=True)(weights)
    changed = cast_like(changed, {name: arrays[name] for name in changed})
    loss_inputs, is_last = ((ordered(), batch, key), is_last) if group.needs_loss else (None, False)
    given = arrays, changed, optimizer, gradient, value, hyper, loss_inputs
    new, moments, has_failed, is_skipped = pack.call("update", place, *given, is_last=is_last)

    is_halted = was_halted | has_failed | ~pack.are_finite(place, new)
    weight = as_reported(examples) * WEIGHT_SCALE
    terms = weight * jnp.stack(list(map(as_reported, [value, *aux, 1])))
    totals = added(totals, jnp.where(is_halted | is_skipped, 0, terms))
    # The optimizer's state does not wait for the checks, so that it can be updated in place.
    return select(is_halted, arrays, new), select(was_halted, optimizer, moments), is_halted, totals


def _batches(pack: Pack) -> list[Batches]:
    return [group.batches for group in pack.groups if group.batches is not None]


def _cycles(job: Job) -> bool:
    """Whether an epoch is a count of batches of arrays, and not a pass. The host cuts a stream."""
    return job.steps_per_epoch is not None and not isinstance(job.data, Stream)


def _width(pack: Pack) -> int:
    """The rows of a full batch, with any padding."""
    return pack.padded_shape([(batches.size,) for batches in _batches(pack)])[0]


def _window(job: Job, pack: Pack) -> int:
    """The most batches in a stretch."""
    steps = max(batches.steps for batches in _batches(pack))
    if max(batches.examples for batches in _batches(pack)) > _SHUFFLED_AT_ONCE:
        steps = min(steps, max(1, _SHUFFLED_AT_ONCE // _width(pack)))
    return min(steps, job.steps_per_epoch or steps)


def _least(one: _Index, other: _Index) -> _Index:
    """A Python number if it can be, since a loop of known length is planned better."""
    if isinstance(one, jax.Array) or isinstance(other, jax.Array):
        return jnp.minimum(one, other)
    return int(min(one, other))


def _loop(start: _Index, stop: _Index, step: Callable[..., _Carry], carry: _Carry) -> _Carry:
    if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
        return step(start, carry)
    first, last = (x if isinstance(x, jax.Array) else np.int32(x) for x in (start, stop))
    found: _Carry = jax.lax.fori_loop(first, last, step, carry)
    return found


def _slice(order: jax.Array, start: jax.Array, length: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(order, start, length, allow_negative_indices=False)
