"""Finding the floats in which two values differ, and putting other objects in their places.

A value may be a config's entries, or an optimizer, which keeps its numbers in closures.
"""

import copy
import functools
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from abreast.trees import package_of, static_key

# The position of a part within a value, of a part within that, and so on.
Path = tuple[int, ...]


class _Opened(NamedTuple):
    """Values of one type and one `form` differ only in their `parts`, which `build` takes."""

    form: Hashable
    parts: list[Any]
    build: Callable[[list[Any]], object]


def differing_floats(
    one: object, other: object, _enclosing: tuple[int, ...] = ()
) -> dict[Path, tuple[float, float]] | None:
    """The pairs of floats that differ, or None if anything else may."""
    if one is other:
        return {}
    if type(one) is not type(other) or id(one) in _enclosing:
        return None
    if isinstance(one, float) and isinstance(other, float):
        return {} if one.hex() == other.hex() else {(): (one, other)}
    ours, theirs = _opened(one), _opened(other)
    if ours is None or theirs is None:
        return {} if static_key(one) == static_key(other) else None
    if ours.form != theirs.form or len(ours.parts) != len(theirs.parts):
        return None
    found: dict[Path, tuple[float, float]] = {}
    for i, pair in enumerate(zip(ours.parts, theirs.parts, strict=True)):
        if (inner := differing_floats(*pair, (*_enclosing, id(one)))) is None:
            return None
        found |= {(i, *path): floats for path, floats in inner.items()}
    return found


def replaced(value: object, new: Mapping[Path, object]) -> Any:
    """A copy with other objects at those paths. Parts that hold none of them are not copied."""
    if () in new or not new:
        return new.get((), value)
    opened = _opened(value)
    assert opened is not None
    inner = [{p[1:]: x for p, x in new.items() if p[0] == i} for i in range(len(opened.parts))]
    return opened.build(list(map(replaced, opened.parts, inner)))


def _opened(value: Any) -> _Opened | None:
    cls = type(value)
    if cls in (tuple, list):
        return _Opened(None, list(value), cls)
    if isinstance(value, tuple) and hasattr(cls, "_make"):
        return _Opened(None, list(value), cls._make)
    if cls is dict:
        names = tuple(value)
        return _Opened(names, list(value.values()), lambda new: dict(zip(names, new, strict=True)))
    if cls is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return _Opened(None, parts, lambda new: cls(new[0], *new[1], **new[2]))
    if cls is types.MethodType:
        return _Opened(None, [value.__func__, value.__self__], lambda new: cls(*new))
    if cls is types.FunctionType:
        return _opened_function(value)
    if package_of(cls) == "optax" and hasattr(value, "__dict__"):  # such as `MultiSteps`
        return _Opened(None, [vars(value)], lambda new: _with_attributes(copy.copy(value), *new))
    return None


def _opened_function(fn: types.FunctionType) -> _Opened | None:
    try:
        closed_over = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # one was never assigned
        return None

    def build(parts: list[Any]) -> object:
        attributes, defaults, keyword_defaults, *contents = parts
        triples = zip(fn.__closure__ or (), closed_over, contents, strict=True)
        cells = tuple(cell if old is new else types.CellType(new) for cell, old, new in triples)
        twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, defaults, cells)
        twin.__kwdefaults__ = keyword_defaults
        return _with_attributes(twin, attributes)

    parts = [vars(fn), fn.__defaults__, fn.__kwdefaults__, *closed_over]
    return _Opened((id(fn.__code__), id(fn.__globals__)), parts, build)


def _with_attributes(value: object, attributes: Mapping[str, object]) -> object:
    vars(value).update(attributes)
    return value
