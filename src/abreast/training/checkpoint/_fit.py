"""What makes a fit this fit, so that its checkpoint can tell it from another."""

import collections
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._description import Description
from abreast.training.checkpoint._digests import digest
from abreast.training.checkpoint._identity_1 import identity_in_format_1
from abreast.training.checkpoint._probes import Probe
from abreast.training.checkpoint._schedules import Schedule
from abreast.training.checkpoint._streams import WatchedStream
from abreast.training.data import Dataset, HeldArrays, RowTable, Stream
from abreast.training.run import History, Trainer
from abreast.training.state import ROW_OF, Named
from abreast.training.trace import Group, Job, Optimizer, Roles, Setup, outputs_of
from abreast.trees import PyTree, to_host

_PROBED_EXAMPLES = 32
_PROBED_STEPS = 4
# A sweep builds its optimizers alike, so a few stand for all.
_FOLLOWED_OPTIMIZERS, _FOLLOWED_MEMBERS = 3, 2


def describe_fit(setup: Setup, trainer: Trainer, metrics: dict[str, list[float]]) -> Description:
    """It also has the trainer read any streams through ones that are watched."""
    job, sizes = trainer.job, setup.batch_sizes
    datasets = {"data": job.data, "validation": job.validation}
    settings = {
        "batch_size": sizes[0] if len(set(sizes)) == 1 else sizes,
        "drop_last": bool(setup.drop_last) or None,  # as a manifest that lacks it reads
        "steps_per_epoch": setup.steps_per_epoch,
        "rows": _digest_of(setup.job.rows),
        "validation_rows": _digest_of(setup.job.validation_rows),
        "validation_batch_size": setup.validation_batch_size,
        "patience": job.goal.patience,
        **{f"{name}_shapes": dataset and _shapes(dataset) for name, dataset in datasets.items()},
    }
    arrays = {n: each.sample for n, each in datasets.items() if isinstance(each, HeldArrays)}
    streams = {
        name: WatchedStream(name, dataset, getattr(setup, name))
        for name, dataset in datasets.items()
        if isinstance(dataset, Stream)
    }
    trainer.data = streams.get("data", job.data)
    trainer.validation = streams.get("validation", job.validation)

    # Groups that differ only in their batches have the same functions.
    kinds = list({(group.roles, group.optimizer): group for group in job.groups}.values())
    probes: dict[str, dict[int, Probe]] = {}
    layouts, users = set(), collections.defaultdict[Hashable, list[int]](list)
    for group in job.groups:
        for key in group.optimizer, (group.roles, group.optimizer):
            users[key] += group.members.tolist()
    for kind, group in enumerate(kinds):
        # One probe of an optimizer serves the kinds whose weights have the same names.
        layout = group.optimizer, *group.roles.named("weight")
        for name, probe in _probes(job, group).items():
            is_update = name in ("optimizer", "weight_decay")
            if layout not in layouts or not is_update:
                members = (
                    users[group.optimizer] if is_update else users[group.roles, group.optimizer]
                )
                probes.setdefault(name, {})[kind] = probe.for_configs(job, members)
        layouts.add(layout)
    followed = _spread(list(probes["optimizer"]), _FOLLOWED_OPTIMIZERS)
    schedules = {kind: _schedule(job, kinds[kind], streams.get("data")) for kind in followed}

    is_plain = not (job.metrics or job.steps_per_epoch or setup.monitor or setup.has_aux)
    is_alike = len(job.groups) == len(kinds) and len(set(sizes)) == 1 and not setup.drop_last
    is_old_call = is_plain and is_alike and not setup.functions[0][0].names
    old = functools.partial(identity_in_format_1, job, sizes[0]) if is_old_call else None
    return Description(trainer, "fit", settings, arrays, probes, metrics, old, streams, schedules)


def _digest_of(table: RowTable | None) -> str | None:
    return None if table is None else digest(map(table.of_member, range(len(table.starts))))


