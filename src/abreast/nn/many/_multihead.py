"""Many heads, each of which sees one example."""

import jax
import numpy as np

from abreast.mapping import check_multihead_limits, chunked_multihead_map
from abreast.nn.combinators import LayerLike, as_layer
from abreast.nn.core import Arrays, Layer, Scope
from abreast.nn.many._runner import MemberArrays, MemberRunner, refuse_shared_writes
from abreast.support import checked_count
from abreast.trees import PyTree


class MultiHead(Layer):
    """Runs `num_heads` copies of `head` on each example, and sums their results.

    Args:
        head: a layer, or a list for a `Serial`, on inputs with no batch axis.
        num_heads: the number of copies, each with its own weights.
        num_parallel_heads: the most pairs of an example and a head that are alive at once.
        memory: a budget for scratch, in place of that, as for `ab.chunked_multihead_map`.

    Input:
        As for `head`, with every array of shape `(batch, ...)`.

    Output:
        As for `head`, summed over the heads, with every array of shape `(batch, ...)`.

    Weights:
        Those of `head`, each of shape `(num_heads, ...)`, under its name or else `head`.

    State:
        That of `head`, each array of shape `(batch, num_heads, ...)`, which fixes the batch size.

    >>> from abreast import nn
    >>> x = np.ones((2, 10, 6), np.float32)
    >>> MultiHead(nn.AttentionHead(4), num_heads=3).init(x).weights["head/query"].shape
    (3, 6, 4)
    """

    has_members = True

    head: LayerLike
    num_heads: int
    num_parallel_heads: int | None = None
    memory: int | float | str | None = None

    def __post_init__(self) -> None:
        checked_count("num_heads", self.num_heads)
        check_multihead_limits(self.num_parallel_heads, self.memory)
        self.head = as_layer("head", self.head)
        self.n_in, self.n_out = self.head.n_in, self.head.n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        examples = len(jax.tree.leaves(x)[0])
        runner = MemberRunner(scope, self, self.num_heads, state_axes=(examples,))
        (stacked,) = runner.stacked
        for path, array in stacked.state.items():
            if len(array) != examples:
                raise ValueError(f"{path!r} is kept for {len(array)} examples, not {examples}.")

        def pair(
            weights: Arrays, head: jax.Array, state: Arrays, x: PyTree, row: jax.Array
        ) -> PyTree:
            y, own, shared = runner.run(MemberArrays(0, weights, state), head, x, example=row)
            refuse_shared_writes(shared, "a MultiHead")
            return y, own

        mapped = chunked_multihead_map(
            pair,
            in_has_batch_dim=(False, False, True, True, True),
            in_has_head_dim=(True, True, True, False, False),
            out_has_batch_dim=True,
            out_has_head_dim=(False, True),
            num_parallel_heads=self.num_parallel_heads,
            memory=None if scope.shapes_only else self.memory,
        )
        heads, batch = (np.arange(n, dtype=np.uint32) for n in (self.num_heads, examples))
        y, state = mapped(stacked.weights, heads, stacked.state, x, batch)
        runner.lifted.commit(state)
        return y
