"""What makes a fit this fit, so that its checkpoint can tell it from another."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint import (
    Description,
    Probe,
    Schedule,
    WatchedStream,
    digest,
    identity_in_format_1,
)
from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Driver, Ledger, Named
from abreast.training.learning import FitCourse, Setup, Update, offers
from abreast.trees import PyTree, signature, to_host

_PROBED_EXAMPLES = 32
_PROBED_STEPS = 4
# A sweep builds its optimizers alike, so a few stand for all.
_FOLLOWED_OPTIMIZERS, _FOLLOWED_MEMBERS = 3, 2


def describe_fit(setup: Setup, driver: Driver) -> Description:
    """It also has the fit read any streams through ones that are watched."""
    course, request = driver.course, setup.request
    assert isinstance(course, FitCourse)
    datasets = {"data": setup.data, "validation": setup.validation}
    sizes = setup.batch_sizes
    settings = {
        "batch_size": sizes[0] if len(set(sizes)) == 1 else sizes,
        "steps_per_epoch": setup.steps_per_epoch,
        "rows": setup.rows and digest(setup.rows),
        "validation_rows": setup.validation_rows and digest(setup.validation_rows),
        "validation_batch_size": setup.validation_batch,
        "patience": driver.goal.patience,
        **{f"{name}_shapes": dataset and _shapes(dataset) for name, dataset in datasets.items()},
    }
    arrays = {
        n: dataset.sample for n, dataset in datasets.items() if isinstance(dataset, HeldArrays)
    }

    probes: dict[str, dict[int, Probe]] = {}
    layouts = set()
    numbers = {update: i for i, update in enumerate(course.updates)}.values()
    for kind, number in enumerate(numbers):
        # One probe of an optimizer serves the kinds whose weights have the same names.
        update = course.updates[number]
        layout = update.optimizer, *update.roles.named("weight")
        for name, probe in _probes(setup, course, number).items():
            if layout not in layouts or name not in ("optimizer", "weight_decay"):
                probes.setdefault(name, {})[kind] = probe
        layouts.add(layout)

    is_old_call = (
        len(driver.cohorts) == len(probes["loss"])
        and len(set(sizes)) == 1
        and not (setup.metrics or setup.steps_per_epoch or request.monitor)
        and not setup.losses[0].names
    )
    old_identity = functools.partial(identity_in_format_1, setup, driver, course.updates[0])
    in_format_1 = old_identity if is_old_call else None
    metrics = course.validation.first_scores if course.validation else {}
    streams, updates = _watched_streams(setup, course), list(dict.fromkeys(course.updates))
    schedules = {
        kind: _schedule(setup, course, updates[kind])
        for kind in _spread(list(probes["optimizer"]), _FOLLOWED_OPTIMIZERS)
    }
    return Description(
        driver, "fit", settings, arrays, probes, metrics, in_format_1, streams, schedules
    )


def _watched_streams(setup: Setup, course: FitCourse) -> dict[str, WatchedStream]:
    streams, request = {}, setup.request
    if isinstance(course.data, Stream):
        course.data = streams["data"] = WatchedStream("data", course.data, request.data, True)
    if course.validation is not None and isinstance(stream := course.validation.dataset, Stream):
        streams["validation"] = WatchedStream("validation", stream, request.validation, False)
        course.validation.dataset = streams["validation"]
    return streams


def _schedule(setup: Setup, course: FitCourse, update: Update) -> Schedule:
    pairs = zip(course.updates, course.batches, strict=True)
    steps = max(batches.steps for each, batches in pairs if each.optimizer is update.optimizer)

    def count_steps(ledger: Ledger) -> int:
        if isinstance(course.data, WatchedStream):
            return ledger.done * (setup.steps_per_epoch or course.data.seen.batches) + ledger.batch
        return (ledger.done + ledger.batch) * (setup.steps_per_epoch or steps)

    arrays, _ = setup.roster.first_member(update.roles)
    types: PyTree = {name: jax.ShapeDtypeStruct(*signature(x)[:2]) for name, x in arrays.items()}
    members = _spread(update.roles.kind.members, _FOLLOWED_MEMBERS)
    hyper: PyTree = {name: to_host(setup.hyper[name])[members] for name in update.optimizer.names}
    return Schedule(update, update.objective.weights(types), hyper, count_steps)


def _spread(items: Sequence[int], count: int) -> list[int]:
    """At most that many, evenly spaced from the first to the last."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, count).astype(int))]


def _shapes(dataset: Dataset) -> str:
    """A stream may shuffle, so its examples are compared as they are read."""
    count = "batches" if isinstance(dataset, Stream) else f"{dataset.examples} examples"
    leaves = jax.tree.leaves(dataset.sample)
    return f"{count} of {', '.join(str(list(x.shape[1:])) for x in leaves)}"


def _probes(setup: Setup, course: FitCourse, number: int) -> dict[str, Probe]:
    update, size, key = course.updates[number], course.batches[number].size, jax.random.key(0)
    arrays, hyper = setup.roster.first_member(update.roles)
    named = _nudged(update, arrays)
    batch = _batch(setup.data, size)
    gradient = jax.value_and_grad(update.objective, has_aux=True)
    probes = {
        "loss": Probe(gradient, (update.objective.weights(named), named, batch, key, hyper)),
        "optimizer": Probe(functools.partial(_updates, update), (named, hyper, 1.0)),
        # Only with no gradient does a small weight decay stand out.
        "weight_decay": Probe(functools.partial(_updates, update), (named, hyper, 0.0)),
    }
    if course.validation is not None:
        examiner, ordered = course.validation.examiners[number], update.roles.ordered(named)
        batch = _batch(course.validation.dataset, size)
        if examiner.loss is not None:
            probes["validation_loss"] = Probe(examiner.score, (ordered, batch, key, hyper))
        if examiner.predict is not None:
            probes["predict"] = Probe(examiner.outputs, (ordered, batch))
    return probes


def _nudged(update: Update, arrays: Named) -> Named:
    """With the weights moved a little, since at zero many changes of a loss do not show."""
    named = dict(arrays)
    for name in update.roles.named("weight"):
        weight = named[name]
        nudge = 0.03 * np.sin(np.arange(1, weight.size + 1)).reshape(weight.shape)
        named[name] = (weight + nudge).astype(weight.dtype)
    return named


def _batch(dataset: Dataset, batch_size: int) -> PyTree:
    if isinstance(dataset, Stream):
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), dataset.sample)
    size = batch_size if batch_size < dataset.examples else _PROBED_EXAMPLES
    return jax.tree.map(lambda x: to_host(x)[:size], dataset.sample)


def _updates(update: Update, arrays: Named, hyper: Named, scale: jax.Array) -> list[jax.Array]:
    """The last of a few updates for gradients that swing, with the weights held still."""
    weights, value = update.objective.weights(arrays), jnp.ones(())

    def step(number: jax.Array, carry: PyTree) -> PyTree:
        size = scale * jnp.cos(2 * number.astype(float))
        gradient = jax.tree.map(lambda w: jnp.full_like(w, size), weights)
        extra = offers(value, gradient, lambda _: value)
        new = update.optimizer.update(gradient, carry[1], weights, hyper, extra)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), new, carry)

    first = weights, jax.tree.map(jnp.asarray, update.start(arrays, hyper))
    return jax.tree.leaves(jax.lax.fori_loop(0, _PROBED_STEPS, step, first)[0])