def _schedule(job: Job, group: Group, stream: WatchedStream | None) -> Schedule:
    optimizer, roles = group.optimizer, group.roles
    assert optimizer is not None
    steps = max(g.batches.steps for g in job.groups if g.batches and g.optimizer is optimizer)

    def count_steps(history: History) -> int:
        if stream is not None:
            return history.done * (job.steps_per_epoch or stream.seen.batches) + history.batch
        return (history.done + history.batch) * (job.steps_per_epoch or steps)

    is_shared = any(name.startswith(ROW_OF) for name in optimizer.names)
    members = _spread(
        group.members.tolist() if is_shared else roles.kind.members, _FOLLOWED_MEMBERS
    )
    hyper: PyTree = {name: to_host(job.hyper[name])[members] for name in optimizer.names}
    return Schedule(optimizer, roles.to_optax(group.types[0].arrays), hyper, count_steps)


def _spread(items: Sequence[int], count: int) -> list[int]:
    """At most that many, evenly spaced from the first to the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, count).astype(int))]


def _shapes(dataset: Dataset) -> str:
    """A stream may shuffle, so its examples are compared as they are read."""
    count = "batches" if isinstance(dataset, Stream) else f"{dataset.examples} examples"
    leaves = jax.tree.leaves(dataset.sample)
    return f"{count} of {', '.join(str(list(x.shape[1:])) for x in leaves)}"


def _probes(job: Job, group: Group) -> dict[str, Probe]:
    roles, loss, key = group.roles, group.loss, jax.random.key(0)
    assert loss and group.optimizer and group.batches and job.data
    arrays, hyper = job.first_member(roles)
    named, size = _nudged(roles, arrays), group.batches.size

    def objective(weights: PyTree, others: Named, *args: PyTree) -> PyTree:
        arrays = roles.ordered(others, roles.from_optax(weights))
        after, aux, value = loss.results(roles.kind, arrays, *args)
        return value, (roles.pick(after, "state"), aux)

    given = roles.to_optax(named), named, _batch(job.data, size), key, hyper
    updates = functools.partial(_updates, roles, group.optimizer)
    probes = {
        "loss": Probe(jax.value_and_grad(objective, has_aux=True), given),
        "optimizer": Probe(updates, (named, hyper, 1.0)),
        # Only with no gradient does a small weight decay stand out.
        "weight_decay": Probe(updates, (named, hyper, 0.0)),
    }
    if job.validation is not None:
        ordered, batch = roles.ordered(named), _batch(job.validation, size)
        if group.validation_loss is not None:
            score = functools.partial(group.validation_loss.value, roles.kind)
            probes["validation_loss"] = Probe(score, (ordered, batch, key, hyper))
        if job.predict is not None:
            outputs = functools.partial(outputs_of, roles.kind, job.predict)
            probes["predict"] = Probe(outputs, (ordered, batch))
    return probes


def _nudged(roles: Roles, arrays: Named) -> Named:
    """With the weights moved a little, since at zero many changes of a loss do not show."""
    named = dict(arrays)
    for name in roles.named("weight"):
        weight = named[name]
        nudge = 0.03 * np.sin(np.arange(1, weight.size + 1)).reshape(weight.shape)
        named[name] = (weight + nudge).astype(weight.dtype)
    return named


def _batch(dataset: Dataset, batch_size: int) -> PyTree:
    if isinstance(dataset, Stream):
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), dataset.sample)
    size = batch_size if batch_size < dataset.examples else _PROBED_EXAMPLES
    return jax.tree.map(lambda x: to_host(x)[:size], dataset.sample)


def _updates(
    roles: Roles, optimizer: Optimizer, arrays: Named, hyper: Named, scale: jax.Array
) -> list[jax.Array]:
    """The last of a few updates for gradients that swing, with the weights held still."""
    weights = roles.to_optax(arrays)

    def step(number: jax.Array, carry: PyTree) -> PyTree:
        size = scale * jnp.cos(2 * number.astype(float))
        gradient = jax.tree.map(lambda w: jnp.full_like(w, size), weights)
        new = optimizer.step(gradient, carry[1], weights, hyper)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), new, carry)

    first = weights, jax.tree.map(jnp.asarray, optimizer.start(weights, hyper))
    return jax.tree.leaves(jax.lax.fori_loop(0, _PROBED_STEPS, step, first)[0])
