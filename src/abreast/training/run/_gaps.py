"""Finding out whether a loss is not finite because of a NaN or an infinity in the data."""

import functools

import jax
import numpy as np

from abreast import checks
from abreast.training.data import HeldArrays, count_of
from abreast.training.run._trainer import Trainer
from abreast.training.state import Named
from abreast.trees import PyTree


def check_validation_gaps(trainer: Trainer, losses: np.ndarray) -> None:
    for member in np.flatnonzero(trainer.history.is_active & ~np.isfinite(losses))[:1]:
        check_gaps(trainer, "validation", int(member))


def check_gaps(trainer: Trainer, argument: str, member: int) -> None:
    """Refuses that data if a NaN or an infinity in it is why the member's loss is not finite."""
    job, group, is_training = trainer.job, trainer.group_of("", member), argument == "data"
    dataset, table = (job.data, job.rows) if is_training else (job.validation, job.validation_rows)
    loss, roles = group.loss if is_training else group.validation_loss, group.roles
    assert dataset is not None and loss is not None and group.batches is not None

    def results(arrays: Named, hyper: Named, batch: PyTree) -> PyTree:
        def value(weights: Named) -> jax.Array:
            every = roles.ordered(arrays, weights)
            return loss.value(roles.kind, every, batch, jax.random.key(0), hyper)

        weights = {name: arrays[name] for name in roles.named("weight")}
        return jax.value_and_grad(value)(weights) if is_training else value(weights)

    for where, data, gaps in dataset.gaps:
        if len(gaps := gaps if table is None else np.intersect1d(gaps, table.of_member(member))):
            size = count_of(data) if table is None else int(table.lengths[member])
            size = group.batches.size if is_training and isinstance(dataset, HeldArrays) else size
            fn = functools.partial(jax.jit(results), *job.first_member(roles))
            checks.check_gaps_are_masked(where, data, gaps, size, fn)
