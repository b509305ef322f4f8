"""Reversible residual blocks: the backward pass works inputs out from outputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.nn.combinators import as_layer
from abreast.nn.core import Arrays, Layer, Scope
from abreast.nn.many._members import MemberArrays, MemberRunner, layer_kinds, refuse_shared_writes
from abreast.support import checked_count, wide_dtype
from abreast.trees import PyTree


class Reversible(Layer):
    """`n` blocks that each do `a += f(b)` and then `b += g(a)`, on a pair `(a, b)`.

    No activations are stored, so memory does not grow with `n`. Every block has its own weights,
    and dropout is replayed exactly. Inputs are recovered by subtraction, to rounding.
    """

    has_members = True
    n_in = n_out = 2

    f: Any
    g: Any
    n: int = 1

    def __post_init__(self) -> None:
        checked_count("n", self.n)
        self.f, self.g = as_layer("f", self.f), as_layer("g", self.g)

    def _blocks(self, scope: Scope) -> tuple[MemberRunner, Any]:
        runner = MemberRunner(scope, layer_kinds(self, self.n))
        indices = np.arange(2 * self.n, dtype=np.uint32).reshape(self.n, 2).T
        return runner, list(zip(runner.stacked, indices, strict=True))

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner, blocks = self._blocks(scope)

        def step(pair: Any, halves: Any) -> Any:
            (a, b), state = pair, dict[str, Any]()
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

        def pulled_back(arrays: MemberArrays, index: Any, b: Any, cotangent: Any) -> Any:
            def run(own: Arrays, shared: Arrays, b: Any) -> Any:
                member = MemberArrays(arrays.kind, own, arrays.state)
                return runner.run(member, index, b, shared=(shared, runner.shared_state))[0]

            y, pull_back = jax.vjp(run, arrays.weights, runner.shared_weights, b)
            return y, pull_back(cotangent.astype(y.dtype))

        def step(carry: Any, halves: Any) -> Any:
            ((b, total), (of_b, of_total), of_shared), of_own = carry, dict[str, Any]()
            for arrays, index in reversed(halves):
                y, (own, shared, through) = pulled_back(arrays, index, b, of_total)
                b, total, of_b, of_total = total - y, b, of_total, of_b + through
                of_shared, of_own = jax.tree.map(jnp.add, of_shared, shared), {**of_own, **own}
            return ((b, total), (of_b, of_total), of_shared), of_own

        zeros = {
            path: jnp.zeros_like(w, wide_dtype(w.dtype))
            for path, w in runner.shared_weights.items()
        }
        (_, of_x, of_shared), of_own = jax.lax.scan(step, (y, grad, zeros), blocks, reverse=True)
        return of_x, {f"/{path}": gradient for path, gradient in (of_shared | of_own).items()}
