"""`save` and `load`: pytrees, models and `Members` as named tensors."""

import collections
import dataclasses
import operator
import re
from collections.abc import Iterable, Sequence
from typing import TypedDict, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from abreast.storage._file import FilePath, Reader, reading, write
from abreast.storage._index import SCALARS
from abreast.trees import (
    ArrayOrShape,
    ArrayValue,
    BaseMembers,
    Kind,
    PathPredicate,
    PyTree,
    Structure,
    as_weak,
    check_predicate,
    flatten,
    from_kinds,
    is_array,
    is_key,
    kinds_of,
    rules_of,
    signature,
    take_rows,
)

_ADVICE = "Load it into a value built as the saved one was, or choose leaves with `only=`."


class _SavedKind(TypedDict):
    """What the index says about one kind of a `Members`."""

    members: Sequence[int]
    arrays: dict[str, str]  # from a path inside the member to the name of its tensor
    shared: list[str]
    scalars: dict[str, object]


class _Selection:
    """The leaves that `only` selects, by their paths under `prefix`."""

    def __init__(self, only: PathPredicate | None, prefix: str = "") -> None:
        check_predicate("only", only)
        self._only, self._prefix = only, prefix
        self._chosen: list[str] = []

    def __call__(self, name: str) -> bool:
        path = self._prefix + re.sub(r"#\d+$", "", name)
        if self._only is not None and not self._only(path):
            return False
        self._chosen.append(path)
        return True

    def under(self, name: str) -> "_Selection":
        inner = _Selection(self._only, re.sub(r"#\d+$", "", name))
        inner._chosen = self._chosen
        return inner

    def check_any(self, argument: str, value: PyTree) -> None:
        if self._only is not None and not self._chosen:
            paths = ", ".join(map(repr, flatten(value)[0].paths[:3]))
            raise ValueError(
                f"`only` selects nothing in `{argument}`, whose paths are like {paths}."
            )


def save(path: FilePath, value: PyTree, *, only: PathPredicate | None = None) -> None:
    """Writes a pytree, a `Model` or a `Members` to one safetensors file.

    The file holds the arrays, and the leaves that are Python numbers or strings; all else comes
    from `like` on loading. Saving is atomic: after a crash, any old file is still whole.

    Args:
        path: a local file, which is replaced if it exists. Missing folders are created.
        value: what to save. Its arrays need values, so call this outside `jit`.
        only: a predicate on a leaf's path, as `jax.tree_util.keystr` prints it. Only the leaves
            that it selects are written.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.safetensors", {"w": np.ones(2), "step": 7})
    ...     load(f"{folder}/run.safetensors", like={"w": np.zeros(2), "step": 0})
    {'step': 7, 'w': array([1., 1.])}
    """
    (structure, leaves), wanted = _flatten(value), _Selection(only)
    arrays: dict[str, ArrayOrShape] = {}
    members: dict[str, list[_SavedKind]] = {}
    for name, leaf in zip(_unique(structure.paths), leaves, strict=True):
        if isinstance(leaf, BaseMembers):
            members[name] = _store(name, leaf, arrays, wanted.under(name))
        elif wanted(name):
            arrays[name or "value"] = leaf
    scalars = _scalars(structure, wanted)
    wanted.check_any("value", value)
    if not arrays and only is None and any(type(x) not in SCALARS for x in structure.statics):
        hint = " Save its `members`." if hasattr(value, "members") else ""
        hint = " Use its own `save`." if hasattr(value, "save") else hint
        raise TypeError(f"`value` is a {type(value).__name__} with no array in it to save.{hint}")
    notes = rules_of(value).notes(value)
    write(path, arrays, {"members": members, "scalars": scalars, "notes": notes})


def load(
    path: FilePath, like: PyTree, member: int | None = None, *, only: PathPredicate | None = None
) -> PyTree:
    """Reads a pytree, a `Model` or a `Members` from a file that `save` wrote, with no pickle.

    Args:
        path: the file.
        like: a value of the same structure; its arrays may be `jax.ShapeDtypeStruct`s.
        member: of a saved `Members`, the one member to read. `like` is then such a member, or
            the whole `Members`.
        only: a predicate on a leaf's path, as for `save`. The leaves that it does not select keep
            the values of `like`, whatever the file has for them.

    Returns:
        A value like `like`, or like its one member, with the file's arrays, numbers and strings.
        An array is NumPy's where `like` has a NumPy array, and otherwise JAX's.
    """
    wanted = _Selection(only)
    with reading(path) as file:
        if member is None:
            loaded = read_tree(file, like, wanted)
        else:
            loaded = _read_member(file, like, member, wanted)
    wanted.check_any("like", like)
    return loaded


