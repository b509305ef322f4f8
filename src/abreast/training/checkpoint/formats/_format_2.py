"""Checkpoint format 2: one Orbax folder a save, with an array for each name.

    ledger.<field>, history.<name>      the host's record, and `ledger.checksum` over both
    ledger.<field>.index, .<n>          a dict in that record; see `_encoded`
    ledger.progress                     JSON about the streams and the schedules so far
    cohort<c>.block<b>.<part>.<name>    a row for each member of a group
    cohort<c>.block<b>.checksum         one a row, so that each host checks in its own rows
    ledger.cohort<c>.block<b>           which member each row is; -1 for padding

Each group is one block, unless several hosts hold unpacked ones. No array is padded, so a run
resumes on any number of devices or hosts, however it is packed. This file knows only plain arrays.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Arrays = dict[str, Any]
_DICTS = "kept", "former_hyper"


class Save(NamedTuple):
    """One save, as plain arrays by name.

    Attributes:
        fields: those of the run's `History`. Each is an array, or a dict of them.
        history: its rows so far.
        groups: for each, its blocks: which member each row is, and arrays such as "member.w".
        progress: JSON about the streams and the schedules. It is empty in saves of release 0.2.
    """

    fields: Arrays
    history: Arrays
    groups: Sequence[Sequence[tuple[np.ndarray, Arrays]]]
    progress: Mapping[str, Any]

    @property
    def position(self) -> tuple[int, int]:
        """The units in its complete epochs, and the batches that the next has had."""
        epoch = int(self.fields["epoch"])
        return int(self.fields["ends"][epoch - 1]) if epoch else 0, int(self.fields["batch"])


class Damaged(Exception):
    """What was read is not what was written."""


def encode(save: Save) -> Arrays:
    """The arrays to write. Orbax takes no empty ones."""
    record = {f"ledger.{name}": x for name, x in save.fields.items() if name not in _DICTS}
    record |= {f"history.{name}": rows for name, rows in save.history.items()}
    record["ledger.progress"] = np.frombuffer(json.dumps(save.progress).encode(), np.uint8)
    for name in _DICTS:
        record |= {f"ledger.{name}.{n}": x for n, x in _encoded(save.fields[name]).items()}
    arrays: Arrays = {}
    for c, blocks in enumerate(save.groups):
        for b, (members, named) in enumerate(blocks):
            named = _filled(named)
            is_on_host = isinstance(named["is_frozen"], np.ndarray)
            named["checksum"] = _row_checksums(named) if is_on_host else _on_each_host(named)
            arrays |= {f"cohort{c}.block{b}.{name}": array for name, array in named.items()}
            record[f"ledger.cohort{c}.block{b}"] = members.copy()
    record = _filled(record)
    return {**arrays, **record, "ledger.checksum": _checksum(record)}


def decode(saved: Arrays) -> Save:
    """The reverse of `encode`. It raises if a checksum is wrong."""
    record = {name: x for name, x in saved.items() if name.startswith(("ledger.", "history."))}
    if not np.array_equal(record.pop("ledger.checksum", -1), _checksum(record)):
        raise Damaged("the checksum of its history is wrong")
    fields, groups = _under("ledger.", record), dict[int, list[tuple[np.ndarray, Arrays]]]()
    by_block: dict[str, Arrays] = {name: {} for name in fields if name.startswith("cohort")}
    for name in saved.keys() - record.keys() - {"ledger.checksum"}:
        group, block, rest = name.split(".", 2)
        by_block[f"{group}.{block}"][rest] = saved[name]
    for block, named in by_block.items():
        checksum = named.pop("checksum", -1)
        if not named or not np.array_equal(checksum, _row_checksums(named)):
            raise Damaged(f"the checksum of {block} is wrong")
        number = int(block.removeprefix("cohort").partition(".")[0])
        groups.setdefault(number, []).append((fields.pop(block), named))
    progress = json.loads(fields.pop("progress").tobytes()) if "progress" in fields else {}
    dicts = {name: _decoded(_under(f"{name}.", fields)) for name in _DICTS}
    fields = {name: x for name, x in fields.items() if "." not in name} | dicts
    return Save(fields, _under("history.", record), [groups[c] for c in sorted(groups)], progress)


def _encoded(arrays: Arrays) -> Arrays:
    """Each array's bytes under its position, and an index in JSON of names, shapes and dtypes."""
    index = json.dumps([(name, x.shape, str(x.dtype)) for name, x in arrays.items()]).encode()
    contents = {str(i): x.tobytes() for i, x in enumerate(arrays.values())}
    contents |= {"index": index} if arrays else {}
    return {name: np.frombuffer(content, np.uint8) for name, content in contents.items()}


def _decoded(encoded: Arrays) -> Arrays:
    """The reverse of `_encoded`. The bytes of an empty array may be left out."""
    index = json.loads(encoded["index"].tobytes()) if encoded else []
    return {
        name: np.frombuffer(bytearray(encoded.get(str(i), b"")), jnp.dtype(dtype)).reshape(shape)
        for i, (name, shape, dtype) in enumerate(index)
    }


def _filled(named: Arrays) -> Arrays:
    return {name: array for name, array in named.items() if array.size}


def _under(prefix: str, saved: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)}


def _checksum(named: Arrays) -> np.ndarray:
    return _row_checksums({name: array[None] for name, array in named.items()}).reshape(())


def _row_checksums(named: Arrays) -> np.ndarray:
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
