"""Saving a fit after each epoch with Orbax, and resuming it.

Members are saved without padding or sharding, so a run resumes on any number of devices.
"""

import dataclasses
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from abreast._extras import needs_extra
from abreast.storage import FilePath, resolve
from abreast.training._roles import call_loss
from abreast.training._training import Training
from abreast.trees import PyTree, describe, take_row, to_host

FORMAT = 1
_MANIFEST = "abreast_run.json"
_SKETCH_BLOCK = 1 << 20


class Checkpoints:
    def __init__(self, folder: FilePath, training: Training) -> None:
        with needs_extra("checkpoint", "`checkpoint`"):
            import orbax.checkpoint as ocp

        self._ocp, self._training, self._folder = ocp, training, resolve(folder)
        _claim(self._folder, _identity(training))
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._folder, options=options)
        self._step: int = self._manager.latest_step() or 0
        if self._step:
            self._restore()

    def save(self) -> None:
        """Starts a write, which goes on in the background."""
        ledger, self._step = self._training.ledger, self._step + 1
        arrays = {f"ledger.{name}": np.array(x) for name, x in dataclasses.asdict(ledger).items()}
        for k, cohort in enumerate(self._training.cohorts):
            arrays |= _named(f"kind{k}", cohort.to_host())
        # One buffer, since Orbax's cost is mostly by the array.
        index = {name: [x.shape, x.dtype.name] for name, x in arrays.items()}
        parts = [np.frombuffer(json.dumps(index).encode() + b"\n", np.uint8)]
        parts += [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays.values()]
        self._manager.save(
            self._step, args=self._ocp.args.StandardSave({"run": np.concatenate(parts)})
        )

    def close(self) -> None:
        self._manager.close()  # waits for the last write

    def _restore(self) -> None:
        saved = self._manager.restore(self._step, args=self._ocp.args.StandardRestore())
        header, _, content = np.asarray(saved["run"]).tobytes().partition(b"\n")
        arrays, offset = {}, 0
        for name, (shape, dtype) in json.loads(header).items():
            flat = np.frombuffer(content, jnp.dtype(dtype), int(np.prod(shape)), offset)
            arrays[name], offset = flat.reshape(shape), offset + flat.nbytes

        ledger = self._training.ledger
        done = int(arrays["ledger.epoch"])
        if done + bool(arrays["ledger.batch"]) > len(ledger.loss):
            raise ValueError(
                f"{self._folder} has done {done} epochs, but `epochs` is {len(ledger.loss)}."
            )
        for field in dataclasses.fields(ledger):
            value = arrays[f"ledger.{field.name}"]
            if value.ndim == 2:
                getattr(ledger, field.name)[:done] = value[:done]
            else:
                setattr(ledger, field.name, value.copy() if value.ndim else int(value))
        for k, cohort in enumerate(self._training.cohorts):
            leaves = [arrays[name] for name in _named(f"kind{k}", cohort.rows)]
            cohort.load(
                jax.tree.unflatten(jax.tree.structure(cohort.rows), leaves), ledger.is_active
            )


