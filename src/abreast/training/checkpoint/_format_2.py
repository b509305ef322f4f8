"""Checkpoint format 2: one Orbax folder a save, with an array for each name.

    ledger.<field>, history.<name>      the host's record, and `ledger.checksum` over both
    ledger.<field>.index, .<n>          a dict in that record; see `_encoded`
    ledger.progress                     JSON about the streams and the schedules so far
    cohort<c>.block<b>.<part>.<name>    a row for each member; see `_parts` for the parts
    cohort<c>.block<b>.checksum         one a row, so that each host checks in its own rows
    ledger.cohort<c>.block<b>           which member each row is; -1 for padding

Each cohort is one block, unless several hosts hold unpacked ones. No array is padded, so a run
resumes on any number of devices or hosts, however it is packed.
"""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.driver import Block, Driver, Ledger, array_names, joined_rows
from abreast.trees import PyTree

Saved = dict[str, np.ndarray]
_DICTS = ["kept", "former_hyper"]
_FIELDS = [f.name for f in dataclasses.fields(Ledger) if f.name not in ("history", *_DICTS)]


class Damaged(Exception):
    """What was read is not what was written."""


def snapshot(driver: Driver, progress: Mapping[str, object]) -> PyTree:
    """In arrays that no later step changes. Orbax takes no empty ones."""
    ledger, is_packed = driver.ledger, len(driver.packs) < len(driver.cohorts)
    is_shared_out = driver.placement.spans_hosts and not is_packed
    arrays: dict[str, jax.Array | np.ndarray] = {}
    record = {f"ledger.{name}": np.array(getattr(ledger, name)) for name in _FIELDS}
    for name, rows in zip(array_names(ledger.history), ledger.history.values(), strict=True):
        record[f"history.{name}"] = rows[: ledger.epoch].copy()
    record["ledger.ends"] = record["ledger.ends"][: ledger.epoch]
    record["ledger.progress"] = np.frombuffer(json.dumps(progress).encode(), np.uint8)
    for name in _DICTS:
        record |= {f"ledger.{name}.{n}": x for n, x in _encoded(getattr(ledger, name)).items()}
    if is_shared_out:
        blocks = {pack.numbers[0]: pack.blocks for pack in driver.packs}
    else:
        blocks = {c: [whole] for c, whole in enumerate(driver.wholes())}
    for c, cohort in enumerate(driver.cohorts):
        for b, block in enumerate(blocks[c]):
            named = _filled(named_arrays(block))
            if not cohort.has_new_frozen_arrays:
                named = {name: x for name, x in named.items() if not name.startswith("frozen.")}
            if is_shared_out:
                named = driver.placement.copied_rows(named)
            named["checksum"] = _on_each_host(named) if is_shared_out else _row_checksums(named)
            arrays |= {f"cohort{c}.block{b}.{name}": array for name, array in named.items()}
            record[f"ledger.cohort{c}.block{b}"] = block.members.copy()
    record = _filled(record)
    return {**arrays, **record, "ledger.checksum": _checksum(record)}


def verify(saved: Saved) -> None:
    record = {name: x for name, x in saved.items() if name.startswith(("ledger.", "history."))}
    if not np.array_equal(record.pop("ledger.checksum", -1), _checksum(record)):
        raise Damaged("the checksum of its history is wrong")
    for block in _under("ledger.", record):
        if block.startswith("cohort"):
            named = _under(f"{block}.", saved)
            checksum = named.pop("checksum", -1)
            if not named or not np.array_equal(checksum, _row_checksums(named)):
                raise Damaged(f"the checksum of {block} is wrong")


def position(saved: Saved) -> tuple[int, int]:
    """The units in its complete epochs, and the batches that the next has had; in format 1 too."""
    epoch, ends = int(saved["ledger.epoch"]), saved.get("ledger.ends")
    return epoch if ends is None or not epoch else int(ends[epoch - 1]), int(saved["ledger.batch"])


def progress_in(saved: Saved) -> dict[str, object]:
    """It is empty in a save of release 0.2."""
    return json.loads(saved["ledger.progress"].tobytes()) if "ledger.progress" in saved else {}


