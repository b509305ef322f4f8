"""`save` and `load`: pytrees, models and `Members` as named tensors."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.storage._file import FilePath, Reader, reading, write
from abreast.trees import (
    BaseMembers,
    Kind,
    PyTree,
    Structure,
    as_weak,
    flatten,
    from_kinds,
    is_array,
    is_key,
    kinds_of,
    rules_for,
    signature,
    take_rows,
)

_SCALARS = (bool, int, float, str)


def save(path: FilePath, value: PyTree) -> None:
    """Writes a pytree, a `Model` or a `Members` to one safetensors file.

    The file holds the arrays, and the leaves that are Python numbers or strings; all else comes
    from `like` on loading. Saving is atomic: after a crash, any old file is still whole.
    """
    structure, leaves = _flatten(value)
    arrays: dict[str, Any] = {}
    members: dict[str, list[dict[str, Any]]] = {}
    for name, leaf in zip(_unique(structure.paths), leaves, strict=True):
        if isinstance(leaf, BaseMembers):
            members[name] = [_store(name, k, kind, arrays) for k, kind in enumerate(kinds_of(leaf))]
        else:
            arrays[name or "value"] = leaf
    if not arrays and any(type(leaf) not in _SCALARS for leaf in structure.statics):
        raise TypeError(f"`value` is a {type(value).__name__} with no array in it to save.")
    cls: type = type(value)
    notes = rules_for(cls).notes(value)
    write(path, arrays, {"members": members, "scalars": _scalars(structure), "notes": notes})


def load(path: FilePath, like: PyTree, member: int | None = None) -> PyTree:
    """Reads what `save` wrote. Nothing is unpickled, and every path, shape and dtype must match.

    Args:
        path: the file.
        like: a value of the same structure; its arrays may be `jax.ShapeDtypeStruct`s.
        member: of a saved `Members`, the one member to read. `like` is then such a member, or
            the whole `Members`.
    """
    with reading(path) as file:
        return read_tree(file, like) if member is None else _read_member(file, like, member)


def read_tree(file: Reader, like: PyTree, wanted: Callable[[str], bool] = lambda _: True) -> PyTree:
    """Leaves whose paths are not `wanted` keep the values of `like`."""
    structure, leaves = _flatten(like)
    names, saved = _unique(structure.paths), file.index["members"]
    if "" in saved and not isinstance(like, BaseMembers):
        raise ValueError(
            f"{file.path} holds a Members. Give one as `like`, or read one member with `member=`."
        )
    in_members = {n for kinds in saved.values() for kind in kinds for n in kind["arrays"].values()}
    held = [*(name for name in file.index["arrays"] if name not in in_members), *saved]

    def read(name: str, leaf: Any) -> Any:
        if isinstance(leaf, BaseMembers):
            return _read_members(file, name, leaf)
        stored = name or "value"
        return _read_array(file, stored if stored in held else None, stored, leaf)

    loaded = [read(n, x) if wanted(n) else x for n, x in zip(names, leaves, strict=True)]
    _check_all_read(file, filter(wanted, held), {*names, *(name or "value" for name in names)})
    return _with_scalars(structure, file.index["scalars"]).build(loaded)


def _flatten(value: PyTree) -> tuple[Structure, list[Any]]:
    def is_members(node: Any) -> bool:
        return isinstance(node, BaseMembers)

    return flatten(value, lambda leaf: is_array(leaf) or is_members(leaf), is_members)


def _unique(paths: Iterable[str]) -> list[str]:
    """Custom nodes can give two leaves one path; later ones get a number."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for path in paths:
        names.append(f"{path}#{seen[path]}" if seen[path] else path)
        seen[path] += 1
    return names


def _scalars(structure: Structure) -> dict[str, Any]:
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    return {p: x for p, x in zip(paths, structure.statics, strict=True) if type(x) in _SCALARS}


def _with_scalars(structure: Structure, scalars: dict[str, Any]) -> Structure:
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    statics = (
        scalars.get(path, old) if type(old) in _SCALARS else old
        for path, old in zip(paths, structure.statics, strict=True)
    )
    return dataclasses.replace(structure, statics=tuple(statics))


def _store(prefix: str, number: int, kind: Kind, arrays: dict[str, Any]) -> dict[str, Any]:
    """Adds the kind's arrays to `arrays`, and returns its entry in the index."""
    names, shared = {}, []
    paths = _unique(kind.structure.paths)
    for path, array, is_shared in zip(paths, kind.arrays, kind.shared, strict=True):
        if array is not None:
            names[path] = f"{prefix}<{'shared' if is_shared else f'kind {number}'}>{path}"
            arrays[names[path]] = array
            shared += [path] * is_shared
    scalars = _scalars(kind.structure)
    return {"members": kind.members, "arrays": names, "shared": shared, "scalars": scalars}


