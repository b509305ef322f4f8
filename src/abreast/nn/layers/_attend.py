"""Softmax attention on plain arrays, a block of queries at a time."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from abreast.mapping import chunked_multihead_map, vmap
from abreast.nn.layers._documents import may_see
from abreast.nn.layers._normalization import drop
from abreast.support import wide_dtype
from abreast.trees import PyTree

# Nonzero where a query may see a key, or None if all may be seen. Integers with no axis of queries
# are document numbers.
Mask = Array | None


@dataclasses.dataclass(frozen=True)
class Attend:
    """Attention for one example and one head of keys and values.

    Attributes:
        causal: whether query `i` sees only the keys up to `i`.
        dropout: the share of attention weights to drop, if there is a key.
        most_scores: how many scores a block of queries may have.
    """

    causal: bool
    dropout: float
    most_scores: int

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Mask,
        key: Array | None,
        example: Array | None = None,
    ) -> Array:
        """`q` is `(heads, queries, size)`, and `k` and `v` are `(size, keys)`.

        `mask` is `(keys,)`, `(queries, keys)` or None. It may also be that of all examples,
        `(examples, queries, keys)`, of which each block reads only its own rows of `example`.
        """
        heads, queries, size = q.shape
        count, keys = heads * queries, k.shape[1]
        q, rows = q.reshape(count, size) * size**-0.5, np.arange(count, dtype=np.uint32)
        # With keys on the last axis, no gradient needs the scores transposed, which can cost three
        # times their product. The barrier keeps XLA from undoing that.
        k, v = jax.lax.optimization_barrier((k, v))

        def block(q: Array, rows: Array | np.ndarray) -> Array:
            allowed, wide = self._allowed(mask, example, rows % queries, keys), wide_dtype(q.dtype)
            scores = jnp.einsum("qd,dk->qk", q, k, preferred_element_type=wide)
            if allowed is not None:
                scores = jnp.where(allowed, scores, -np.inf)
            weights, total = _softmax_as_a_ratio(scores)
            if key is not None:
                weights = jax.vmap(functools.partial(self._drop_row, key))(rows, weights)
            y = jnp.einsum("qk,dk->qd", weights.astype(v.dtype), v, preferred_element_type=wide)
            return (y / total).astype(v.dtype)

        rows_a_block = max(1, self.most_scores // max(1, keys))
        if (blocks := math.ceil(count / rows_a_block)) <= 1:
            return block(q, rows).reshape(heads, queries, -1)
        extra = -count % blocks
        q, rows = jnp.pad(q, ((0, extra), (0, 0))), np.pad(rows, (0, extra))
        y: Array = vmap(block, chunk=1)(q.reshape(blocks, -1, size), rows.reshape(blocks, -1))
        return y.reshape(count + extra, -1)[:count].reshape(heads, queries, -1)

    def all_heads(self, q: Array, k: Array, v: Array, mask: Mask, keys: Array | None) -> Array:
        """On `(examples, tokens, heads, size)`, where `k` and `v` may have fewer heads."""
        (examples, queries, heads, size), groups = q.shape, k.shape[2]
        grouped = q.swapaxes(1, 2).reshape(examples, groups, heads // groups, queries, size)
        pairs = max(1, self.most_scores // max(1, heads // groups * queries * k.shape[1]))
        numbers = example_numbers(mask)
        has_batch = True, True, True, numbers is None, True, True
        has_head = True, True, True, False, True, False
        mapped = chunked_multihead_map(self, has_batch, has_head, True, True, pairs)
        k, v = jnp.moveaxis(k, 1, -1), jnp.moveaxis(v, 1, -1)
        y: Array = mapped(grouped, k, v, mask, keys, numbers)
        return y.transpose(0, 3, 1, 2, 4).reshape(q.shape)

    def _allowed(self, mask: Mask, example: Array | None, positions: ArrayLike, keys: int) -> Mask:
        """Which keys the queries at `positions` may see."""
        if mask is not None and mask.ndim > 1:
            rows = mask[positions] if example is None else mask[example, positions]
            mask = rows.astype(bool)  # casting it whole would copy it whole
        elif mask is not None:
            mask = mask[None] if mask.dtype == bool else may_see(mask[positions], mask)
        if not self.causal:
            return mask
        earlier = jnp.arange(keys)[None] <= jnp.asarray(positions, int)[:, None]
        return earlier if mask is None else earlier & mask

    def _drop_row(self, key: Array, row: ArrayLike, weights: Array) -> Array:
        """Each row has its own key, so that the size of the blocks changes nothing."""
        return drop(jax.random.fold_in(key, row), self.dropout, weights, weights.shape)


def example_numbers(mask: Mask) -> Array | None:
    """The examples' numbers, if each should read the batch's mask in place, and not get its share.

    A share of shape `(queries, keys)` is a copy that can be larger than a budget. A mask that is
    split over a mesh's explicit axes cannot be read by number.
    """
    if mask is None or mask.ndim < 3 or any(jax.typeof(mask).sharding.spec):
        return None
    return jnp.arange(mask.shape[0], dtype=np.int32)


@jax.custom_jvp
def _softmax_as_a_ratio(scores: Array) -> tuple[Array, Array]:
    """`softmax(scores) * total`, and a `total` that counts as a constant.

    Dividing can then wait for the small result, which the backward pass need not recompute.
    """
    # The floors keep a query that sees no key finite: its weights come out as zeros.
    weights = jnp.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    return weights, jnp.maximum(weights.sum(-1, keepdims=True), 1)


@functools.partial(_softmax_as_a_ratio.defjvp, symbolic_zeros=True)
def _softmax_tangents(primals: tuple[Array], tangents: tuple[Array]) -> PyTree:
    weights, total = _softmax_as_a_ratio(*primals)
    moved = weights * tangents[0]
    mean = moved.sum(-1, keepdims=True) / total
    constant = SymbolicZero(jax.typeof(total).to_tangent_aval())
    return (weights, total), (moved - weights * mean, constant)
