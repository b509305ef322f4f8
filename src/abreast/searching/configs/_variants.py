"""The user's functions with each config's entries. Configs that differ in floats get one object."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import jax
import optax

from abreast.searching.configs._configs import Config
from abreast.searching.floats import Family, Unlike, families_of
from abreast.training.state import ROW_OF
from abreast.training.trace import OptimizerLike, is_transformation
from abreast.trees import PyTree, describe, positions_of_equals, static_key

T = TypeVar("T")
Function = Callable[..., PyTree]
_MOST_SPLITS = 8  # each starts the tracing again


class Variants(Generic[T]):
    """One of the user's functions, as each config has it.

    Args:
        argument: what it was given as.
        names: those of the entries that it takes.
        value_of: gives what a family compares, from a config's index and those entries.
        wrap: gives the function of a family, which takes its row by the keyword that is given.
        may_share: whether configs with other entries may get one function.
    """

    def __init__(
        self,
        argument: str,
        configs: Sequence[Config],
        names: Collection[str],
        value_of: Callable[[int, Config], object],
        wrap: Callable[[Family, str], T],
        may_share: bool,
    ) -> None:
        entries = _entries(configs, names)
        self._keyword, self._wrap, self._splits = ROW_OF + argument, wrap, 0
        self._alike = {each[0]: each for each in positions_of_equals(map(static_key, entries))}
        firsts, noting = list(self._alike), functools.partial(_noting, configs)
        self._families: list[Family] = []
        for rows in positions_of_equals(_form(entries[i]) if may_share else i for i in firsts):
            ordered = sorted((firsts[row] for row in rows), key=lambda i: _rank(entries[i]))
            values = {i: value_of(i, entries[i]) for i in ordered}
            self._families += families_of(values, noting)

    def functions(self) -> list[T]:
        """By config. The trace stage traces each object once."""
        wrapped = [self._wrap(family, self._keyword) for family in self._families]
        return [wrapped[number] for number, _ in self._places()]

    def rows(self) -> dict[str, list[int]]:
        """The `hyper` that those need, by config."""
        is_shared = len(self._families) < len(self._alike)
        return {self._keyword: [row for _, row in self._places()]} if is_shared else {}

    def split(self, unlike: Unlike) -> None:
        """Parts those configs, if they are a family here."""
        if unlike.family in self._families:
            self._splits += 1
            sides = unlike.sides if self._splits <= _MOST_SPLITS else None
            # What kept all of one family apart, such as a print, will do so in the others.
            self._families = [
                part
                for family in self._families
                for part in (
                    family.parts(sides) if family is unlike.family or not sides else [family]
                )
            ]

    def _places(self) -> list[tuple[int, int]]:
        """For each config, the number of its family and its row there."""
        places = {
            config: (number, row)
            for number, family in enumerate(self._families)
            for row, first in enumerate(family.configs)
            for config in self._alike[first]
        }
        return [places[config] for config in range(len(places))]


def with_entries(
    argument: str, fn: Function, configs: Sequence[Config], names: Collection[str], may_share: bool
) -> Variants[Function]:
    """For a function that runs in a trace, such as a loss."""

    def call(entries: Config, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return fn(*args, **entries | kwargs)

    def wrap(family: Family, keyword: str) -> Function:
        bound = _Bound(fn, **family.values[0])
        bound.run = functools.partial(family.call_first, call)
        if family.varies:
            bound.run = lambda *a, **k: family.call(k.pop(keyword), call, *a, **k)
            row = inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY)
            parameters = [*inspect.signature(bound).parameters.values(), row]
            vars(bound)["__signature__"] = inspect.Signature(sorted(parameters, key=_order))
        return bound

    return Variants(argument, configs, names, lambda _, entries: entries, wrap, may_share)


def optimizers(
    factory: Function, configs: Sequence[Config], names: Collection[str], may_share: bool
) -> Variants[OptimizerLike]:
    """`factory` gets every config's plain values, and the optimizers that it makes are compared."""

    def made(index: int, entries: Config) -> object:
        with _noting(configs, index):
            optimizer = factory(**entries)
        if not is_transformation(optimizer):
            raise TypeError(
                f"`optimizer` must return an optax optimizer, but for config {index} it gives "
                f"{describe(optimizer)}."
            )
        return optax.with_extra_args_support(optimizer)

    def wrap(family: Family, keyword: str) -> OptimizerLike:
        def of_row(**row: jax.Array) -> OptimizerLike:
            call = functools.partial(family.call, row[keyword]) if row else family.call_first
            parts = (functools.partial(call, method) for method in (_init, _update))
            optimizer = optax.GradientTransformationExtraArgs(*parts)
            vars(optimizer)["original"] = family.values[0]
            return optimizer

        row = inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY)
        vars(of_row)["__signature__"] = inspect.Signature([row])
        return of_row if family.varies else of_row()

    return Variants("optimizer", configs, names, made, wrap, may_share)


def bound_to(fn: Function, configs: Sequence[Config], names: Collection[str]) -> list[Function]:
    """For each config, `fn` with its entries of those names. Equal entries give one object."""
    return with_entries("", fn, configs, names, may_share=False).functions()


class _Bound(functools.partial[PyTree]):
    """Has the signature of a function with its entries, and calls `run` in its place."""

    run: Function

    def __call__(self, /, *args: PyTree, **kwargs: object) -> PyTree:
        return self.run(*args, **kwargs)


def _init(optimizer: optax.GradientTransformation, /, weights: PyTree) -> PyTree:
    return optimizer.init(weights)


def _update(optimizer: optax.GradientTransformation, /, *args: PyTree, **extra: PyTree) -> PyTree:
    return optimizer.update(*args, **extra)


def _order(parameter: inspect.Parameter) -> int:
    return parameter.kind


def _entries(configs: Sequence[Config], names: Collection[str]) -> list[Config]:
    return [{name: config[name] for name in names if name in config} for config in configs]


def _rank(entries: Config) -> tuple[int, list[float]]:
    """Checks try a family's first row and its last, and a zero may switch a term off."""
    floats = _floats(entries)
    return -floats.count(0), floats


def _floats(value: object) -> list[float]:
    if isinstance(value, dict | tuple | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in _floats(item)]
    return [value] if isinstance(value, float) else []


def _form(value: object) -> Hashable:
    """Equal for entries that differ only in floats."""
    if type(value) is dict:
        return _form(list(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return float if isinstance(value, float) else static_key(value)


@contextlib.contextmanager
def _noting(configs: Sequence[Config], index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was raised for config {index}: {configs[index]}")
        raise
