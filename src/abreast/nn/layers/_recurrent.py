"""LSTM and GRU: cells for one step, and layers for whole sequences, with the same weights."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import initializers, sigmoid

from abreast.nn.core import Initializer, Scope
from abreast.nn.layers._linear import LECUN_NORMAL, Weighted, along
from abreast.support import checked_count
from abreast.trees import PyTree

# From the carry and one step's projected input, to the new carry and the output.
Step = Callable[[PyTree, jax.Array], tuple[PyTree, jax.Array]]
Cell = Callable[[Scope, jax.Array], tuple[jax.Array, Step]]


class _Recurrent(Weighted):
    width: int
    kernel_init: Initializer = LECUN_NORMAL
    recurrent_init: Initializer = LECUN_NORMAL

    def __post_init__(self) -> None:
        checked_count("width", self.width)

    def _projected(self, scope: Scope, x: jax.Array, gates: int) -> tuple[jax.Array, jax.Array]:
        """The input's share of the gates, for any number of steps, and the recurrent weights."""
        size = gates * self.width
        wx = self._weight(scope, "wx", (x.shape[-1], size), self.kernel_init)
        wh = self._weight(scope, "wh", (self.width, size), self.recurrent_init)
        x, wx, wh, b = self._cast(x, wx, wh, self._weight(scope, "b", (size,), initializers.zeros))
        return x @ wx + along(x, b), wh

    def _lstm(self, scope: Scope, x: jax.Array) -> tuple[jax.Array, Step]:
        projected, wh = self._projected(scope, x, gates=4)

        def step(carry: PyTree, projected: jax.Array) -> tuple[PyTree, jax.Array]:
            h, c = (jnp.asarray(part, wh.dtype) for part in carry)
            write, keep, candidate, read = jnp.split(projected + h @ wh, 4, -1)
            c = sigmoid(keep) * c + sigmoid(write) * jnp.tanh(candidate)
            h = sigmoid(read) * jnp.tanh(c)
            return (h, c), h

        return projected, step

    def _gru(self, scope: Scope, x: jax.Array) -> tuple[jax.Array, Step]:
        projected, wh = self._projected(scope, x, gates=3)
        bias = self._weight(scope, "b_candidate", (self.width,), initializers.zeros)
        bias = bias.astype(wh.dtype)

        def step(h: jax.Array, projected: jax.Array) -> tuple[PyTree, jax.Array]:
            h = jnp.asarray(h, wh.dtype)
            x_reset, x_keep, x_candidate = jnp.split(projected, 3, -1)
            h_reset, h_keep, h_candidate = jnp.split(h @ wh, 3, -1)
            reset, keep = sigmoid(x_reset + h_reset), sigmoid(x_keep + h_keep)
            h_candidate += along(h, bias)
            h = keep * h + (1 - keep) * jnp.tanh(x_candidate + reset * h_candidate)
            return h, h

        return projected, step


class LSTMCell(_Recurrent):
    """One step of an LSTM. Its gates are in the order input, forget, candidate, output.

    Args:
        width: the features of `h` and of `c`.
        kernel_init: makes `wx`; by default, LeCun normal.
        recurrent_init: makes `wh`; by default, LeCun normal.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `(x, (h, c))`, where `x` is `(..., features)`, and `h` and `c` are `(..., width)`.

    Output:
        `(h, (h, c))`, with the new `h` and `c`.

    Weights:
        wx: `(features, 4 * width)`.
        wh: `(width, 4 * width)`.
        b: `(4 * width,)`, at first zeros.
    """

    n_in = n_out = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        projected, step = self._lstm(scope, x[0])
        carry, h = step(x[1], projected)
        return h, carry


class GRUCell(_Recurrent):
    """One step of a GRU. Its gates are in the order reset, update, candidate.

    Args:
        width: the features of `h`.
        kernel_init: makes `wx`; by default, LeCun normal.
        recurrent_init: makes `wh`; by default, LeCun normal.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `(x, h)`, where `x` is `(..., features)` and `h` is `(..., width)`.

    Output:
        The new `h`, twice: as the output, and as the carry.

    Weights:
        wx: `(features, 3 * width)`.
        wh: `(width, 3 * width)`.
        b: `(3 * width,)`, at first zeros.
        b_candidate: `(width,)`, at first zeros. It is added to the candidate's part of `h @ wh`,
            before the reset gate scales that.
    """

    n_in = n_out = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        projected, step = self._gru(scope, x[0])
        carry, h = step(x[1], projected)
        return h, carry


class _Sequence(_Recurrent):
    initial_state: bool = False
    return_state: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_in, self.n_out = 1 + self.initial_state, 1 + self.return_state

    def _unroll(self, scope: Scope, x: PyTree, cell: Cell, start: Callable[..., PyTree]) -> PyTree:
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
    """An LSTM that runs over the time axis of its input, starting from a state of zeros.

    It has the weights of an `LSTMCell`.

    Args:
        width: the features of `h` and of `c`.
        kernel_init: makes `wx`; by default, LeCun normal.
        recurrent_init: makes `wh`; by default, LeCun normal.
        initial_state: whether it also takes the `(h, c)` to start from.
        return_state: whether it also gives the last `(h, c)`.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `x`, of shape `(..., time, features)`. With `initial_state`, `(x, (h, c))`, where `h` and
        `c` are `(..., width)`.

    Output:
        `y`, the `h` of every step: `(..., time, width)`. With `return_state`, `(y, (h, c))`.

    Weights:
        wx: `(features, 4 * width)`.
        wh: `(width, 4 * width)`.
        b: `(4 * width,)`, at first zeros.

    >>> y, (h, c) = LSTM(4, return_state=True).output_signature(jnp.ones((2, 7, 3)))
    >>> y.shape, h.shape
    ((2, 7, 4), (2, 4))
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self._unroll(scope, x, self._lstm, lambda zeros: (zeros, zeros))


class GRU(_Sequence):
    """A GRU that runs over the time axis of its input, starting from a state of zeros.

    It has the weights of a `GRUCell`.

    Args:
        width: the features of `h`.
        kernel_init: makes `wx`; by default, LeCun normal.
        recurrent_init: makes `wh`; by default, LeCun normal.
        initial_state: whether it also takes the `h` to start from.
        return_state: whether it also gives the last `h`.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `x`, of shape `(..., time, features)`. With `initial_state`, `(x, h)`, where `h` is
        `(..., width)`.

    Output:
        `y`, the `h` of every step: `(..., time, width)`. With `return_state`, `(y, h)`.

    Weights:
        wx: `(features, 3 * width)`.
        wh: `(width, 3 * width)`.
        b: `(3 * width,)`, at first zeros.
        b_candidate: `(width,)`, at first zeros. It is added to the candidate's part of `h @ wh`,
            before the reset gate scales that.
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return self._unroll(scope, x, self._gru, lambda zeros: zeros)
