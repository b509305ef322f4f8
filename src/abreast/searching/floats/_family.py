"""Families: configs whose entries for a function, or whose optimizers, differ only in floats."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from abreast.programs.packs import looked_up
from abreast.searching.floats._checking import asks_for_types, check_columns
from abreast.searching.floats._column import Call, Unlike, with_arrays
from abreast.searching.floats._differences import Path, differing_floats, replaced
from abreast.trees import PyTree, as_weak, flatten, positions_of_equals

_MOST_TRIED = 16  # of the latest families, so that sorting takes no longer than linear time
_TABLE_ROWS = 1024  # a multiple of this hides the number of configs from the compiler
# Around a call for one config, whose errors should name it.
Noting = Callable[[int], AbstractContextManager[None]]


class Family:
    """One value for each of some configs, of which one trace can take any.

    Attributes:
        configs: their indices, by row.
        values: by row.
    """

    def __init__(
        self,
        values: Mapping[int, Any],
        columns: Mapping[Path, list[float]],
        noting: Noting,
    ) -> None:
        self.configs, self.values, self._columns = list(values), list(values.values()), columns
        self._noting = noting
        self._checked: set[Hashable] = set()
        self._tables: dict[bytes, np.ndarray] = {}

    @property
    def varies(self) -> bool:
        return bool(self._columns)

    def call_first(self, fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """`fn(values[0], *args, **kwargs)`."""
        with self._noting(self.configs[0]):
            return fn(self.values[0], *args, **kwargs)

    def call(
        self, row: jax.Array, fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree
    ) -> PyTree:
        """`fn(values[row], *args, **kwargs)`, for a traced row. It may raise `Unlike`."""

        def with_floats(floats: Sequence[object], args: PyTree, kwargs: PyTree) -> PyTree:
            value = replaced(self.values[0], dict(zip(self._columns, floats, strict=True)))
            return with_arrays(fn(value, *args, **kwargs))

        def alone(config: int, *args: PyTree) -> PyTree:
            with self._noting(config):
                return with_floats(*args)

        def check() -> None:
            if asks_for_types(fn, self.values[0]):
                raise Unlike(self)
            ends = 0, len(self.values) - 1
            plain = {end: functools.partial(alone, self.configs[end]) for end in ends}
            check_columns(self, list(self._columns.values()), with_floats, plain, (args, kwargs))

        flags = (item for item in kwargs.items() if isinstance(item[1], bool))
        if (key := (fn, flatten(args)[0].paths, *kwargs, *flags)) not in self._checked:
            check()
            self._checked.add(key)
        call = Call(self, functools.partial(self._looked_up, row))
        try:
            result = with_floats(list(map(call.column, self._columns.values())), args, kwargs)
        except Exception:
            check()  # which raises the error that a config has alone, if it has one
            raise Unlike(self) from None
        finally:
            call.traced = None
        if call.refusal:
            raise call.refusal
        return result

    def parts(self, sides: Sequence[Hashable] | None) -> Iterator["Family"]:
        """A family for each side, or for each config."""
        for rows in positions_of_equals(range(len(self.values)) if sides is None else sides):
            yield from families_of({self.configs[i]: self.values[i] for i in rows}, self._noting)

    def _looked_up(self, row: jax.Array, values: list[float]) -> jax.Array:
        like = jax.typeof(values[0])
        with np.errstate(over="ignore"):
            table = np.pad(np.array(values, like.dtype), (0, -len(values) % _TABLE_ROWS), "edge")
        number = looked_up(self._tables.setdefault(table.tobytes(), table), row)
        return as_weak(number) if like.weak_type else number


def families_of(values: Mapping[int, object], noting: Noting) -> list[Family]:
    """Sorts the values of those configs. Rows keep their order."""
    found: list[dict[int, dict[Path, tuple[float, float]]]] = []
    for config, value in values.items():
        for family in reversed(found[-_MOST_TRIED:]):
            if (pairs := differing_floats(values[next(iter(family))], value)) is not None:
                family[config] = pairs
                break
        else:
            found.append({config: {}})

    def joined(family: Mapping[int, Mapping[Path, tuple[float, float]]]) -> Family:
        firsts = {path: first for pairs in family.values() for path, (first, _) in pairs.items()}
        columns = {
            path: [pairs[path][1] if path in pairs else first for pairs in family.values()]
            for path, first in sorted(firsts.items())
        }
        return Family({config: values[config] for config in family}, columns, noting)

    return list(map(joined, found))
