"""What the manifest of format 1 says of a fit. Its keys are English phrases."""

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._description import Comparison, Record, optimizer_types
from abreast.training.checkpoint._digests import digest, projection
from abreast.training.checkpoint._saving import named_arrays, saved_names
from abreast.training.data import Dataset, RowTable, Stream
from abreast.training.state import Named, stored_types
from abreast.training.trace import Group, Job
from abreast.trees import PyTree, describe, kinds_of, to_host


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


def identity_in_format_1(job: Job, batch_size: int | None) -> Record:
    """What that format's manifest would hold for this fit."""
    data, constants = job.data, [group.constants for group in job.groups]
    assert data is not None

    def sketch(dataset: Dataset) -> str | list[float]:
        if isinstance(dataset, Stream):
            return ", ".join(f"{x.dtype}{x.shape[1:]}" for x in jax.tree.leaves(dataset.sample))
        return _sketch(dataset.sample)

    shapes = ";".join(_shapes(job, group) for group in job.groups)
    rows = [x for group in job.groups for x in _rows(job, group).values()]
    return {
        "the number of members": len(job.members),
        "the shapes of the members or of their optimizer": shapes,
        "the initial weights": _sketch([kind.arrays for kind in kinds_of(job.members)]),
        "`rng`": digest([own.key for own in constants]),
        "`hyper`": _sketch([own.hyper for own in constants]),
        "`rows`": digest(rows),
        "`data`": sketch(data),
        "the number of examples": 0 if isinstance(data, Stream) else data.examples,
        "`validation`": job.validation and sketch(job.validation),
        "`batch_size`": batch_size,
        "`patience`": job.goal.patience,
        **_behaviour(job, batch_size),
    }


def order_in_format_1(group: Group) -> list[str]:
    """The names, in format 2, of the arrays that format 1 numbers."""
    roles, (state, constants) = group.roles, group.types
    changing = [*roles.named("weight"), *roles.named("state")]
    return [
        *(f"member.{name}" for name in changing),
        *(f"optimizer.{name}" for name in jax.tree.leaves(group.optax_state())),
        "is_frozen",
        *(f"frozen.{name}" for name in roles.named("frozen")),
        "key",
        *saved_names("hyper", constants.hyper).values(),
        *(name for name in ("rows", "validation_rows") if getattr(constants, name) is not None),
        *(f"best.{name}" for name in changing if state.best),
    ]


def _rows(job: Job, group: Group) -> dict[str, np.ndarray]:
    tables: dict[str, RowTable | None] = {"rows": job.rows, "validation_rows": job.validation_rows}
    return {n: np.stack(list(map(t.of_member, group.members))) for n, t in tables.items() if t}


def _shapes(job: Job, group: Group) -> str:
    state, constants = group.types
    state = state._replace(optimizer=optimizer_types(job, group))
    state, constants = stored_types((state, constants))
    types = named_arrays(state, constants) | {"key": constants.key, "is_frozen": np.False_}
    stacked = {
        n: jax.ShapeDtypeStruct((len(group.members), *t.shape), t.dtype) for n, t in types.items()
    }
    named = stacked | _rows(job, group)
    return ", ".join([*group.roles.each, *(describe(named[n]) for n in order_in_format_1(group))])


def _sketch(tree: PyTree) -> list[float]:
    return [projection(to_host(leaf).real)[0] for leaf in jax.tree.leaves(tree)]


def _behaviour(job: Job, batch_size: int | None) -> Record:
    """The results of `loss` and `optimizer` for the first member, on fixed inputs."""
    roles, loss, optimizer = job.groups[0].roles, job.groups[0].loss, job.groups[0].optimizer
    assert job.data is not None and loss is not None and optimizer is not None
    batch = jax.tree.map(lambda x: x[: batch_size or 32], job.data.sample)
    if isinstance(job.data, Stream):
        batch = jax.tree.map(jnp.ones_like, batch)
    arrays, hyper = job.first_member(roles)

    @jax.jit
    def probe(arrays: Named, batch: PyTree) -> PyTree:
        weights = roles.to_optax(arrays)
        value = loss.value(roles.kind, roles.ordered(arrays), batch, jax.random.key(0), hyper)

        def step(state: PyTree, scale: float) -> PyTree:
            gradient = jax.tree.map(lambda w: jnp.full_like(w, scale), weights)
            updates, state = optimizer.step(gradient, state, weights, hyper, value)
            return state, sum((jnp.abs(u).sum() for u in jax.tree.leaves(updates)), start=0.0)

        def two_steps(first: float, second: float) -> list[jax.Array]:
            state, size = step(optimizer.init(weights, hyper), first)
            return [size, step(state, second)[1]]

        return [value], two_steps(1.0, -3.0), two_steps(0.0, 0.0)

    with jax.default_matmul_precision("highest"):
        results = jax.tree.map(float, probe(arrays, batch))
    return dict(zip(("`loss`", "`optimizer`", "weight decay"), results, strict=True))
