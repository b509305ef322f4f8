"""What a function in a program, such as a derivative rule, could read when JAX traces it later.

None of that is in the jaxpr: not the rule's code, nor its closure, globals and their attributes.
"""

import dis
import functools
import logging
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, Primitive
from jax.extend.linear_util import WrappedFun

from abreast.programs import _jax_versions
from abreast.programs._jaxprs import MOST_BYTES_HELD
from abreast.support import format_bytes
from abreast.trees import ArrayValue, Identity, package_of, static_key, whole_state

T = TypeVar("T")


class Sealed(Generic[T]):
    """A part of a rule of ours that is not read, and equals only itself.

    It may depend on nothing but the program that the rule belongs to.
    """

    def __init__(self, content: T) -> None:
        self.content = content


_MOST_PARTS = 10_000
_NUMERICAL = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes", "scipy"})
_FRAMEWORKS = frozenset({"abreast", "equinox", "flax", "haiku", "optax"})
# Their modules, classes and globals are taken to be constant.
LIBRARIES = _NUMERICAL | _FRAMEWORKS | sys.stdlib_module_names
_CONSTANTS = (
    *(np.dtype, np.ufunc, range, types.EllipsisType, types.NotImplementedType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(Primitive, jax.Ref, jax.core.AbstractValue, jax.numpy.ufunc, jax.P, jax.Device),
    *(jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, logging.Logger),
    Sealed,
    type(jax.enable_x64),  # a setting, which some of JAX's rules change while they run
)
_READ_BY_STATIC_KEY = tuple, list, dict, set, frozenset, types.MethodType


class RuleState:
    """A reading of all that `rule` can reach.

    Args:
        any_shape: whether to leave out the shapes that it would be traced for.

    Attributes:
        key: equal for rules that would trace alike now.
        doubt: why the key proves nothing, if so.
        is_users: whether it reaches code from outside the libraries.
        can_change: whether a later reading may differ.
        programs: the traced ones that it reaches, as that of `lax.custom_root` does the user's.
    """

    def __init__(
        self, rule: object, key_of_jaxpr: Callable[[Any], Hashable], any_shape: bool
    ) -> None:
        self.doubt: str | None = None
        self.is_users = self.can_change = False
        self._key_of_jaxpr, self._any_shape = key_of_jaxpr, any_shape
        self.programs: list[Jaxpr] = []
        self._parts: list[object] = []
        self._numbers: dict[int, int] = {}
        self._names: dict[str, None] = {}  # of the attributes that any user's code reads
        self._visits = self._bytes = 0
        self.key: Hashable = (static_key(rule, self._special), *self._keys_of_parts())

    @property
    def may_be_users(self) -> bool:
        """One that cannot be read to its end may reach a user's code."""
        return self.is_users or self.doubt is not None

    def _special(self, value: object) -> Hashable:
        """Numbers each object, so that it is read once however many others hold it."""
        self._visits += 1
        if self._visits > _MOST_PARTS:
            return self._give_up(f"more than {_MOST_PARTS:,} objects")
        if isinstance(value, ArrayValue):
            return self._note_array(value)
        if type(value) in _READ_BY_STATIC_KEY or isinstance(value, jax.tree_util.PyTreeDef):
            return None
        if _jax_versions.is_jaxpr(value):
            self.programs.append(_jax_versions.opened(value))
            return self._key_of_jaxpr(value)
        if self._any_shape and isinstance(value, jax.core.ShapedArray):
            return value.dtype, value.ndim, value.weak_type
        if _is_constant(value):
            return static_key(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._parts)
            self._parts.append(value)
        return "part", self._numbers[id(value)]

    def _note_array(self, array: ArrayValue) -> Hashable:
        if isinstance(array, jax.core.Tracer):
            return self._give_up("a traced array")
        if array.dtype == object:
            return self._give_up("an array of objects")
        self.can_change |= isinstance(array, np.ndarray)
        self._bytes += array.size * array.dtype.itemsize
        if self._bytes > MOST_BYTES_HELD:
            return self._give_up(f"over {format_bytes(MOST_BYTES_HELD)} of arrays")
        return None

    def _give_up(self, what: str) -> Hashable:
        self.doubt = self.doubt or f"a derivative rule reaches {what}"
        return "unread"

    def _keys_of_parts(self) -> Iterator[Hashable]:
        done, read = 0, set()
        while done < len(self._parts) and self.doubt is None:
            yield self._key_of_part(self._parts[done])
            done += 1
            if done == len(self._parts):  # only now are the names known
                for place, value in self._named_attributes():
                    if place not in read:
                        read.add(place)
                        yield place, static_key(value, self._special)

    def _key_of_part(self, part: Any) -> Hashable:
        if type(part) is types.FunctionType:
            own = static_key(part, lambda value: None if value is part else self._special(value))
            return own, static_key(self._globals_of(part), self._special)
        if isinstance(part, types.ModuleType):
            return Identity(part)
        if isinstance(part, type):
            self.is_users = self.can_change = True
            methods = {n: v for n, v in vars(part).items() if n.startswith("__") and callable(v)}
            return part.__qualname__, static_key((part.__bases__, methods), self._special)
        state = _state_of(part)
        if state is None:
            return self._give_up(f"a {type(part).__name__}, whose state cannot be read")
        return static_key((type(part), state), self._special)

    def _globals_of(self, function: types.FunctionType) -> list[object]:
        if str(function.__globals__.get("__name__")).partition(".")[0] in LIBRARIES:
            return []
        self.is_users = self.can_change = True
        names = _names_in(function.__code__)
        if any(name.endswith("callback") for name in (*names.globals, *names.attributes)):
            self._give_up("a callback")  # which may write to a list that merely equals another
        self._names.update(dict.fromkeys(names.attributes))
        found = [function.__globals__.get(name) for name in names.globals]
        return found + [sys.modules.get(name) for name in names.imports]

    def _named_attributes(self) -> list[tuple[tuple[int, str], object]]:
        """Modules and classes hold too much to read whole."""
        return [
            ((number, name), vars(part)[name])
            for number, part in enumerate(self._parts)
            if isinstance(part, types.ModuleType | type)
            for name in self._names
            if name in vars(part)
        ]


def _is_constant(value: object) -> bool:
    if isinstance(value, type):
        return package_of(value) in LIBRARIES
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in LIBRARIES
    if isinstance(value, types.BuiltinFunctionType):  # unless it is a method of some object
        return isinstance(value.__self__, types.ModuleType | type | None)
    return isinstance(value, _CONSTANTS)


def _state_of(value: Any) -> object:
    if isinstance(value, WrappedFun):
        return _jax_versions.rule_parts(value)
    if isinstance(value, property):
        return (value.fget,)
    state = whole_state(value)
    if state is None and hasattr(value, "__wrapped__"):  # jitted, cached, or a static method
        return (value.__wrapped__,)
    return state


class _Names(NamedTuple):
    globals: list[str]
    attributes: list[str]
    imports: list[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    """What the code, or a function nested in it, looks up by name."""
    names = _Names([], [], [])
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if isinstance(argument, types.CodeType):
            for found, nested in zip(names, _names_in(argument), strict=True):
                found.extend(nested)
        elif operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.append(argument)
        elif operation == "IMPORT_NAME":
            names.imports.append(argument)
        elif isinstance(argument, str) and "FAST" not in operation:  # or a text for `getattr`
            names.attributes.append(argument)
    if "globals" in names.globals:
        names.globals.extend(names.attributes)
    return names
