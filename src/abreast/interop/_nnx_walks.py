"""What `eval`, `nnx.view` and `nnx.reseed` find when they walk into a `Members`.

They change each module and stream that they meet in place. A `Members` holds none, only stacked
arrays and the structure of each kind. So a walk meets stand-ins, which pass for the real class in
`isinstance` and write each change through to the `Members`.
"""

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from flax import nnx
from flax.typing import Key

from abreast.mapping import Members
from abreast.trees import PyTree, Structure, flatten, is_array

T = TypeVar("T")
_Parts = dict[str, Any]


@jax.tree_util.register_static  # NNX walks only into what JAX takes for a pytree
class Inside:
    """The node under which a walk finds the stand-ins of one `Members`.

    NNX also keeps it in each `GraphDef`, so all are equal, and none keeps its `Members` alive.
    """

    def __init__(self, members: Members | None = None) -> None:
        self._members = None if members is None else weakref.ref(members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inside)

    def __hash__(self) -> int:
        return hash(Inside)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Inside, ()

    def __repr__(self) -> str:
        return "the modules and streams of the members"

    def stand_ins(self) -> tuple[list[tuple[Key, object]], None]:
        """One for each module of a kind, and one for each stream of a member, in member order."""
        members = None if self._members is None else self._members()
        if members is None:
            return [], None
        found: list[tuple[Key, object]] = []
        streams: list[_Parts] = []
        for number, kind in enumerate(members._layout.kinds):
            parts = _parts_to_read(kind.structure) if kind.structure.needs_closing else {}
            streams.append({p: x for p, x in parts.items() if isinstance(x, nnx.RngStream)})
            for path in (path for path in parts if path not in streams[-1]):
                found.append((f"kind {number}{path}", _Module(members, number, path)))
        for member, (number, row) in enumerate(members._layout.places if any(streams) else ()):
            for path, stream in streams[number].items():
                key, count = (_row(members, number, row, x) for x in (stream.key, stream.count))
                found.append((f"member {member}{path}", _Stream(key, count)))
        return found, None


def path_text(path: Sequence[Key]) -> str:
    return "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in path)


def _numbered(structure: Structure) -> PyTree:
    """A member that has, in place of each array, that array's number."""
    return structure.build([np.array(number) for number in range(len(structure.slots))])


def _parts(member: PyTree) -> _Parts:
    """Its modules and streams, by path."""
    pairs: Iterator[tuple[Sequence[Key], object]] = nnx.iter_graph(member, graph=True)
    return {path_text(path): x for path, x in pairs if isinstance(x, nnx.Module | nnx.RngStream)}


@functools.lru_cache(maxsize=256)
def _parts_to_read(structure: Structure) -> _Parts:
    """They are kept, since every NNX transform walks its arguments."""
    with jax.core.eval_context():
        return _parts(_numbered(structure))


def _stacked(members: Members, kind: int, numbered: PyTree) -> PyTree:
    """The variable of `members` that a variable of a numbered member stands for."""
    leaves: Any = members._leaves
    return leaves.variables[members._layout.kinds[kind].leaves[int(numbered.get_raw_value())]]


def _refuse(action: str) -> NoReturn:
    raise TypeError(
        f"A walk over an NNX module cannot {action} inside a Members, whose arrays are stacked. "
        "Do that in a function of one member, and apply it with ab.map."
    )


