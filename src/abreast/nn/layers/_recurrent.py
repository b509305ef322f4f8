"""LSTM and GRU: cells for one step, and layers for whole sequences, with the same weights."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers, sigmoid

from abreast.nn.core import Initializer, Scope
from abreast.nn.layers._linear import LECUN_NORMAL, Weighted
from abreast.support import checked_count
from abreast.trees import PyTree

Step = Callable[[PyTree, Any], tuple[PyTree, Any]]


class _Recurrent(Weighted):
    width: int
    kernel_init: Initializer = LECUN_NORMAL
    recurrent_init: Initializer = LECUN_NORMAL

    def __post_init__(self) -> None:
        checked_count("width", self.width)

    def _projected(self, scope: Scope, x: Any, gates: int) -> tuple[Any, Any]:
        """The input's share of the gates, for any number of steps, and the recurrent weights."""
        size = gates * self.width
        x, wx, wh, b = self._cast(
            x,
            self._weight(scope, "wx", (x.shape[-1], size), self.kernel_init),
            self._weight(scope, "wh", (self.width, size), self.recurrent_init),
            self._weight(scope, "b", (size,), initializers.zeros),
        )
        return x @ wx + b, wh

    def _lstm(self, scope: Scope, x: Any) -> tuple[Any, Step]:
        projected, wh = self._projected(scope, x, gates=4)

        def step(carry: PyTree, projected: Any) -> tuple[PyTree, Any]:
            h, c = (jnp.asarray(part, wh.dtype) for part in carry)
            write, keep, candidate, read = jnp.split(projected + h @ wh, 4, -1)
            c = sigmoid(keep) * c + sigmoid(write) * jnp.tanh(candidate)
            h = sigmoid(read) * jnp.tanh(c)
            return (h, c), h

        return projected, step

    def _gru(self, scope: Scope, x: Any) -> tuple[Any, Step]:
        projected, wh = self._projected(scope, x, gates=3)
        bias = self._weight(scope, "b_candidate", (self.width,), initializers.zeros).astype(
            wh.dtype
        )

        def step(h: Any, projected: Any) -> tuple[PyTree, Any]:
            h = jnp.asarray(h, wh.dtype)
            of_x, of_h = jnp.split(projected, 3, -1), jnp.split(h @ wh, 3, -1)
            reset, keep = sigmoid(of_x[0] + of_h[0]), sigmoid(of_x[1] + of_h[1])
            h = keep * h + (1 - keep) * jnp.tanh(of_x[2] + reset * (of_h[2] + bias))
            return h, h

        return projected, step


class LSTMCell(_Recurrent):
    """One step, from `(x, (h, c))` to `(h, (h, c))`. Gates are in the order i, f, g, o."""

    n_in = n_out = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        projected, step = self._lstm(scope, x[0])
        return step(x[1], projected)[::-1]


class GRUCell(_Recurrent):
    """One step, from `(x, h)` to `(h, h)`. Gates are in the order reset, update, candidate."""

    n_in = n_out = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        projected, step = self._gru(scope, x[0])
        return step(x[1], projected)[::-1]


class _Sequence(_Recurrent):
    initial_state: bool = False
    return_state: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_in, self.n_out = 1 + self.initial_state, 1 + self.return_state

    def _unroll(self, scope: Scope, x: PyTree, cell: Any, start: Callable[[Any], PyTree]) -> PyTree:
        x, carry = x if self.initial_state else (x, None)
        if x.ndim < 2:
            raise ValueError("The input needs the shape (..., time, features).")
        projected, step = cell(scope, jnp.moveaxis(x, -2, 0))
        if carry is None:
            carry = start(jnp.zeros_like(projected, shape=(*x.shape[:-2], self.width)))
        carry = jax.tree.map(lambda part: jnp.asarray(part, projected.dtype), carry)
        carry, outputs = jax.lax.scan(step, carry, projected)
        outputs = jnp.moveaxis(outputs, 0, -2)
        return (outputs, carry) if self.return_state else outputs


class LSTM(_Sequence):
    """From `(..., time, features)` to `(..., time, width)`, starting from zeros.

    With `initial_state` it takes `(x, (h, c))`; with `return_state` it gives the last `(h, c)`.
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self._unroll(scope, x, self._lstm, lambda zeros: (zeros, zeros))


class GRU(_Sequence):
    """From `(..., time, features)` to `(..., time, width)`, starting from zeros.

    With `initial_state` it takes `(x, h)`; with `return_state` it also gives the last `h`.
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self._unroll(scope, x, self._gru, lambda zeros: zeros)
