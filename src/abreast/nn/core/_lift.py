"""`lift`: the one mechanism under every transform."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from abreast.nn.core._context import Context
from abreast.nn.core._frames import Arrays
from abreast.nn.core._scope import Scope, context_of
from abreast.trees import PyTree

ScopeFunction = Callable[..., PyTree]  # it takes a scope first


class Traceable(NamedTuple):
    """All of a context that may be traced."""

    weights: Arrays
    state: Arrays
    key: jax.Array | None
    indices: tuple[ArrayLike, ...]

    @classmethod
    def of(cls, context: Context) -> "Traceable":
        frame = context.frame
        state = {**frame.state, **frame.written}
        return cls(dict(frame.weights), state, frame.key, context.indices)


class Fork:
    """A point in a layer's call, from which functions can run any number of times.

    Each run names its inline layers and counts its draws from there, so JAX may trace it twice. A
    fork holds no tracer, so JAX may also run it after the model has returned.
    """

    def __init__(self, context: Context, read_only: str | None = None) -> None:
        context.check_open()
        frame = context.frame.holding({}, {}, None)
        frame.read_only = frame.read_only or read_only
        frame.is_foreign = context.frame.is_under_raw_transform
        self._start = dataclasses.replace(context, frame=frame, indices=())
        self.catch_up(context)

    def catch_up(self, context: Context) -> None:
        """Moves on past what `context` has drawn and named so far."""
        self._start.frame.draws, self._start.inline = context.frame.draws, context.inline.copy()

    def run(self, fn: Callable[[Scope], PyTree], given: Traceable) -> tuple[PyTree, Context]:
        """The result, and the context as `fn` left it."""
        frame = self._start.frame.holding(given.weights, given.state, given.key)
        inline = self._start.inline.copy()
        inner = dataclasses.replace(self._start, frame=frame, indices=given.indices, inline=inline)
        try:
            return fn(Scope(inner)), inner
        finally:
            inner.is_open = False


class Lifted:
    """A function of a scope, as a pure function of weights, state and key.

    Attributes:
        weights: the scope's weights, by path. Empty while initializing, as is `state`.
        state: the scope's state when it was lifted.
        key: the scope's key, or None.
        changed: the paths of the state that the function has written in any call.
    """

    def __init__(self, outer: Context, fn: ScopeFunction, read_only: str | None) -> None:
        self._outer, self._fn, self._fork = outer, fn, Fork(outer, read_only)
        self.weights, self.state, self.key, _ = Traceable.of(outer)
        self.changed: set[str] = set()
        self._has_run = False

    def __call__(
        self,
        weights: Arrays,
        state: Arrays,
        key: jax.Array | None,
        /,
        *args: PyTree,
        **kwargs: PyTree,
    ) -> tuple[PyTree, Arrays]:
        outer, is_first, self._has_run = self._outer, not self._has_run, True
        if is_first:  # functions that are lifted together take their turns as they first run
            self._fork.catch_up(outer)
        given = Traceable(weights, state, key, outer.indices)
        result, inner = self._fork.run(lambda scope: self._fn(scope, *args, **kwargs), given)
        if is_first:
            outer.inline.update(inner.inline)
        outer.frame.draws = max(outer.frame.draws, inner.frame.draws)
        self.changed.update(inner.frame.written)
        return result, inner.frame.written

    def here(self, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, Arrays]:
        """A call on the scope's own weights, state and key."""
        return self(self.weights, self.state, self.key, *args, **kwargs)

    def step_key(self, step: ArrayLike) -> jax.Array | None:
        """A key for one step or item, whose draws differ from those of every other."""
        return self._outer.step_key(step)

    def commit(self, state: Arrays) -> None:
        """Writes to the scope those entries of `state` that the function changed."""
        self._outer.commit({path: value for path, value in state.items() if path in self.changed})


def lift(scope: Scope, fn: ScopeFunction, *, read_only: str | None = None) -> Lifted:
    """Makes `fn(scope, *args)` pure, so that any JAX transform can take it.

    Args:
        scope: the current scope.
        fn: takes a scope first.
        read_only: if `fn` must not write state, where it runs, for the error ("inside ...").

    Returns:
        A function `lifted(weights, state, key, *args) -> (result, changed_state)`. The scope's
        own are its attributes `weights`, `state` and `key`, which `lifted.here(*args)` passes.
        `lifted.step_key(step)` gives a key for one step of a loop, and `lifted.commit(state)`
        writes changed state back to the scope.

    >>> import jax
    >>> from abreast import nn
    >>> def checkpointed(scope, x):
    ...     lifted = nn.lift(scope, lambda scope, x: scope.run(nn.Dense(2), x))
    ...     y, state = jax.checkpoint(lifted)(lifted.weights, lifted.state, lifted.key, x)
    ...     lifted.commit(state)
    ...     return y
    >>> list(nn.transform(checkpointed).init(jax.numpy.ones(3)).weights)
    ['Dense_0/b', 'Dense_0/w']
    """
    return Lifted(context_of(scope), fn, read_only)
