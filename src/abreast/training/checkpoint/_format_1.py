"""Reading checkpoint format 1.

A save is an Orbax step with one byte array: a line of JSON with each array's name, shape and dtype,
and then their bytes. Arrays are named by position, and the manifest's keys are English phrases.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._description import Comparison, Record
from abreast.training.checkpoint._digests import digest, projection
from abreast.training.checkpoint._format_2 import Saved, load, named_arrays, saved_names
from abreast.training.data import Dataset, Stream
from abreast.training.driver import Cohort, Driver, Named
from abreast.training.learning import Setup, Update
from abreast.trees import PyTree, describe, kinds_of, to_host


def unpacked(run: np.ndarray) -> Saved:
    header, _, content = run.tobytes().partition(b"\n")
    arrays, offset = {}, 0
    for name, (shape, dtype) in json.loads(header).items():
        flat = np.frombuffer(content, jnp.dtype(dtype), int(np.prod(shape)), offset)
        arrays[name], offset = flat.reshape(shape).copy(), offset + flat.nbytes
    return arrays


def restore_format_1(saved: Saved, driver: Driver) -> None:
    ledger = driver.ledger
    old = {name.removeprefix("ledger."): array for name, array in saved.items()}
    ledger.epoch, ledger.batch = int(old["epoch"]), int(old["batch"])
    ledger.ends = np.arange(1, ledger.epoch + 1)
    ledger.history = {name: old[name][: ledger.epoch] for name in ledger.history}
    ledger.count_from_history()
    ledger.totals[0], ledger.weights[:] = old["total"], old["examples"]
    ledger.waited, ledger.failed, ledger.stopped = old["waited"], old["failed"], old["stopped"]
    ledger.is_best[:] = False  # the best were copied at the end of each epoch
    if driver.goal.patience is None:
        ledger.scored[~ledger.failed] = ledger.epoch - 1
    else:
        for epoch, losses in enumerate(ledger.history["validation"]):
            ledger.scored[(losses == old["lowest"]) & np.isfinite(losses)] = epoch
    by_cohort = []
    for k, cohort in enumerate(driver.cohorts):
        named = {name: saved[f"kind{k}.{i}"] for i, name in enumerate(_order(cohort))}
        named["is_frozen"] &= ~ledger.stopped[cohort.members]  # it froze stopped members too
        by_cohort.append(named)
    load(driver, by_cohort)


def compare_in_format_1(saved: Record, identity: Record) -> Comparison:
    def differs(old: object, new: object) -> bool:
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True)
        return old != new

    changes = [
        f"{name} ({old} there, {identity[name]} here)" if type(old) is int else name
        for name, old in saved.items()
        if differs(old, identity[name])
    ]
    return Comparison(changes)


def identity_in_format_1(setup: Setup, driver: Driver, update: Update) -> Record:
    """What that format's manifest would hold for this fit. `update` is the first kind's."""
    data, validation, batch_size = setup.data, setup.validation, setup.batch_sizes[0]
    wholes = driver.wholes()
    constants, shapes = [whole.constants for whole in wholes], []
    for cohort, whole, own in zip(driver.cohorts, wholes, constants, strict=True):
        named = named_arrays(whole) | own._asdict()
        described = [describe(named[name]) for name in _order(cohort)]
        shapes.append(", ".join([*cohort.roles.each, *described]))

    def sketch(dataset: Dataset) -> str | list[float]:
        if isinstance(dataset, Stream):
            return ", ".join(f"{x.dtype}{x.shape[1:]}" for x in jax.tree.leaves(dataset.sample))
        return _sketch(dataset.sample)

    return {
        "the number of members": len(driver.roster),
        "the shapes of the members or of their optimizer": ";".join(shapes),
        "the initial weights": _sketch([kind.arrays for kind in kinds_of(driver.roster.members)]),
        "`rng`": digest([own.key for own in constants]),
        "`hyper`": _sketch([own.hyper for own in constants]),
        "`rows`": digest(jax.tree.leaves([(own.rows, own.validation_rows) for own in constants])),
        "`data`": sketch(data),
        "the number of examples": 0 if isinstance(data, Stream) else data.examples,
        "`validation`": validation and sketch(validation),
        "`batch_size`": batch_size,
        "`patience`": driver.goal.patience,
        **_behaviour(setup, update, constants[0].hyper),
    }


def _order(cohort: Cohort) -> list[str]:
    """The names, in format 2, of the arrays that format 1 numbers."""
    roles, constants = cohort.roles, cohort.types[1]
    changing = [*roles.named("weight"), *roles.named("state")]
    return [
        *(f"member.{name}" for name in changing),
        *(f"optimizer.{name}" for name in cohort.beginning.optimizer_names),
        "is_frozen",
        *(f"frozen.{name}" for name in roles.named("frozen")),
        "key",
        *saved_names("hyper", constants.hyper).values(),
        *(name for name in ("rows", "validation_rows") if getattr(constants, name) is not None),
        *(f"best.{name}" for name in changing if cohort.keeps_best),
    ]


def _sketch(tree: PyTree) -> list[float]:
    return [projection(to_host(leaf).real)[0] for leaf in jax.tree.leaves(tree)]


def _behaviour(setup: Setup, update: Update, hyper: Named) -> Record:
    """The results of `loss` and `optimizer` for the first member, on fixed inputs."""
    batch = jax.tree.map(lambda x: x[: setup.batch_sizes[0] or 32], setup.data.sample)
    if isinstance(setup.data, Stream):
        batch = jax.tree.map(jnp.ones_like, batch)
    own = {name: values[0] for name, values in hyper.items()}

    @jax.jit
    def probe(arrays: Named, batch: PyTree) -> PyTree:
        weights = update.objective.weights(arrays)
        loss, _ = update.objective(weights, arrays, batch, jax.random.key(0), own)

        def step(state: PyTree, scale: float) -> PyTree:
            gradient = jax.tree.map(lambda w: jnp.full_like(w, scale), weights)
            extra = {"value": loss, "grad": gradient, "value_fn": lambda _: loss}
            updates, state = update.optimizer.update(gradient, state, weights, own, [extra])
            return state, sum((jnp.abs(u).sum() for u in jax.tree.leaves(updates)), start=0.0)

        def two_steps(first: float, second: float) -> list[jax.Array]:
            state, size = step(update.start(arrays, own), first)
            return [size, step(state, second)[1]]

        return [loss], two_steps(1.0, -3.0), two_steps(0.0, 0.0)

    arrays, _ = setup.roster.first_member(update.roles)
    with jax.default_matmul_precision("highest"):
        results = jax.tree.map(float, probe(arrays, batch))
    return dict(zip(("`loss`", "`optimizer`", "weight decay"), results, strict=True))
