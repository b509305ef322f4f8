"""Noticing draws from NumPy's and Python's random generators, which a trace makes only once."""

import contextlib
import dis
import functools
import gc
import itertools
import logging
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_Generator = np.random.RandomState | np.random.Generator | np.random.BitGenerator | random.Random
# These bound the cost of the search, whatever data a function closes over.
_MOST_OBJECTS, _MOST_ITEMS = 2000, 64
_LIBRARIES = sys.stdlib_module_names | {
    *("abreast", "equinox", "flax", "haiku", "jax", "jaxlib", "numpy", "optax", "pandas"),
    *("scipy", "sklearn", "torch"),
}
# Code that has one of these names may draw from a generator that does not exist before the call.
_MAKERS = frozenset(
    {"default_rng", "Generator", "RandomState", "Random", "SystemRandom", "secrets", "urandom"}
)
# Methods that Python or a framework calls, though the user's code does not name them.
_HOOKS = frozenset({"__call__", "__getitem__", "__next__", "forward", "setup"})
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, np.ndarray})


class Draws:
    """What `watching_draws` has seen.

    Attributes:
        moved: the names of the generators whose state changed, by a draw in any thread.
        may_make_generator: whether the code can make its own generator, seeded or not.
    """

    def __init__(self, may_make_generator: bool) -> None:
        self.moved: list[str] = []
        self.may_make_generator = may_make_generator

    @property
    def are_possible(self) -> bool:
        return bool(self.moved) or self.may_make_generator


@contextlib.contextmanager
def watching_draws(*roots: object) -> Iterator[Draws]:
    """Watches the two global generators, and those that the functions and values in `roots` reach.

    The `Draws` is complete once the block has ended.
    """
    search = _Search(roots)
    draws, before = Draws(not _MAKERS.isdisjoint(search.names)), _states(search.generators)
    yield draws
    pairs = zip(before, _states(search.generators), strict=True)
    draws.moved += [name for (name, old), (_, new) in pairs if old != new]


def _states(generators: Iterable[_Generator]) -> list[tuple[str, object]]:
    return [
        ("`np.random`", _comparable(np.random.get_state(legacy=False))),
        ("Python's `random`", random.getstate()),
        *((f"a `{type(generator).__name__}`", _state_of(generator)) for generator in generators),
    ]


def _state_of(generator: _Generator) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _comparable(generator.get_state(legacy=False))
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return _comparable(bits.state), getattr(bits.seed_seq, "n_children_spawned", 0)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


class _Search:
    """Finds generators through closures, defaults, globals, containers and attributes.

    In the user's objects, classes and modules it follows only the attributes that the code names.
    It reads no property, so none of the user's code runs.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.generators: list[_Generator] = []
        self.names: set[str] = set(_HOOKS)
        self._namespaces: list[Mapping[str, object]] = []
        seen: dict[int, object] = {}
        found = list(roots)
        while found and len(seen) < _MOST_OBJECTS:
            new = {id(v): v for v in found if type(v) not in _PLAIN and id(v) not in seen}
            seen |= new
            found = [part for value in new.values() for part in self._parts(value)]
            if not found:  # only now are all the names known
                named = (space[n] for space in self._namespaces for n in self.names & space.keys())
                found = [v for v in named if type(v) not in _PLAIN and id(v) not in seen]

    def _parts(self, value: Any) -> Iterable[object]:
        cls: type = type(value)
        match _sort_of(cls):
            case "function":
                return self._parts_of_function(value)
            case "dict":
                return list(itertools.islice(dict.values(value), _MOST_ITEMS))
            case "sequence":
                return list(value[:_MOST_ITEMS])
            case "library":
                return gc.get_referents(value)[:_MOST_ITEMS]
            case "generator":
                self.generators.append(value)
            case "system":
                self.names.add("SystemRandom")
            case "module" if not _is_library(vars(value).get("__name__")):
                self._namespaces.append(vars(value))
            case "class":
                self._namespaces += (spaces := _users_namespaces(value))
                return [space.get(n) for space in spaces for n in ("__init__", "__post_init__")]
            case "user":
                self._namespaces += _users_namespaces(cls)
                self._namespaces += [vars(value)] if cls.__dictoffset__ else []
                if not cls.__dictoffset__ or issubclass(cls, dict | list | tuple):
                    return [x for x in gc.get_referents(value)[:_MOST_ITEMS] if x is not cls]
        return ()

    def _parts_of_function(self, function: types.FunctionType) -> list[object]:
        parts = gc.get_referents(*function.__closure__ or ())
        if not _is_library(function.__globals__.get("__name__")):
            names, global_names = _names_in(function.__code__)
            self.names |= names
            parts += [function.__defaults__, function.__kwdefaults__]
            parts += map(function.__globals__.get, global_names)
        return parts


@functools.lru_cache(maxsize=4096)
def _sort_of(cls: type) -> str:
    """How the search reads an instance."""
    sorts: dict[str, type | types.UnionType] = {
        "function": types.FunctionType,
        "system": random.SystemRandom,  # which has no state to watch
        "generator": _Generator,
        "module": types.ModuleType,
        "class": type,
        "plain": jax.core.Tracer | jax.Array | np.generic | np.dtype | logging.Logger,
    }
    if sort := next((sort for sort, base in sorts.items() if issubclass(cls, base)), None):
        return sort
    if not _is_library(cls.__module__):
        return "user"
    return "dict" if issubclass(cls, dict) else "sequence" if cls in (list, tuple) else "library"


def _users_namespaces(cls: type) -> list[Mapping[str, object]]:
    return (
        []
        if _is_library(cls.__module__)
        else [vars(base) for base in cls.__mro__ if not _is_library(base.__module__)]
    )


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[set[str], set[str]]:
    """All names that the code, or a function nested in it, looks up; and the globals among them."""
    names = set(code.co_names)
    global_names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            names |= _names_in(nested)[0]
            global_names |= _names_in(nested)[1]
    return names, global_names
