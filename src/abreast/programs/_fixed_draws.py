"""Refusing a function whose draws from NumPy or Python a trace would fix as constants."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

from abreast.programs._jaxprs import constants_in, equations_under
from abreast.programs._primitives import has_checks
from abreast.programs._tracing import trace
from abreast.support import watching_draws
from abreast.trees import PyTree, can_call_again, flatten, is_array, is_number, static_key

P = ParamSpec("P")
T = TypeVar("T")
_ROUNDS = 8  # of tracing and waiting, in all of which a generator must move only while we trace
_LONG_PAUSE = 0.5  # seconds


def refusing_draws(who: str, fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, for a trace that stands for many calls. It raises if each call would draw anew.

    Only if a generator moved during the call, or `fn` can make one, is `fn` traced again. That
    clears a function that seeds its generator or draws only once, and another thread's draws.

    Args:
        who: the function as the message names it.
        fn: the user's function.
    """

    @functools.wraps(fn, updated=())
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        with watching_draws(fn, args, kwargs) as draws:
            result = fn(*args, **kwargs)
        if draws.are_possible and _draws_anew(fn, (args, kwargs), draws.moved):
            source = draws.moved[0] if draws.moved else "a generator with no fixed seed"
            raise ValueError(
                f"{who} draws from {source}, but is traced once, so that one draw would be used "
                "every time. Draw with jax.random from a key; or, if one draw is meant, make it "
                "outside the function."
            )
        return result

    return checked


def _draws_anew(fn: Callable[..., object], arguments: PyTree, moved: list[str]) -> bool:
    if not can_call_again():
        return bool(moved) and not _move_anyway(moved, (fn, arguments), _LONG_PAUSE)
    first = None
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        with watching_draws(fn, arguments) as during:
            content = _content_of_trace(fn, arguments)
        seconds = time.perf_counter() - start
        if not during.are_possible:
            return False
        if first is None:
            first = content
            continue
        if content != first:
            return True
        # Equal traces prove little, since a draw may only toss a coin.
        if not during.moved or _move_anyway(during.moved, (fn, arguments), 2 * seconds):
            return False
    return True


def _move_anyway(moved: list[str], roots: object, seconds: float) -> bool:
    """Whether those generators move while this thread waits, so that another one draws."""
    with watching_draws(roots) as meanwhile:
        time.sleep(seconds)
    return set(moved) <= set(meanwhile.moved)


def _content_of_trace(fn: Callable[..., object], arguments: PyTree) -> Hashable:
    """The operations and constants of a new trace, on copies of the arguments."""
    structure, arrays = flatten(arguments, lambda leaf: isinstance(leaf, jax.core.Tracer))

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        args, kwargs = structure.build(arrays)
        return flatten(fn(*args, **kwargs), lambda leaf: is_array(leaf) or is_number(leaf))[1]

    program, closed_over = trace(flat, arrays)
    operations = [eqn.primitive for outer in program.eqns for eqn in equations_under(outer)]
    values = constants_in(program, closed_over)
    if has_checks(program):  # older versions of JAX give each trace of a check a new serial number
        values = [x for x in values if x.ndim or x.dtype.kind != "i"]
    return *operations, *map(static_key, values)
