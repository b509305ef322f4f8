"""The one cache of plans and compiled code.

It is keyed on traced programs and never on Python functions, so that a fresh lambda finds its code
and a changed global never does.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, TypeVarTuple, cast

import jax
from jax.extend.core import Jaxpr

from abreast.programs._fingerprint import Fingerprint
from abreast.programs._jaxprs import with_own_holders
from abreast.programs._tracing import evaluate, stage
from abreast.trees import PyTree

T = TypeVar("T")
Key = TypeVarTuple("Key")


class _Slot:
    """The place of one key. `content` is what was made, and the programs' fingerprints then."""

    content: tuple[object, tuple[Fingerprint, ...]] | None = None


@functools.lru_cache(maxsize=512)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


def cached(make: Callable[[*Key], T], *key: *Key) -> T:
    """`make(*key)`, made only once. `make` must be a function that is defined in a module."""
    return cached_for([], (make, *key), lambda _: make(*key))


def cached_for(programs: Sequence[Jaxpr], key: Hashable, make: Callable[[list[Jaxpr]], T]) -> T:
    """`make(programs)`, made only once for equal programs. `key` stands for all else it reads."""
    fingerprints = tuple(map(Fingerprint, programs))
    if any(fingerprint.doubt for fingerprint in fingerprints):
        return make(list(programs))
    slot = _slot(key, fingerprints)
    content = slot.content
    if content is None or not all(fingerprint.is_current() for fingerprint in content[1]):
        holders: list[object] = []
        copies = [with_own_holders(program, holders) for program in programs]
        content = slot.content = make(copies), fingerprints
        for holder in holders:  # it lives as long as the user's jitted function
            weakref.finalize(holder, _empty, weakref.ref(slot))
    return cast(T, content[0])


def _empty(reference: weakref.ref[_Slot]) -> None:
    if (slot := reference()) is not None:
        slot.content = None


def clear_caches() -> None:
    """Forgets every plan and compiled program, to free their memory. Later calls compile again.

    A `Run` keeps the programs that it needs to resume, and `jax.clear_caches` clears JAX's own.

    >>> clear_caches()
    """
    _slot.cache_clear()


def call_compiled(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`jax.jit(fn)(*args)`, where even a new closure finds the code compiled for an equal trace."""
    staged = stage(fn, *args)
    return staged.rebuild(compiled(staged.program)(*jax.tree.leaves(args), *staged.closed_over))


def compiled(program: Jaxpr) -> Callable[..., list[jax.Array]]:
    return cached_for([program], compiled, lambda same: jax.jit(functools.partial(evaluate, *same)))
