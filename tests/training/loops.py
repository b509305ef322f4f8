"""The oracles of the training tests: one member at a time, in plain optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.training.data import shuffled
from tests.training.problems import DATA, loss


def train_alone(member, optimizer, batches):
    state, losses = optimizer.init(member), []
    for batch in batches:
        value, gradient = jax.value_and_grad(loss)(member, batch, None)
        updates, state = optimizer.update(gradient, state, member)
        member = optax.apply_updates(member, updates)
        losses.append(value)
    return member, np.array(losses)


@functools.cache
def update_of(loss, optimizer):
    def update(member, state, batch, key):
        value_fn = functools.partial(loss, batch=batch, key=key)
        value, grad = jax.value_and_grad(value_fn)(member)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        taking_extra = optax.with_extra_args_support(optimizer)
        updates, state = taking_extra.update(grad, state, member, **extra)
        return optax.apply_updates(member, updates), state, value

    return jax.jit(update)


def alone(member, index, loss, optimizer, epochs, batch_size=23, rows=range(23)):
    """The member after each epoch, its last optimizer state, and its mean losses."""
    state, members, means, rows = optimizer.init(member), [], [], np.array(rows)
    for epoch in range(epochs):
        key, total = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), index), epoch), 0
        order = rows
        if batch_size < len(rows):
            order = rows[shuffled(key, jnp.arange(len(rows)), len(rows))]
        for number, start in enumerate(range(0, len(rows), batch_size)):
            batch = tuple(np.asarray(x)[order[start : start + batch_size]] for x in DATA)
            given = member, state, batch, jax.random.fold_in(key, number)
            member, state, value = update_of(loss, optimizer)(*given)
            total += float(value) * len(batch[0]) / len(rows)
        members.append(member)
        means.append(total)
    return members, state, np.array(means)
