"""`save` and `load`: pytrees, models and `Members` as named tensors."""

import collections
import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import TypedDict, cast

import jax
import jax.numpy as jnp
import numpy as np

from abreast.storage._file import FilePath, Reader, reading, write
from abreast.trees import (
    ArrayOrShape,
    ArrayValue,
    BaseMembers,
    Kind,
    PathPredicate,
    PyTree,
    Structure,
    as_weak,
    flatten,
    from_kinds,
    is_array,
    is_key,
    kinds_of,
    rules_of,
    signature,
    take_rows,
)

_SCALARS = (bool, int, float, str)


class _SavedKind(TypedDict):
    """What the index says about one kind of a `Members`."""

    members: Sequence[int]
    arrays: dict[str, str]  # from a path inside the member to the name of its tensor
    shared: list[str]
    scalars: dict[str, object]


def save(path: FilePath, value: PyTree) -> None:
    """Writes a pytree, a `Model` or a `Members` to one safetensors file.

    The file holds the arrays, and the leaves that are Python numbers or strings; all else comes
    from `like` on loading. Saving is atomic: after a crash, any old file is still whole.

    Args:
        path: a local file, which is replaced if it exists. Missing folders are created.
        value: what to save. Its arrays need values, so call this outside `jit`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.safetensors", {"w": np.ones(2), "step": 7})
    ...     load(f"{folder}/run.safetensors", like={"w": np.zeros(2), "step": 0})
    {'step': 7, 'w': array([1., 1.])}
    """
    structure, leaves = _flatten(value)
    arrays: dict[str, ArrayOrShape] = {}
    members: dict[str, list[_SavedKind]] = {}
    for name, leaf in zip(_unique(structure.paths), leaves, strict=True):
        if isinstance(leaf, BaseMembers):
            members[name] = [_store(name, k, kind, arrays) for k, kind in enumerate(kinds_of(leaf))]
        else:
            arrays[name or "value"] = leaf
    if not arrays and any(type(leaf) not in _SCALARS for leaf in structure.statics):
        raise TypeError(f"`value` is a {type(value).__name__} with no array in it to save.")
    notes = rules_of(value).notes(value)
    write(path, arrays, {"members": members, "scalars": _scalars(structure), "notes": notes})


def load(path: FilePath, like: PyTree, member: int | None = None) -> PyTree:
    """Reads what `save` wrote. Nothing is unpickled, and every path, shape and dtype must match.

    Args:
        path: the file.
        like: a value of the same structure; its arrays may be `jax.ShapeDtypeStruct`s.
        member: of a saved `Members`, the one member to read. `like` is then such a member, or
            the whole `Members`.

    Returns:
        A value like `like`, or like its one member, with the file's arrays, numbers and strings.
        An array is NumPy's where `like` has a NumPy array, and otherwise JAX's.
    """
    with reading(path) as file:
        return read_tree(file, like) if member is None else _read_member(file, like, member)


def read_tree(file: Reader, like: PyTree, wanted: PathPredicate = lambda _: True) -> PyTree:
    """Leaves whose paths are not `wanted` keep the values of `like`."""
    structure, leaves = _flatten(like)
    names, saved = _unique(structure.paths), file.index["members"]
    if "" in saved and not isinstance(like, BaseMembers):
        raise ValueError(
            f"{file.path} holds a Members. Give one as `like`, or read one member with `member=`."
        )
    in_members = {n for kinds in saved.values() for kind in kinds for n in kind["arrays"].values()}
    held = [*(name for name in file.index["arrays"] if name not in in_members), *saved]

    def read(name: str, leaf: BaseMembers | ArrayOrShape) -> BaseMembers | ArrayValue:
        if isinstance(leaf, BaseMembers):
            return _read_members(file, name, leaf)
        stored = name or "value"
        return _read_array(file, stored if stored in held else None, stored, leaf)

    loaded = [read(n, x) if wanted(n) else x for n, x in zip(names, leaves, strict=True)]
    _check_all_read(file, filter(wanted, held), {*names, *(name or "value" for name in names)})
    return _with_scalars(structure, file.index["scalars"]).build(loaded)


def _flatten(value: PyTree) -> tuple[Structure, list[BaseMembers | ArrayOrShape]]:
    def is_members(node: object) -> bool:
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


def _scalars(structure: Structure) -> dict[str, object]:
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    return {p: x for p, x in zip(paths, structure.statics, strict=True) if type(x) in _SCALARS}


def _with_scalars(structure: Structure, scalars: dict[str, object]) -> Structure:
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    statics = (
        scalars.get(path, old) if type(old) in _SCALARS else old
        for path, old in zip(paths, structure.statics, strict=True)
    )
    return dataclasses.replace(structure, statics=tuple(statics))


def _store(prefix: str, number: int, kind: Kind, arrays: dict[str, ArrayOrShape]) -> _SavedKind:
    """Adds the kind's arrays to `arrays`, and returns its entry in the index."""
    names, shared = {}, []
    paths = _unique(kind.structure.paths)
    for path, array, is_shared in zip(paths, kind.arrays, kind.shared, strict=True):
        if array is not None:
            owner = "shared" if is_shared else f"kind {number}"
            names[path] = f"{prefix}<{owner}>{path}"
            arrays[names[path]] = array
            if is_shared:
                shared.append(path)
    scalars = _scalars(kind.structure)
    return {"members": kind.members, "arrays": names, "shared": shared, "scalars": scalars}


def _read_members(file: Reader, name: str, like: BaseMembers) -> BaseMembers:
    saved: list[_SavedKind] = file.index["members"].get(name, [])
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
    saved: list[_SavedKind] = file.index["members"][""]
    count = sum(len(entry["members"]) for entry in saved)
    if operator.index(member) not in range(-count, count):
        raise IndexError(f"`member` is {member}, but {file.path} holds {count} members.")
    member %= count
    entry = next(entry for entry in saved if member in entry["members"])
    structure, arrays = flatten(like[member] if isinstance(like, BaseMembers) else like)
    paths, row = _unique(structure.paths), entry["members"].index(member)
    loaded = []
    for path, array in zip(paths, arrays, strict=True):
        stored, rows = entry["arrays"].get(path), None if path in entry["shared"] else row
        loaded.append(_read_array(file, stored, f"{path} of member {member}", array, rows))
    _check_all_read(file, entry["arrays"], paths)
    return _with_scalars(structure, entry["scalars"]).build(loaded)


def _read_array(
    file: Reader,
    name: str | None,
    label: str,
    like: ArrayOrShape,
    rows: int | list[int] | None = None,
) -> ArrayValue:
    """`like` is stacked if `rows` is a list, and is one row if `rows` is a number."""
    wanted = like.shape[1:] if isinstance(rows, list) else like.shape
    if name is None:
        raise ValueError(f"{file.path} has nothing at {label}, where shape {wanted} is needed.")
    entry = file.index["arrays"][name]
    found = tuple(entry["shape"] if rows is None else entry["shape"][1:])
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
    return cast(jax.Array, jax.device_put(array, like.sharding if is_placed else None))


def _check_all_read(file: Reader, held: Iterable[str], read: Iterable[str]) -> None:
    if extra := sorted(set(held) - set(read)):
        more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
        raise ValueError(
            f"{file.path} holds {extra[0]}{more}, for which there is no place. Load it into a "
            "value built as the saved one was."
        )
