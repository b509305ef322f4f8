"""Reversible residual blocks: the backward pass works inputs out from outputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.nn.combinators import LayerLike, as_layer
from abreast.nn.core import Arrays, Layer, Scope
from abreast.nn.many._runner import MemberArrays, MemberRunner, refuse_shared_writes
from abreast.support import checked_count, wide_dtype
from abreast.trees import PyTree

_Pair = tuple[jax.Array, jax.Array]
_Half = tuple[MemberArrays, ArrayLike]  # `f` or `g`, with the number that its draws come from


class Reversible(Layer):
    """Runs `n` reversible blocks on a pair `(a, b)`. Each does `a += f(b)`, then `b += g(a)`.

    No activations are stored, so memory does not grow with `n`. Every block has its own weights,
    and dropout is replayed exactly. Inputs are recovered by subtraction, to rounding.

    Args:
        f: a layer, or a list for a `Serial`, from an array to one of the same shape.
        g: likewise.
        n: the number of blocks.

    Input:
        `(a, b)`, two arrays of one shape and dtype.

    Output:
        `(a, b)` after the last block.

    Weights:
        Those of `f` and `g`, each of shape `(n, ...)`, under their names or else `f` and `g`.

    State:
        Stacked as the weights are.

    >>> from abreast import nn
    >>> net = Reversible(nn.Dense(5), nn.Dense(5), n=12)
    >>> net.init((jnp.ones(5), jnp.ones(5))).weights["f/w"].shape
    (12, 5, 5)
    """

    has_members = True
    n_in = n_out = 2

    f: LayerLike
    g: LayerLike
    n: int = 1

    def __post_init__(self) -> None:
        checked_count("n", self.n)
        self.f, self.g = as_layer("f", self.f), as_layer("g", self.g)

    def _blocks(self, scope: Scope) -> tuple[MemberRunner, list[_Half]]:
        runner = MemberRunner(scope, self, self.n)
        indices = np.arange(2 * self.n, dtype=np.uint32).reshape(self.n, 2).T
        return runner, list(zip(runner.stacked, indices, strict=True))

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner, blocks = self._blocks(scope)

        def step(pair: _Pair, halves: list[_Half]) -> tuple[_Pair, Arrays]:
            (a, b), state = pair, Arrays()
            for arrays, index in halves:
                y, own, shared = runner.run(arrays, index, b)
                refuse_shared_writes(shared, "a Reversible")
                a, b, state = b, a + y, {**state, **own}
            return (a, b), state

        y, state = jax.lax.scan(step, x, blocks)
        runner.lifted.commit(state)
        return y

    def backward(self, scope: Scope, x: PyTree, y: PyTree, grad: PyTree) -> tuple[PyTree, Arrays]:
        runner, blocks = self._blocks(scope)
        shared_weights = runner.shared_weights

        def run(half: _Half, own: Arrays, shared: Arrays, b: jax.Array) -> PyTree:
            arrays, index = half
            return runner.run(MemberArrays(arrays.kind, shared | own, arrays.state), index, b)[0]

        # `of_b` is the gradient of `b`, and so on. `total` is `a + f(b)`, or `b + g(a)`.
        def step(carry: tuple[_Pair, _Pair, Arrays], halves: list[_Half]) -> PyTree:
            (b, total), (of_b, of_total), of_shared = carry
            of_own: Arrays = {}
            for half in reversed(halves):
                run_half = functools.partial(run, half)
                y, pull_back = jax.vjp(run_half, half[0].weights, shared_weights, b)
                own, shared, through = pull_back(of_total.astype(y.dtype))
                b, total = total - y, b
                of_b, of_total = of_total, of_b + through
                of_shared, of_own = jax.tree.map(jnp.add, of_shared, shared), of_own | own
            return ((b, total), (of_b, of_total), of_shared), of_own

        zeros = {path: jnp.zeros_like(w, wide_dtype(w.dtype)) for path, w in shared_weights.items()}
        (_, of_x, of_shared), of_own = jax.lax.scan(step, (y, grad, zeros), blocks, reverse=True)
        return of_x, {f"/{path}": gradient for path, gradient in (of_shared | of_own).items()}
