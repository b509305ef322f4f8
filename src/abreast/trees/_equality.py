"""Deciding that two Python values are interchangeable."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from abreast.trees._leaves import unwrapped
from abreast.trees._types import ArrayValue

_LARGEST_DIGESTED_ARRAY = 1 << 20


class Identity:
    """Compares by `is`, and keeps its value alive so that the id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class _Unhashable(Identity):
    """Compares by the value's own `==`, where that gives a plain answer."""

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Unhashable):
            return False
        try:
            return other.value is self.value or (other.value == self.value) is True
        except (TypeError, ValueError):  # it holds arrays, whose truth is ambiguous
            return False


def static_key(
    value: object,
    special: Callable[[object], Hashable] | None = None,
    _enclosing: tuple[int, ...] = (),
) -> Hashable:
    """A hashable key that is equal for values of the same type and content.

    Stricter than `==` for numbers (1, 1.0 and True differ) and looser for functions, which are
    equal when their code, defaults and closed-over values are. `special` sees every part but
    the plain scalars, and may return a key of its own for it.
    """
    cls: Any = type(value)
    if value is None or cls in (str, int, bool, bytes):
        return cls, value
    if cls in (float, complex):
        return cls, repr(value)  # NaN equals NaN, and -0.0 differs from 0.0
    if id(value) in _enclosing:
        return "cycle", _enclosing.index(id(value))
    if special is not None and (own := special(value)) is not None:
        return own
    key = functools.partial(static_key, special=special, _enclosing=(*_enclosing, id(value)))
    if isinstance(value, tuple | list):
        return cls, *map(key, value)
    if isinstance(value, dict):
        return cls, *map(key, value.items())
    if isinstance(value, set | frozenset):
        return cls, frozenset(map(key, value))
    if isinstance(value, ArrayValue):
        return _array_key(value)
    if type(value) is types.FunctionType:
        closed_over = [_cell_contents(cell) for cell in value.__closure__ or ()]
        parts = value.__defaults__, value.__kwdefaults__, closed_over, value.__dict__
        return _code_key(value.__code__), Identity(value.__globals__), key(parts)
    if type(value) is types.MethodType:
        return cls, key(value.__func__), key(value.__self__)
    if isinstance(value, functools.partial):
        return cls, key(value.func), key(value.args), key(value.keywords)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return cls, key(value.node_data()), *map(key, value.children())
    if hasattr(cls, "__dataclass_params__") and cls.__dataclass_params__.eq:
        return cls, *(key(getattr(value, f.name, None)) for f in dataclasses.fields(cls))
    try:
        hash(value)
    except TypeError:
        return cls, _Unhashable(value)
    return cls, value


def _array_key(array: ArrayValue) -> Hashable:
    if isinstance(array, jax.Array):
        unreadable = isinstance(array, jax.core.Tracer) or not array.is_fully_addressable
        if unreadable or array.size > _LARGEST_DIGESTED_ARRAY:
            return Identity(array)
    elif array.dtype == object:
        return Identity(array)
    with jax.core.eval_context():
        digest = hashlib.blake2b(np.asarray(unwrapped(array)).tobytes()).digest()
    is_weak = getattr(array, "weak_type", False)
    return isinstance(array, jax.Array), array.dtype, array.shape, is_weak, digest


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet, so its value is unknown
        return Identity(cell)


@functools.lru_cache(maxsize=1024)
def _code_key(code: types.CodeType) -> Hashable:
    """What the code does, without its name or its place in a file."""
    constants = tuple(
        _code_key(c) if isinstance(c, types.CodeType) else static_key(c) for c in code.co_consts
    )
    arity = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_exceptiontable, arity


def named_globals(function: types.FunctionType) -> list[object]:
    """The values of the globals that a function, or one nested in it, may read."""

    def names(code: types.CodeType) -> list[str]:
        nested = (c for c in code.co_consts if isinstance(c, types.CodeType))
        return [*code.co_names, *(name for inner in nested for name in names(inner))]

    return [function.__globals__[n] for n in names(function.__code__) if n in function.__globals__]
