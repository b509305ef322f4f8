"""Many blocks in series, traced once."""

import jax
import numpy as np

from abreast.nn.combinators import LayerLike, as_layer
from abreast.nn.core import Arrays, Layer, Scope
from abreast.nn.many._runner import MemberArrays, MemberRunner
from abreast.support import checked_count
from abreast.trees import PyTree


class Repeat(Layer):
    """Runs `n` copies of `block` in series, each with its own weights, but traces only one.

    Args:
        block: a layer, or a list for a `Serial`, whose outputs have the shapes and dtypes of its
            inputs.
        n: the number of copies, each with its own weights, state and draws.
        remat: whether the backward pass recomputes each block, and stores only its input.

    Input:
        As for `block`.

    Output:
        That of the last block.

    Weights:
        Those of `block`, each of shape `(n, ...)`, under its name or else `block`.

    State:
        Stacked as the weights are.

    >>> from abreast import nn
    >>> Repeat(nn.Dense(5), 12).init(np.ones(5, np.float32)).weights["block/w"].shape
    (12, 5, 5)
    """

    has_members = True

    block: LayerLike
    n: int
    remat: bool = False

    def __post_init__(self) -> None:
        checked_count("n", self.n)
        self.block = as_layer("block", self.block)
        self.n_in, self.n_out = self.block.n_in, self.block.n_out
        if self.n_in != self.n_out:
            raise ValueError(
                f"`block` takes {self.n_in} inputs, so it must give as many, not {self.n_out}."
            )

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner = MemberRunner(scope, self, self.n)

        def step(carry: tuple[PyTree, Arrays], block: PyTree) -> PyTree:
            (x, state), (arrays, index) = carry, block
            arrays = MemberArrays(arrays.kind, arrays.weights, state | arrays.state)
            y, own, shared = runner.run(arrays, index, x)
            return (y, {**state, **shared}), own

        body = jax.checkpoint(step, prevent_cse=False) if self.remat else step
        blocks = runner.stacked[0], np.arange(self.n, dtype=np.uint32)
        (y, shared), own = jax.lax.scan(body, (x, runner.shared_state), blocks)
        runner.lifted.commit({**shared, **own})
        return y
