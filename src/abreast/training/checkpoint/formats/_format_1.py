"""Reading checkpoint format 1.

A save is an Orbax step with one byte array: a line of JSON with each array's name, shape and dtype,
and then their bytes. Arrays are named by position. This file knows only plain arrays.
"""

import json
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint.formats._format_2 import Arrays, Save


def decode_format_1(
    run: np.ndarray, kinds: Sequence[tuple[np.ndarray, list[str]]], keeps_best: bool
) -> Save:
    """The save, as format 2 would have held it.

    Args:
        kinds: for each, its members, and the names in format 2 of the arrays that it numbers.
        keeps_best: whether the run has `patience`.
    """
    saved = _unpacked(run)
    old = {name.removeprefix("ledger."): array for name, array in saved.items()}
    epoch, members = int(old["epoch"]), len(old["failed"])
    history: Arrays = {name: old[name][:epoch] for name in ("loss", "validation") if name in old}
    scored = np.full(members, -1) if keeps_best else np.where(old["failed"], -1, epoch - 1)
    for number, losses in enumerate(history["validation"] if keeps_best else ()):
        scored[(losses == old["lowest"]) & np.isfinite(losses)] = number
    fields = {name: old[name] for name in ("epoch", "batch", "waited", "failed", "stopped")}
    fields |= {
        "ends": np.arange(1, epoch + 1),
        "totals": np.zeros((1, members)) + old["total"],
        "weights": np.zeros(members) + old["examples"],
        "scored": scored,
        "is_best": np.zeros(members, bool),  # the best were copied at the end of each epoch
    }
    groups = [
        [(own, {name: saved[f"kind{k}.{i}"] for i, name in enumerate(names)})]
        for k, (own, names) in enumerate(kinds)
    ]
    return Save(fields, history, groups, {})


def _unpacked(run: np.ndarray) -> Arrays:
    header, _, content = run.tobytes().partition(b"\n")
    arrays, offset = {}, 0
    for name, (shape, dtype) in json.loads(header).items():
        flat = np.frombuffer(content, jnp.dtype(dtype), int(np.prod(shape)), offset)
        arrays[name], offset = flat.reshape(shape).copy(), offset + flat.nbytes
    return arrays
