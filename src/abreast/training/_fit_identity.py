"""What makes a fit this fit, so that its checkpoint can tell it from another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint import Description, Probe, digest, identity_in_format_1
from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Driver, Named
from abreast.training.learning import FitCourse, Setup, Update, offers
from abreast.trees import PyTree, to_host

_PROBED_EXAMPLES = 32
_PROBED_STEPS = 4


def describe_fit(setup: Setup, driver: Driver) -> Description:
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
    return Description(driver, "fit", settings, arrays, probes, metrics, in_format_1)


def _shapes(dataset: Dataset) -> str:
    """A stream may shuffle, so only its shapes can be known."""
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