def _read_members(file: Reader, name: str, like: BaseMembers) -> BaseMembers:
    saved = file.index["members"].get(name, [])
    if (count := sum(len(entry["members"]) for entry in saved)) != len(like):
        raise ValueError(
            f"{file.path} holds {count or 'no'} members at {name or 'its root'}, but `like` has "
            f"{len(like)}."
        )
    kinds = []
    for kind in kinds_of(like):
        ours, paths = set(kind.members), _unique(kind.structure.paths)
        for entry in saved:
            if not (rows := [row for row, m in enumerate(entry["members"]) if m in ours]):
                continue
            members = tuple(entry["members"][row] for row in rows)
            arrays = []
            for path, array, shared in zip(paths, kind.arrays, kind.shared, strict=True):
                label, stored = f"{name}{path} of member {members[0]}", entry["arrays"].get(path)
                if stored and shared != (path in entry["shared"]):
                    where = "`like`" if shared else "the file"
                    raise ValueError(f"{file.path}: {label} is shared only in {where}.")
                if array is not None:
                    array = _read_array(file, stored, label, array, None if shared else rows)
                arrays.append(array)
            _check_all_read(file, entry["arrays"], paths)
            structure = _with_scalars(kind.structure, entry["scalars"])
            kinds.append(Kind(structure, members, tuple(arrays), kind.shared))
    return from_kinds(type(like), kinds)


def _read_member(file: Reader, like: PyTree, member: int) -> PyTree:
    if "" not in file.index["members"]:
        raise ValueError(f"{file.path} does not hold a Members, so leave `member` out.")
    saved = file.index["members"][""]
    count = sum(len(entry["members"]) for entry in saved)
    if not -count <= operator.index(member) < count:
        raise IndexError(f"`member` is {member}, but {file.path} holds {count} members.")
    member %= count
    entry = next(entry for entry in saved if member in entry["members"])
    structure, arrays = flatten(like[member] if isinstance(like, BaseMembers) else like)
    paths, row = _unique(structure.paths), entry["members"].index(member)
    loaded = [
        _read_array(
            file,
            entry["arrays"].get(path),
            f"{path} of member {member}",
            array,
            None if path in entry["shared"] else row,
        )
        for path, array in zip(paths, arrays, strict=True)
    ]
    _check_all_read(file, entry["arrays"], paths)
    return _with_scalars(structure, entry["scalars"]).build(loaded)


def _read_array(
    file: Reader, name: str | None, label: str, like: Any, rows: int | Sequence[int] | None = None
) -> Any:
    """`like` is stacked if `rows` is a list, and is one row if `rows` is a number."""
    wanted = tuple(like.shape[isinstance(rows, list) :])
    if name is None:
        raise ValueError(f"{file.path} has nothing at {label}, where shape {wanted} is needed.")
    entry = file.index["arrays"][name]
    found = tuple(entry["shape"][rows is not None :])
    same_type = entry["dtype"] == str(like.dtype)
    if not same_type and "key" not in entry and not is_key(like):
        same_type = jax.dtypes.canonicalize_dtype(jnp.dtype(entry["dtype"])) == signature(like)[1]
    if found != wanted or not same_type:
        raise ValueError(
            f"{file.path} has {entry['dtype']} of shape {found} at {label}, where {like.dtype} of "
            f"shape {wanted} is needed. Load it into a value built as the saved one was."
        )
    array = file.read(name, rows if isinstance(rows, int) else None)
    if isinstance(rows, list):
        array = take_rows(array, rows)
    if isinstance(like, np.ndarray | np.generic):
        return np.array(array, like.dtype)
    array = as_weak(jnp.asarray(array)) if signature(like)[2] else array
    is_placed = isinstance(like, jax.Array) and like.committed and like.shape == array.shape
    return jax.device_put(array, like.sharding if is_placed else None)


def _check_all_read(file: Reader, held: Iterable[str], read: Iterable[str]) -> None:
    if extra := sorted(set(held) - set(read)):
        more = f" and {len(extra) - 1} more" if extra[1:] else ""
        raise ValueError(
            f"{file.path} holds {extra[0]}{more}, for which there is no place. Load it into a "
            "value built as the saved one was."
        )
