"""`lift`: the one mechanism under every transform."""

import dataclasses
from collections.abc import Callable
from typing import Any

from abreast.nn.core._paths import InlineNames
from abreast.nn.core._scope import Arrays, Frame, Scope
from abreast.trees import PyTree


class Lifted:
    """A function of a scope, as a pure function of weights, state and key.

    `lifted(weights, state, key, *args)` returns `(result, changed_state)`. Every call of it names
    its inline layers and counts its draws from one starting point, so JAX may trace it twice.

    Attributes:
        weights: the scope's weights, by path. Empty while initializing, as is `state`.
        state: the scope's state when it was lifted.
        key: the scope's key, or None.
    """

    def __init__(self, scope: Scope, fn: Callable[..., PyTree], read_only: str | None) -> None:
        scope._check_open()
        frame = scope._frame
        self.weights, self.state = dict(frame.weights), {**frame.state, **frame.written}
        self.key = frame.key
        self._scope, self._fn = scope, fn
        self._read_only = frame.read_only or read_only
        self._is_foreign = frame.is_under_raw_transform
        self._start: tuple[InlineNames, int] | None = None
        self._changed: set[str] = set()

    def __call__(
        self, weights: Arrays, state: Arrays, key: Any, /, *args: Any, **kwargs: Any
    ) -> tuple[PyTree, Arrays]:
        outer, is_first = self._scope, self._start is None
        inline, draws = self._pin_start()
        frame = Frame(weights, state, key, draws, self._read_only, self._is_foreign)
        scope = dataclasses.replace(outer, _frame=frame, _inline=inline.copy(), _is_open=True)
        try:
            result = self._fn(scope, *args, **kwargs)
        finally:
            scope._is_open = False
        if is_first:
            outer._inline.update(scope._inline)
        outer._frame.draws = max(outer._frame.draws, frame.draws)
        self._changed.update(frame.written)
        return result, frame.written

    def step_key(self, step: Any) -> Any:
        """A key for one step or item, whose draws differ from those of every other."""
        return self._scope._step_key(self.key, step)

    def commit(self, state: Arrays) -> None:
        """Writes to the scope those entries of `state` that the function changed."""
        if changed := {path: value for path, value in state.items() if path in self._changed}:
            self._scope._check_can("write state")
            self._scope._frame.written.update(changed)

    def _pin_start(self) -> tuple[InlineNames, int]:
        self._start = self._start or (self._scope._inline.copy(), self._scope._frame.draws)
        return self._start

    def _here(self, /, *args: Any, **kwargs: Any) -> tuple[PyTree, Arrays]:
        return self(self.weights, self.state, self.key, *args, **kwargs)


def lift(scope: Scope, fn: Callable[..., PyTree], *, read_only: str | None = None) -> Lifted:
    """Makes `fn(scope, *args)` pure, so that any JAX transform can take it.

    Args:
        scope: the current scope.
        fn: takes a scope first.
        read_only: if `fn` must not write state, where it runs, for the error ("inside ...").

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
    if not isinstance(scope, Scope):
        raise TypeError(f"An nn transform takes the scope first, not a {type(scope).__name__}.")
    return Lifted(scope, fn, read_only)