def _named(prefix: str, tree: PyTree) -> dict[str, Any]:
    return {f"{prefix}.{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree))}


def _digest(tree: PyTree) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in jax.tree.leaves(tree):
        digest.update(f"{leaf.shape}".encode() + to_host(leaf).tobytes())
    return digest.hexdigest()


def _sketch(tree: PyTree) -> list[float]:
    """A projection of each array, since arrays computed on another device differ by rounding."""
    sketch = []
    for leaf in jax.tree.leaves(tree):
        values, total = to_host(leaf).reshape(-1), 0.0
        for start in range(0, len(values), _SKETCH_BLOCK):
            block = np.nan_to_num(
                values[start : start + _SKETCH_BLOCK].real.astype(float), posinf=1, neginf=-1
            )
            total += block @ np.sin(np.arange(start + 1, start + 1 + len(block), dtype=float))
        sketch.append(float(total))
    return sketch


def _identity(training: Training) -> dict[str, Any]:
    """What makes this run this run. Lists of numbers are compared to rounding."""
    hosts = [cohort.to_host() for cohort in training.cohorts]

    def data(feed: Any) -> Any:  # a stream may shuffle, so only its shapes can be known
        shapes = [f"{x.dtype}{x.shape[1:]}" for x in jax.tree.leaves(feed.sample)]
        return ", ".join(shapes) if feed.is_stream else _sketch(feed.sample)

    def shapes(cohort: Any, host: Any) -> str:
        return ", ".join([*cohort.learner.roles, *map(describe, jax.tree.leaves(host))])

    weights = [x for c in training.cohorts for x in c.learner.kind.arrays if x is not None]
    return {
        "the number of members": len(training.initial),
        "the shapes of the members or of their optimizer": ";".join(
            map(shapes, training.cohorts, hosts)
        ),
        "the initial weights": _sketch(weights),
        "`rng`": _digest([host.given.key for host in hosts]),
        "`hyper`": _sketch([host.given.hyper for host in hosts]),
        "`rows`": _digest([(host.given.rows, host.given.validation_rows) for host in hosts]),
        "`data`": data(training.data),
        "the number of examples": 0
        if training.data.is_stream
        else len(jax.tree.leaves(training.data.sample)[0]),
        "`validation`": training.validation and data(training.validation),
        "`batch_size`": training.cohorts[0].learner.batch_size,
        "`patience`": training.patience,
        **_behaviour(training, hosts[0]),
    }


def _behaviour(training: Training, host: Any) -> dict[str, list[float]]:
    """Functions cannot be compared across processes, but their results on fixed inputs can."""
    learner = training.cohorts[0].learner
    arrays = learner.kind.map_stacked(lambda x: take_row(x, 0))
    batch = jax.tree.map(lambda x: x[: learner.batch_size or 32], training.data.sample)
    if training.data.is_stream:
        batch = jax.tree.map(jnp.ones_like, batch)
    hyper = {name: values[0] for name, values in host.given.hyper.items()}

    @jax.jit
    def probe(arrays: Any, batch: PyTree) -> Any:
        loss = call_loss(learner.loss, learner.kind, arrays, batch, jax.random.key(0))[0]
        weights = learner.for_optax(learner.pick("weight", arrays))
        optimizer = learner.optimizers.of_member(hyper)

        def step(state: Any, scale: Any) -> Any:
            gradient = jax.tree.map(lambda w: jnp.full_like(w, scale), weights)
            extra = {"value": loss, "grad": gradient, "value_fn": lambda _: loss}
            updates, state = optimizer.update(gradient, state, weights, **extra)
            return state, sum((jnp.abs(u).sum() for u in jax.tree.leaves(updates)), start=0.0)

        def two_steps(first: float, second: float) -> list[Any]:
            state, size = step(optimizer.init(weights), first)
            return [size, step(state, second)[1]]

        # Only with no gradient does a small weight decay stand out.
        return [loss], two_steps(1.0, -3.0), two_steps(0.0, 0.0)

    with jax.default_matmul_precision("highest"):
        results = jax.tree.map(float, probe(arrays, batch))
    return dict(zip(("`loss`", "`optimizer`", "weight decay"), results, strict=True))


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    """Marks an empty folder as this run's, or checks that it is, before anything is written."""
    manifest, partial = folder / _MANIFEST, folder / f".{_MANIFEST}"
    is_claimed = manifest.is_file()
    is_foreign = folder.exists() and (folder.is_file() or bool(set(folder.iterdir()) - {partial}))
    if jax.process_count() > 1:  # all have looked before one writes
        multihost_utils.sync_global_devices("abreast checkpoint")
    if is_claimed:
        _check_same_run(folder, json.loads(manifest.read_text()), identity)
    elif is_foreign:
        raise ValueError(
            f"`checkpoint` is {folder}, which holds other files. Give an empty folder."
        )
    elif jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"format": FORMAT, "run": identity}, indent=1))
        partial.replace(manifest)


def _check_same_run(folder: Path, saved: dict[str, Any], identity: dict[str, Any]) -> None:
    if saved["format"] > FORMAT:
        raise ValueError(f"{folder} has checkpoint format {saved['format']}. Upgrade abreast.")

    def differs(old: Any, new: Any, tolerance: float = 1e-3) -> bool:
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return not np.allclose(old, new, rtol=tolerance, atol=0, equal_nan=True)
        return bool(old != new)

    changes = [
        f"{name} ({old} there, {identity[name]} here)" if type(old) is int else name
        for name, old in saved["run"].items()
        if differs(old, identity[name])
    ]
    if changes:
        raise ValueError(
            f"{folder} holds a different run, left as it is. These differ: {'; '.join(changes)}. "
            "Repeat the call that made it, or give another folder."
        )
    if differs(saved["run"]["`loss`"], identity["`loss`"], 1e-6):
        warnings.warn(
            f"Resuming {folder}, although `loss` gives a slightly different value than it did. "
            "That may be rounding on other hardware; if you changed it, give another folder.",
            RuntimeWarning,
            stacklevel=5,
        )