def read_tree(file: Reader, like: PyTree, only: PathPredicate | None) -> PyTree:
    """Leaves whose paths `only` does not select keep the values of `like`."""
    (structure, leaves), wanted = _flatten(like), _Selection(only)
    names, saved = _unique(structure.paths), file.index["members"]
    if "" in saved and not isinstance(like, BaseMembers):
        raise ValueError(
            f"{file.path} holds a Members. Give one as `like`, or read one member with `member=`."
        )
    in_members = {n for kinds in saved.values() for kind in kinds for n in kind["arrays"].values()}
    held = [name for name in file.index["arrays"] if name not in in_members]

    def read(name: str, leaf: BaseMembers | ArrayOrShape) -> BaseMembers | ArrayOrShape:
        if isinstance(leaf, BaseMembers):
            return _read_members(file, name, leaf, wanted.under(name))
        stored = name or "value"
        if not wanted(name):
            return leaf
        return _read_array(file, stored if stored in held else None, stored, leaf)

    loaded = list(map(read, names, leaves))
    unread = list(set(held) - {name or "value" for name in names})
    for name in saved.keys() - set(names):
        paths = [path for kind in saved[name] for path in (*kind["arrays"], *kind["scalars"])]
        unread += [name + path for path in paths]
    _check_all_read(file, unread, wanted)
    return _with_scalars(file, structure, file.index["scalars"], wanted).build(loaded)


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


def _scalars(structure: Structure, wanted: PathPredicate) -> dict[str, object]:
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    pairs = zip(paths, structure.statics, strict=True)
    return {path: x for path, x in pairs if type(x) in SCALARS and wanted(path)}


def _with_scalars(
    file: Reader, structure: Structure, saved: dict[str, object], wanted: PathPredicate
) -> Structure:
    needed = _scalars(structure, wanted)
    _check_all_read(file, saved.keys() - needed.keys(), wanted)
    if missing := needed.keys() - saved.keys():
        raise ValueError(f"{file.path} has no number or string at {min(missing)}. {_ADVICE}")
    paths = _unique(map(jax.tree_util.keystr, structure.key_paths))
    pairs = zip(paths, structure.statics, strict=True)
    statics = tuple(saved[path] if path in needed else old for path, old in pairs)
    return dataclasses.replace(structure, statics=statics)


def _store(
    prefix: str, members: BaseMembers, arrays: dict[str, ArrayOrShape], wanted: PathPredicate
) -> list[_SavedKind]:
    """Adds their arrays to `arrays`, and returns the entry of each kind in the index."""
    entries: list[_SavedKind] = []
    first_names: dict[tuple[str, int], str] = {}
    for number, kind in enumerate(kinds_of(members)):
        names, shared, structure = {}, [], kind.structure
        for i, (path, array) in enumerate(zip(_unique(structure.paths), kind.arrays, strict=True)):
            if array is None or not wanted(path):
                continue
            names[path] = f"{prefix}<kind {number}>{path}"
            if kind.shared[i]:
                origin = structure.origins[i], id(array)
                names[path] = first_names.setdefault(origin, f"{prefix}<shared>{path}")
                shared.append(path)
            arrays[names[path]] = array
        scalars = _scalars(structure, wanted)
        entries.append(
            {"members": kind.members, "arrays": names, "shared": shared, "scalars": scalars}
        )
    return entries


