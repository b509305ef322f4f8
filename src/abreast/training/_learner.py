"""How one member trains. Everything here is written for one member, and mapped by the engine."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.training._hyper import Optimizers
from abreast.training._roles import Loss, Role, call_loss, loss_and_member
from abreast.training._shuffle import permutation
from abreast.trees import Kind, PyTree, is_inexact

Arrays = dict[int, Any]  # by position among a member's arrays


class Progress(NamedTuple):
    """What training changes. `failed` freezes a member, and is also set once it has stopped."""

    weights: Arrays
    state: Arrays
    optimizer: PyTree
    failed: Any


class Given(NamedTuple):
    """What belongs to one member and stays as it is."""

    frozen: Arrays
    key: Any
    hyper: dict[str, Any]
    rows: Any
    validation_rows: Any


class Common(NamedTuple):
    """What all members get in one call. `first` numbers the first batch of `data` in its epoch."""

    shared: Arrays
    data: PyTree
    epoch: Any
    first: Any


@dataclasses.dataclass(frozen=True)
class Learner:
    kind: Kind
    roles: tuple[Role, ...]
    loss: Loss
    optimizers: Optimizers
    batch_size: int | None
    validation_loss: Loss
    example_axis: Any  # the axis of the mesh that splits each batch, or None

    def pick(self, role: Role, arrays: Sequence[Any]) -> Arrays:
        return {i: array for i, array in enumerate(arrays) if self.roles[i] == role}

    def ordered(self, *parts: Arrays) -> list[Any]:
        """A member's arrays in order, with None for those that `parts` lack."""
        arrays = {i: array for part in parts for i, array in part.items()}
        return [arrays.get(i) for i in range(len(self.roles))]

    def start(self, weights: Arrays, state: Arrays, hyper: dict[str, Any]) -> Progress:
        optimizer = self.optimizers.of_member(hyper).init(self.for_optax(weights))
        progress = Progress(weights, state, optimizer, np.False_)
        # Weak types would turn strong in the first epoch, and the second would compile again.
        started: Progress = _cast_like(progress, jax.tree.map(jnp.asarray, progress))
        return started

    def epoch(self, own: tuple[Progress, Given], common: Common) -> tuple[Progress, jax.Array]:
        """One pass over the member's examples, and its mean loss."""
        (progress, given), (shared, data, number, first) = own, common
        key = jax.random.fold_in(given.key, number)
        step = functools.partial(self._update, given, shared)
        return self._over_batches(step, progress, data, given.rows, key, first, shuffle=True)

    def validate(self, own: tuple[Progress, Given], common: Common) -> jax.Array:
        """The member's mean validation loss. Changes to its state are dropped."""
        (progress, given), (shared, data, number, first) = own, common
        key = jax.random.fold_in(given.key, ~number)  # apart from every epoch's key
        arrays = self.ordered(progress.weights, progress.state, given.frozen, shared)

        def step(_: None, batch: PyTree, key: jax.Array) -> tuple[None, jax.Array]:
            score, _member = loss_and_member(
                "validation_loss", self.validation_loss, self.kind, arrays, batch, key
            )
            return None, _widened(score)

        return self._over_batches(step, None, data, given.validation_rows, key, first, False)[1]

    def _over_batches(
        self, step: Any, progress: Any, data: PyTree, rows: Any, key: Any, first: Any, shuffle: bool
    ) -> tuple[Any, jax.Array]:
        size = len(jax.tree.leaves(data)[0] if rows is None else rows)

        def train_on(progress: Any, rows: Any, index: Any) -> Any:
            batch = data if rows is None else jax.tree.map(lambda x: _take(x, rows), data)
            if self.example_axis is not None:
                batch = jax.lax.with_sharding_constraint(batch, jax.P(self.example_axis))
            return step(progress, batch, jax.random.fold_in(key, first + index))

        if self.batch_size is None or self.batch_size >= size:
            progress, mean = train_on(progress, rows, 0)
            return progress, mean
        order = permutation(key, size) if shuffle else jnp.arange(size)
        order = order if rows is None else _take(rows, order)
        steps, rest = divmod(size, self.batch_size)
        batches = (
            order[: size - rest].reshape(steps, self.batch_size),
            np.arange(steps, dtype=np.uint32),
        )
        progress, losses = jax.lax.scan(lambda p, batch: train_on(p, *batch), progress, batches)
        mean = jnp.sum(losses * (self.batch_size / size))
        if rest:
            progress, last = train_on(progress, order[size - rest :], steps)
            mean += last * (rest / size)
        return progress, mean

    def _update(
        self, given: Given, shared: Arrays, progress: Progress, batch: PyTree, key: jax.Array
    ) -> tuple[Progress, jax.Array]:
        """One update. A member that has failed keeps its weights, and its loss is NaN."""

        def objective(weights: Arrays) -> tuple[jax.Array, Arrays]:
            arrays = self.ordered(weights, progress.state, given.frozen, shared)
            value, after = call_loss(self.loss, self.kind, arrays, batch, key)
            return value, self.pick("state", after)

        (value, state), gradient = jax.value_and_grad(objective, has_aux=True)(progress.weights)
        old, gradient = self.for_optax(progress.weights), self.for_optax(gradient)
        updates, optimizer = self.optimizers.of_member(given.hyper).update(
            gradient,
            progress.optimizer,
            old,
            # For the optimizers that ask: line searches, and schedules that follow the loss.
            value=value,
            grad=gradient,
            value_fn=lambda tree: objective(self._from_optax(tree))[0],
        )
        weights = self._from_optax(optax.apply_updates(old, updates))

        checks = [jnp.isfinite(x).all() for x in (value, *weights.values())]
        checks += [~jnp.isnan(x).any() for x in state.values() if is_inexact(x)]
        failed = progress.failed | ~jnp.stack(checks).all()
        new = _cast_like(Progress(weights, state, optimizer, failed), progress)
        weights, state = jax.tree.map(
            lambda a, b: jax.lax.select(failed, a, b), progress[:2], new[:2]
        )
        return new._replace(weights=weights, state=state), jnp.where(
            failed, np.nan, _widened(value)
        )

    def for_optax(self, weights: Arrays) -> PyTree:
        """In the member's own shape, so that masks and labels written for one member apply."""
        return self.kind.structure.arrays_only(self.ordered(weights))

    def _from_optax(self, tree: PyTree) -> Arrays:
        positions = [i for i, role in enumerate(self.roles) if role == "weight"]
        return dict(zip(positions, jax.tree.leaves(tree), strict=True))


def _widened(value: jax.Array) -> jax.Array:
    return value.astype(jnp.promote_types(value.dtype, np.float32))


def _take(array: Any, rows: Any) -> Any:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(new: Any, old: Any) -> Any:
        is_same = jax.typeof(new).dtype == old.dtype and not jax.typeof(new).weak_type
        return new if is_same else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, tree, like)
