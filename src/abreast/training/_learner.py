"""How one member trains. Everything here is written for one member, and mapped by the engine."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.training._hyper import Optimizers
from abreast.training._roles import Loss, Role, call_loss
from abreast.training._shuffle import permutation
from abreast.trees import Kind, PyTree, is_inexact

Arrays = dict[int, Any]  # by position among a member's arrays


class Progress(NamedTuple):
    """What training changes."""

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


@dataclasses.dataclass(frozen=True)
class Learner:
    kind: Kind
    roles: tuple[Role, ...]
    loss: Loss
    optimizers: Optimizers
    batch_size: int | None

    def pick(self, role: Role, arrays: Sequence[Any]) -> Arrays:
        return {i: array for i, array in enumerate(arrays) if self.roles[i] == role}

    def ordered(self, *parts: Arrays) -> list[Any]:
        """A member's arrays in order, with None for those that `parts` lack."""
        arrays = {i: array for part in parts for i, array in part.items()}
        return [arrays.get(i) for i in range(len(self.roles))]

    def start(self, weights: Arrays, state: Arrays, hyper: dict[str, Any]) -> Progress:
        optimizer = self.optimizers.of_member(hyper).init(self._for_optax(weights))
        progress = Progress(weights, state, optimizer, np.False_)
        # Weak types would turn strong in the first epoch, and the second would compile again.
        started: Progress = _cast_like(progress, jax.tree.map(jnp.asarray, progress))
        return started

    def epoch(
        self, own: tuple[Progress, Given], common: tuple[Arrays, PyTree, Any]
    ) -> tuple[Progress, jax.Array]:
        """One pass over the member's examples, and its mean loss."""
        (progress, given), (shared, data, number) = own, common
        key = jax.random.fold_in(given.key, number)
        size = len(jax.tree.leaves(data)[0] if given.rows is None else given.rows)

        def train_on(progress: Progress, rows: Any, index: Any) -> tuple[Progress, jax.Array]:
            batch = data if rows is None else jax.tree.map(lambda x: _take(x, rows), data)
            return self.step(progress, given, shared, batch, jax.random.fold_in(key, index))

        if self.batch_size is None or self.batch_size >= size:
            return train_on(progress, given.rows, 0)
        order = permutation(key, size)
        order = order if given.rows is None else _take(given.rows, order)
        steps, rest = divmod(size, self.batch_size)
        batches = order[: size - rest].reshape(steps, self.batch_size), np.arange(steps)
        progress, losses = jax.lax.scan(lambda p, batch: train_on(p, *batch), progress, batches)
        mean = jnp.sum(losses * (self.batch_size / size))
        if rest:
            progress, last = train_on(progress, order[size - rest :], steps)
            mean += last * (rest / size)
        return progress, mean

    def step(
        self, progress: Progress, given: Given, shared: Arrays, batch: PyTree, key: jax.Array
    ) -> tuple[Progress, jax.Array]:
        """One update. A member that has failed keeps its weights, and its loss is NaN."""

        def objective(weights: Arrays) -> tuple[jax.Array, Arrays]:
            arrays = self.ordered(weights, progress.state, given.frozen, shared)
            value, after = call_loss(self.loss, self.kind, arrays, batch, key)
            return value, self.pick("state", after)

        (value, state), gradient = jax.value_and_grad(objective, has_aux=True)(progress.weights)
        old, gradient = self._for_optax(progress.weights), self._for_optax(gradient)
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
        value = value.astype(jnp.promote_types(value.dtype, np.float32))
        return new._replace(weights=weights, state=state), jnp.where(failed, np.nan, value)

    def _for_optax(self, weights: Arrays) -> PyTree:
        """In the member's own shape, so that masks and labels written for one member apply."""
        return self.kind.structure.arrays_only(self.ordered(weights))

    def _from_optax(self, tree: PyTree) -> Arrays:
        positions = [i for i, role in enumerate(self.roles) if role == "weight"]
        return dict(zip(positions, jax.tree.leaves(tree), strict=True))


def _take(array: Any, rows: Any) -> Any:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(new: Any, old: Any) -> Any:
        is_same = jax.typeof(new).dtype == old.dtype and not jax.typeof(new).weak_type
        return new if is_same else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, tree, like)
