"""Deciding that two Python values are interchangeable."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import numpy as np

from abreast.trees._leaves import unwrapped
from abreast.trees._types import ArrayValue

_LARGEST_DIGESTED_ARRAY = 1 << 20
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C
# Their hashable values are equal only if they behave alike. Any other `==` may leave state out.
_VALUE_PACKAGES = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes", *sys.stdlib_module_names})
_CALLBACKS = "callback", "io_callback", "pure_callback"
_SERIAL_NUMBERS = {"flax": ("_id",)}  # attributes that a framework sets apart for every object

# For each native class that we can read, what one of its instances holds besides attributes.
_CONTENTS: dict[type, Callable[[Any], object]] = {
    object: lambda _: None,
    types.SimpleNamespace: lambda _: None,
    tuple: lambda items: list(tuple.__iter__(items)),
    list: lambda items: list(list.__iter__(items)),
    set: frozenset,
    frozenset: frozenset,
    dict: lambda table: list(dict.items(table)),
    types.MappingProxyType: lambda table: list(table.items()),
    collections.OrderedDict: lambda table: list(collections.OrderedDict.items(table)),
    collections.defaultdict: lambda table: (table.default_factory, list(dict.items(table))),
    collections.deque: lambda items: (items.maxlen, list(items)),
    bytearray: bytes,
    slice: lambda part: (part.start, part.stop, part.step),
    functools.partial: lambda call: (call.func, call.args, call.keywords),
    **{scalar: scalar.__repr__ for scalar in (int, float, complex, str, bytes)},
}


_STRICT_COMPARISONS: set[object] = set()
F = TypeVar("F", bound=Callable[..., bool])


def leaves_nothing_out(compare: F) -> F:
    """Marks an `__eq__` of ours as one that `static_key` may rely on."""
    _STRICT_COMPARISONS.add(compare)
    return compare


class Identity:
    """Compares by `is`, and keeps its value alive so that the id is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    @leaves_nothing_out
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


@dataclasses.dataclass(frozen=True)
class Aside:
    """A remark in a pytree's static data. All are equal, so none makes a new kind or program."""

    value: object = dataclasses.field(compare=False)


def static_key(
    value: object,
    special: Callable[[object], Hashable] | None = None,
    _enclosing: tuple[int, ...] = (),
) -> Hashable:
    """A hashable key that is equal for values of the same type and content.

    Stricter than `==` for numbers (1, 1.0 and True differ) and looser for functions, which are
    equal when their code, defaults and closed-over values are. An object with an `==` of its own
    is compared by its whole state instead, and equals only itself if some of that is hidden.
    `special` sees every part but the plain scalars, and may return a key of its own for it.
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
    if cls in (tuple, list):
        return cls, *map(key, cast(Sequence[object], value))
    if cls is dict:
        return cls, *map(key, cast(dict[object, object], value).items())
    if cls in (set, frozenset):
        return cls, frozenset(map(key, cast(Set[object], value)))
    if isinstance(value, np.ma.MaskedArray):
        return cls, key((value.data, value.mask, value.fill_value))
    if isinstance(value, ArrayValue):
        return _array_key(value)
    if type(value) is types.FunctionType:
        if value.__closure__ and _names_a_callback(value.__code__):
            return cls, value  # it may write to a list that merely equals another
        closed_over = [_cell_contents(cell) for cell in value.__closure__ or ()]
        parts = value.__defaults__, value.__kwdefaults__, closed_over, value.__dict__
        return _code_key(value.__code__), Identity(value.__globals__), key(parts)
    if type(value) is types.MethodType:
        return cls, key(value.__func__), key(value.__self__)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return cls, key(value.node_data()), *map(key, value.children())
    if cls.__eq__ is object.__eq__ and not isinstance(value, functools.partial):
        return (cls, value) if cls.__hash__ else Identity(value)
    if cls is Aside or cls.__eq__ in _STRICT_COMPARISONS or _is_plain_value(value):
        return cls, value
    if isinstance(value, Mapping) and package_of(cls) == "flax":  # which reorders them at will
        return cls, frozenset(map(key, value.items()))
    state = whole_state(value)
    return Identity(value) if state is None else (cls, key(state))


def package_of(code: object) -> str:
    """That of a class or a function."""
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_plain_value(value: object) -> bool:
    cls: type = type(value)
    # A container's `==` is only as strict as that of its items.
    is_container = isinstance(value, tuple | frozenset | slice | Mapping | functools.partial)
    if package_of(cls) not in _VALUE_PACKAGES or is_container or dataclasses.is_dataclass(cls):
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True


def whole_state(value: object) -> tuple[object, ...] | None:
    """All that an object holds, or None if native code may hold more."""
    cls: type = type(value)
    read_contents, slots, left_out = _storage_of(cls)
    if read_contents is None:
        return None
    attributes = dict(vars(value)) if cls.__dictoffset__ else {}
    for name, slot in slots:
        with contextlib.suppress(AttributeError):  # it was never set
            attributes[name] = slot.__get__(value)
    names = sorted(attributes.keys() - left_out, key=str)
    return read_contents(value), *names, *(attributes[name] for name in names)


class _Storage(NamedTuple):
    read_contents: Callable[[Any], object] | None
    slots: list[tuple[str, types.MemberDescriptorType]]
    left_out: set[str]


@functools.lru_cache(maxsize=4096)
def _storage_of(cls: type) -> _Storage:
    native = [base for base in cls.__mro__ if _is_native(base)]
    declared = [item for base in cls.__mro__ if base not in native for item in vars(base).items()]
    slots = [(name, v) for name, v in declared if isinstance(v, types.MemberDescriptorType)]
    left_out = {name for base in cls.__mro__ for name in _SERIAL_NUMBERS.get(package_of(base), ())}
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        left_out |= {name for name, v in declared if isinstance(v, functools.cached_property)}
    return _Storage(_CONTENTS.get(native[0]), slots, left_out)


def _is_native(cls: type) -> bool:
    allocates = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return (allocates or bool(cls.__flags__ & _IMMUTABLE_TYPE)) and cls is not Generic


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


@functools.lru_cache(maxsize=1024)
def _names_a_callback(code: types.CodeType) -> bool:
    return any(name in _CALLBACKS for name in _names_in(code))


def _names_in(code: types.CodeType) -> list[str]:
    nested = (c for c in code.co_consts if isinstance(c, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


def named_globals(function: types.FunctionType) -> list[object]:
    """The values of the globals that a function, or one nested in it, may read."""
    names = _names_in(function.__code__)
    return [function.__globals__[name] for name in names if name in function.__globals__]
