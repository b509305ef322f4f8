"""The one cache of plans and compiled code.

It is keyed on traced programs and never on Python functions, so that a fresh lambda finds its code
and a changed global never does.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TypeVar, TypeVarTuple, cast

import jax
from jax.extend.core import Jaxpr

from abreast.programs._fingerprint import Fingerprint
from abreast.programs._tracing import evaluate, stage
from abreast.trees import PyTree

T = TypeVar("T")
Key = TypeVarTuple("Key")


def cached(make: Callable[[*Key], T], *key: *Key) -> T:
    """`make(*key)`, made only once. `make` must be a function that is defined in a module."""
    return cast(T, _made(make, key))


@functools.lru_cache(maxsize=512)
def _made(make: Callable[..., object], key: tuple[Hashable, ...]) -> object:
    return make(*key)


def clear_caches() -> None:
    """Forgets every plan and compiled program, to free their memory. Later calls compile again.

    A `Run` keeps the programs that it needs to resume, and `jax.clear_caches` clears JAX's own.

    >>> clear_caches()
    """
    _made.cache_clear()


def call_compiled(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`jax.jit(fn)(*args)`, where even a new closure finds the code compiled for an equal trace."""
    staged = stage(fn, *args)
    return staged.rebuild(compiled(staged.program)(*jax.tree.leaves(args), *staged.closed_over))


def compiled(program: Jaxpr) -> Callable[..., list[jax.Array]]:
    return cached(_jitted, _Keyed(Fingerprint(program), program))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    fingerprint: Fingerprint
    program: Jaxpr = dataclasses.field(compare=False)


def _jitted(keyed: _Keyed) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(evaluate, keyed.program))