def _read_members(file: Reader, name: str, like: BaseMembers, wanted: PathPredicate) -> BaseMembers:
    saved: list[_SavedKind] = file.index["members"].get(name, [])
    if (count := sum(len(entry["members"]) for entry in saved)) != len(like):
        structures = [kind.structure for kind in kinds_of(like)]
        if not any(any(map(wanted, s.paths)) or _scalars(s, wanted) for s in structures):
            return like
        raise ValueError(
            f"{file.path} holds {count or 'no'} members at {name or 'its root'}, but `like` has "
            f"{len(like)}."
        )
    kinds = []
    read_once: dict[tuple[str | None, int], ArrayValue] = {}  # what several kinds share
    for kind in kinds_of(like):
        ours, paths = {m: row for row, m in enumerate(kind.members)}, _unique(kind.structure.paths)
        for entry in saved:
            if not (rows := [row for row, m in enumerate(entry["members"]) if m in ours]):
                continue
            members = tuple(entry["members"][row] for row in rows)
            arrays = []
            for path, array, shared in zip(paths, kind.arrays, kind.shared, strict=True):
                label, stored = f"{name}{path} of member {members[0]}", entry["arrays"].get(path)
                if array is not None and not wanted(path):
                    arrays.append(array if shared else take_rows(array, [ours[m] for m in members]))
                    continue
                if stored and shared != (path in entry["shared"]):
                    where = "`like`" if shared else "the file"
                    raise ValueError(f"{file.path}: {label} is shared only in {where}.")
                if array is not None and shared:
                    if (key := (stored, id(array))) not in read_once:
                        read_once[key] = _read_array(file, stored, label, array)
                    array = read_once[key]
                elif array is not None:
                    array = _read_array(file, stored, label, array, rows)
                arrays.append(array)
            _check_all_read(file, entry["arrays"].keys() - set(paths), wanted)
            structure = _with_scalars(file, kind.structure, entry["scalars"], wanted)
            kinds.append(Kind(structure, members, tuple(arrays), kind.shared))
    return from_kinds(type(like), kinds)


def _read_member(file: Reader, like: PyTree, member: int, wanted: PathPredicate) -> PyTree:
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
        label = f"{path} of member {member}"
        loaded.append(_read_array(file, stored, label, array, rows) if wanted(path) else array)
    _check_all_read(file, entry["arrays"].keys() - set(paths), wanted)
    return _with_scalars(file, structure, entry["scalars"], wanted).build(loaded)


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
        raise ValueError(
            f"{file.path} has nothing at {label}, where shape {wanted} is needed. {_ADVICE}"
        )
    entry = file.index["arrays"][name]
    found = tuple(entry["shape"] if rows is None else entry["shape"][1:])
    same_type = entry["dtype"] == str(like.dtype)
    if not same_type and "key" not in entry and not is_key(like):
        same_type = _as_in_jax(entry["dtype"]) == _as_in_jax(like.dtype)
    if found != wanted or not same_type:
        raise ValueError(
            f"{file.path} has {entry['dtype']} of shape {found} at {label}, where {like.dtype} of "
            f"shape {wanted} is needed. Load it into a value built as the saved one was."
        )
    array = file.read(name, rows if isinstance(rows, int) else None)
    if isinstance(rows, list):
        array = take_rows(array, rows)
    is_numpy = isinstance(like, np.ndarray | np.generic)
    if not is_key(like):
        array = _cast(
            file, label, np.asarray(array), like.dtype if is_numpy else signature(like)[1]
        )
    if is_numpy:
        return np.array(array)
    array = as_weak(jnp.asarray(array)) if signature(like)[2] else array
    if isinstance(like, jax.Array) and like.committed and like.shape == array.shape:
        return cast(jax.Array, jax.device_put(array, like.sharding))
    return cast(jax.Array, jax.device_put(array))


def _as_in_jax(dtype: DTypeLike) -> object:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype).newbyteorder("="))


def _cast(file: Reader, label: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Narrowing may round a float, and must change no other value."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    lost = np.isfinite(narrow) != np.isfinite(array) if dtype.kind in "fc" else narrow != array
    if lost.any():
        raise ValueError(
            f"{file.path} has {array[lost].flat[0]} at {label}, which {dtype} cannot hold. Load it "
            f"into a NumPy array of {array.dtype}, or under jax.enable_x64."
        )
    return narrow


def _check_all_read(file: Reader, unread: Iterable[str], wanted: PathPredicate) -> None:
    if extra := sorted(filter(wanted, unread)):
        more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
        raise ValueError(
            f"{file.path} holds {extra[0]}{more}, for which there is no place. {_ADVICE}"
        )