def restore(saved: Saved, driver: Driver) -> None:
    ledger = driver.ledger
    for name in _FIELDS:
        value = saved.get(f"ledger.{name}", np.asarray(getattr(ledger, name)))
        setattr(ledger, name, value.copy() if value.ndim else int(value))
    for plain, name in zip(array_names(ledger.history), list(ledger.history), strict=True):
        ledger.history[name] = saved.get(f"history.{plain}", ledger.history[name])
    for name in _DICTS:
        setattr(ledger, name, _decoded(_under(f"ledger.{name}.", saved)))
    if "ledger.lengths" not in saved:
        ledger.count_from_history()
    by_cohort = []
    for c in range(len(driver.cohorts)):
        names = [name for name in _under("ledger.", saved) if name.startswith(f"cohort{c}.")]
        blocks = [(saved[f"ledger.{name}"], _under(f"{name}.", saved)) for name in names]
        by_cohort.append(joined_rows(blocks))
    load(driver, by_cohort)


def named_arrays(block: Block) -> PyTree:
    """All of a block that a step or a callback may change."""
    named = {"is_frozen": block.state.is_halted}
    for part, arrays in _parts(block).items():
        named |= {saved: arrays[name] for name, saved in saved_names(part, arrays).items()}
    return named


def saved_names(part: str, arrays: Iterable[str]) -> dict[str, str]:
    names = sorted(arrays)
    plain = array_names(names) if part == "hyper" else names  # the rest are plain already
    return {name: f"{part}.{each}" for name, each in zip(names, plain, strict=True)}


def load(driver: Driver, by_cohort: Sequence[Saved]) -> None:
    """Takes each cohort's arrays, with a row for each member, named as `named_arrays` does."""
    wholes = driver.wholes()
    for cohort, whole, named in zip(driver.cohorts, wholes, by_cohort, strict=True):
        for part, arrays in _parts(whole).items():
            for name, saved in saved_names(part, arrays).items():
                arrays[name] = named.get(saved, arrays[name])
        whole.state = whole.state._replace(is_halted=named["is_frozen"])
        cohort.has_new_frozen_arrays = any(name.startswith("frozen.") for name in named)
    driver.load(wholes)


def _parts(block: Block) -> dict[str, PyTree]:
    return {
        "member": block.state.arrays,
        "optimizer": block.state.optimizer,
        "best": block.state.best,
        "frozen": block.constants.arrays,
        "hyper": block.constants.hyper,
    }


def _encoded(arrays: Saved) -> Saved:
    """Each array's bytes under its position, and an index in JSON of names, shapes and dtypes."""
    index = json.dumps([(name, x.shape, str(x.dtype)) for name, x in arrays.items()]).encode()
    contents = {str(i): x.tobytes() for i, x in enumerate(arrays.values())}
    contents |= {"index": index} if arrays else {}
    return {name: np.frombuffer(content, np.uint8) for name, content in contents.items()}


def _decoded(encoded: Saved) -> Saved:
    """The reverse of `_encoded`. The bytes of an empty array may be left out."""
    index = json.loads(encoded["index"].tobytes()) if encoded else []
    return {
        name: np.frombuffer(bytearray(encoded.get(str(i), b"")), jnp.dtype(dtype)).reshape(shape)
        for i, (name, shape, dtype) in enumerate(index)
    }


def _filled(named: PyTree) -> PyTree:
    return {name: array for name, array in named.items() if array.size}


def _under(prefix: str, saved: Saved) -> Saved:
    return {name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)}


def _checksum(named: Saved) -> np.ndarray:
    return _row_checksums({name: array[None] for name, array in named.items()}).reshape(())


def _row_checksums(named: Saved) -> np.ndarray:
    """For each row, one CRC-32 over every array's name, type, shape and bytes."""
    if len(lengths := {array.shape[:1] for array in named.values()}) > 1:
        raise Damaged("its arrays differ in length")
    (length,) = lengths.pop()
    checksums = [0] * length
    for name, array in sorted(named.items()):
        header = f"{name} {array.dtype.name} {array.shape[1:]}".encode()
        rows = np.ascontiguousarray(array).reshape(length, -1).view(np.uint8)
        for i, row in enumerate(rows):
            checksums[i] = zlib.crc32(row.data, zlib.crc32(header, checksums[i]))
    return np.array(checksums, np.uint32)


def _on_each_host(named: Mapping[str, jax.Array]) -> jax.Array:
    """The checksums of the rows, each found where the row is."""
    like = named["is_frozen"]
    shards = {n: {s.device: s.data for s in x.addressable_shards} for n, x in named.items()}
    parts = []
    for device in shards["is_frozen"]:
        checksums = _row_checksums({name: np.asarray(x[device]) for name, x in shards.items()})
        parts.append(jax.device_put(checksums, device))
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, parts)