class _Module:
    """Stands for the module at one path in all members of a kind."""

    _members: Members
    _kind: int
    _path: str

    def __init__(self, members: Members, kind: int, path: str) -> None:
        vars(self).update(_members=members, _kind=kind, _path=path)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._parts()[self._path].__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # or `copy` and the like would take it for the module itself
            raise AttributeError(name)
        parts = self._parts()
        value = getattr(parts[self._path], name)
        if name == "set_view":

            @functools.wraps(value)  # NNX reads the signature, to see which keywords to pass
            def set_view(**settings: object) -> None:
                self._change(lambda module: module.set_view(**settings))

            return set_view
        if inspect.isroutine(value):
            return lambda *args, **kwargs: _refuse(f"call `{name}`")
        if isinstance(value, nnx.Variable):
            return _stacked(self._members, self._kind, value)
        if isinstance(value, nnx.Module):
            for path in (path for path, part in parts.items() if part is value):
                return _Module(self._members, self._kind, path)
        if isinstance(value, _Module) or any(map(is_array, jax.tree.leaves(value))):
            _refuse(f"read `{name}`")
        return value

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__"):  # a note that NNX makes for itself, as in `nnx.capture`
            vars(self)[name] = value
        elif getattr(self._parts()[self._path], name, self) is not value:
            self._change(lambda module: setattr(module, name, value))

    def _parts(self) -> _Parts:
        return _parts_to_read(self._members._layout.kinds[self._kind].structure)

    def _change(self, change: Callable[[Any], None]) -> None:
        layout = self._members._layout
        kinds = list(layout.kinds)
        old = kinds[self._kind].structure
        member = _numbered(old)
        before = flatten(member)[1]
        change(_parts(member)[self._path])
        new, after = flatten(member)
        if new.paths != old.paths or list(map(id, after)) != list(map(id, before)):
            _refuse("add, remove or replace arrays")
        if new != old:
            kinds[self._kind] = dataclasses.replace(kinds[self._kind], structure=new)
            self._members._layout = dataclasses.replace(layout, kinds=tuple(kinds))


@dataclasses.dataclass(frozen=True)
class _Row:
    """Stands for one member's part of a stacked variable."""

    variable: PyTree
    index: tuple[int, ...]  # a row for each level of `Members` that stacks it
    original: PyTree  # the member's own variable, whose type and tag filters ask for

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    @property
    def tag(self) -> object:
        return self.original.tag

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.get_raw_value().shape[len(self.index) :])

    def __getitem__(self, index: object) -> PyTree:
        return self.variable.get_raw_value()[self.index][index]

    def set_value(self, value: jax.Array) -> None:
        if value.shape != self.shape:
            _refuse("split a random stream (leave it out with `only`)")
        self.variable.set_value(self.variable.get_raw_value().at[self.index].set(value))


def _row(members: Members, kind: int, row: int, numbered: PyTree) -> _Row:
    inner: tuple[int, ...] = ()
    original = numbered
    if type(numbered) is _Row:  # the members hold a `Members` in turn
        numbered, inner, original = numbered.variable, numbered.index, numbered.original
    is_shared = members._layout.kinds[kind].shared[int(numbered.get_raw_value())]
    return _Row(_stacked(members, kind, numbered), inner if is_shared else (row, *inner), original)


@dataclasses.dataclass(frozen=True)
class _Stream:
    """Stands for one member's random stream."""

    key: _Row
    count: _Row

    @property
    def _pytree__state(self) -> types.SimpleNamespace:
        return types.SimpleNamespace()  # NNX's bridge to Linen notes here that it is initializing

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return nnx.RngStream

    @property
    def tag(self) -> object:
        return self.key.tag

    def __call__(self) -> jax.Array:
        return self._drawing(nnx.RngStream.__call__)

    def fork(self, *, split: int | tuple[int, ...] | None = None) -> nnx.RngStream:
        forked: nnx.RngStream = self._drawing(lambda stream: stream.fork(split=split))
        return forked

    def split(self, k: int | tuple[int, ...]) -> NoReturn:
        _refuse("split a random stream")

    def _drawing(self, draw: Callable[[nnx.RngStream], T]) -> T:
        stream = nnx.RngStream(self.key[...], tag=str(self.tag))
        stream.count.set_value(self.count[...])
        result = draw(stream)
        self.count.set_value(stream.count[...])
        return result


def _never_built(children: object, static: None) -> NoReturn:
    raise TypeError("The stand-ins of a Members are for walking over, and cannot be merged.")


nnx.graphlib.register_pytree_node_type(Inside, Inside.stand_ins, _never_built)
