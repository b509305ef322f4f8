"""`Column`: stands for a float in a trace, and has a value for each of several configs.

Python's arithmetic on it is done at once for every config, in 64 bits as it would be alone: in 32,
`1 - 0.9999` is wrong in its fourth digit. Only what reaches JAX becomes a traced number. Whatever
needs one plain value, such as an `if` or a format, gets it if the configs agree.
"""

import dataclasses
import math
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from abreast.trees import static_key

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_OF_ONE_VALUE = bool, int, round, repr, str, format, hash, math.floor, math.ceil, math.trunc


class Unlike(BaseException):
    """Configs that cannot share a trace. No `except Exception` in a user's function stops it.

    Attributes:
        family: whose configs they are.
        sides: equal for those that may still share one; None if none may.
    """

    def __init__(self, family: object, sides: Sequence[Hashable] | None = None) -> None:
        self.family, self.sides = family, sides


@dataclasses.dataclass
class Call:
    """One call of a function with columns.

    Attributes:
        traced: gives the array that stands for those values in the trace.
        columns: all that the call has made.
        refusal: the first that was raised, in case the function has caught it.
    """

    family: object
    traced: Callable[[list[float]], jax.Array] | None
    columns: list["weakref.ref[Column]"] = dataclasses.field(default_factory=list)
    refusal: Unlike | None = None

    def column(self, values: list[Any]) -> Any:
        """For floats that differ; anything else must be the same for all configs."""
        cls = type(values[0])
        are_floats = issubclass(cls, float | np.floating) and set(map(type, values)) == {cls}
        if not are_floats or len(set(map(repr, values[:2]))) == len(set(map(repr, values))) == 1:
            return self.agreed(values)
        column = Column(self, values)
        self.columns.append(weakref.ref(column))
        return column

    def agreed(self, values: list[Any]) -> Any:
        # After the call, a column that was kept, as in a log, acts as its first value.
        if self.traced is not None and len(set(sides := list(map(static_key, values)))) > 1:
            self.refusal = self.refusal or Unlike(self.family, sides)
            raise self.refusal
        return values[0]


@jax.tree_util.register_pytree_node_class
class Column:
    """As a pytree it opens to its array, so that a jitted function takes it as it would a float."""

    __array_ufunc__ = None  # so that NumPy's scalars leave the arithmetic to it

    def __init__(self, call: Call, values: list[float]) -> None:
        self._call, self._values = call, values

    def __jax_array__(self) -> jax.Array:
        if self._call.traced is None:
            raise Unlike(self._call.family)
        return self._call.traced(self._values)

    def tree_flatten(self) -> tuple[list[jax.Array], None]:
        return [self.__jax_array__()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[jax.Array]) -> jax.Array:
        return leaves[0]

    def __neg__(self) -> Any:
        return self._call.column([-value for value in self._values])

    def __pos__(self) -> "Column":
        return self

    def __abs__(self) -> Any:
        return self._call.column(list(map(abs, self._values)))

    def __float__(self) -> float:
        return float(self._call.agreed(self._values))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self._values[0], name):
            raise AttributeError(name)
        return getattr(self._call.agreed(self._values), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes it for a float, as a branch must. JAX would then read its value."""
        is_jax = str(sys._getframe(1).f_globals.get("__name__")).startswith("jax.")
        return Column if is_jax else type(self._values[0])


def with_arrays(result: Any) -> Any:
    """A function's result with an array for each column in its tuples and dicts, as in a report."""
    if type(result) is tuple:
        return tuple(map(with_arrays, result))
    if type(result) is dict:
        return {name: with_arrays(value) for name, value in result.items()}
    return result.__jax_array__() if type(result) is Column else result


def _binary(operation: Callable[[Any, Any], Any]) -> Callable[[Column, Any], Any]:
    def method(self: Column, other: Any) -> Any:
        if type(other) is Column:
            return self._call.column(list(map(operation, self._values, other._values)))
        if isinstance(other, jax.Array):
            return operation(self.__jax_array__(), other)
        return self._call.column([operation(value, other) for value in self._values])

    return method


def _reflected(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda right, left: operation(left, right)


def _of_one_value(fn: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *args: self._call.agreed([fn(value, *args) for value in self._values])


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(Column, f"__{_name}__", _binary(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(Column, f"__r{_name}__", _binary(_reflected(getattr(operator, _name))))
for _fn in _OF_ONE_VALUE:
    setattr(Column, f"__{_fn.__name__}__", _of_one_value(_fn))
