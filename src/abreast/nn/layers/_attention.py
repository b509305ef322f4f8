"""Attention layers. A query that may see no key attends to nothing, and gives zeros."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import chunked_multihead_map, current_backend
from abreast.nn.core import Scope, unpack
from abreast.nn.layers._attend import Attend, attend_fused
from abreast.nn.layers._linear import LECUN_NORMAL, Dense, Weighted
from abreast.nn.layers._normalization import check_rate
from abreast.support import checked_count, parse_bytes
from abreast.trees import PyTree

_CPU_SCORES, _ACCELERATOR_SCORES = 1 << 20, 1 << 26  # in one step
_BUDGET_BYTES_A_SCORE = 64  # its few float32 copies then take under half of a budget


class _Attending(Weighted):
    _: dataclasses.KW_ONLY
    causal: bool = False
    cross: bool = False
    masked: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_rate("dropout", self.dropout)
        self.n_in = 1 + self.cross + self.masked

    def _inputs(self, packed: PyTree) -> tuple[Any, Any, Any]:
        items = unpack(packed, self.n_in)
        x, context, mask = items[0], items[self.cross], items[-1] if self.masked else None
        if isinstance(x, tuple):
            raise TypeError("To give it a context or a mask, set `cross` or `masked`.")
        if x.ndim < 2 or x.shape[:-2] != context.shape[:-2]:
            raise ValueError("Inputs need the shape (..., tokens, features), with like batch axes.")
        shapes = context.shape[:-1], (*x.shape[:-1], context.shape[-2])
        if mask is not None and (
            mask.shape not in shapes or jnp.issubdtype(mask.dtype, np.inexact)
        ):
            raise ValueError(
                f"The mask must be boolean, True where a key may be seen, with the shape "
                f"{shapes[0]} or {shapes[1]}."
            )
        return x, context, mask if mask is None else jnp.asarray(mask, bool)

    def _dropout_key(self, scope: Scope) -> Any:
        if not (self.dropout and scope.is_training_for("attention's dropout")):
            return None
        key = scope.rng()
        return None if scope.shapes_only else key

    def _attend(self, budget: float = math.inf) -> Attend:
        most = _CPU_SCORES if current_backend() == "cpu" else _ACCELERATOR_SCORES
        return Attend(self.causal, self.dropout, int(min(most, budget / _BUDGET_BYTES_A_SCORE)))


class AttentionHead(_Attending):
    """One head on one example, `(tokens, features)` to the same shape, for use in `MultiHead`.

    Its inputs, and its `causal`, `cross`, `masked` and `dropout`, are as for `Attention`.
    """

    head_size: int

    def forward(self, scope: Scope, x: PyTree) -> Any:
        x, context, mask = self._inputs(x)
        if x.ndim != 2:
            raise ValueError(
                "A head sees one example. Put it in nn.MultiHead, or use nn.Attention."
            )
        width, size = x.shape[-1], self.head_size
        shapes = {"query": (width, size), "output": (size, width)}
        names = "query", "key", "value", "output"
        weights = (
            self._weight(scope, name, shapes.get(name, (context.shape[-1], size)), LECUN_NORMAL)
            for name in names
        )
        x, context, wq, wk, wv, wo = self._cast(x, context, *weights)
        key = self._dropout_key(scope)
        return self._attend()((x @ wq)[None], context @ wk, context @ wv, mask, key)[0] @ wo


class Attention(_Attending):
    """Multi-head attention, from `(..., tokens, features)` to `(..., tokens, width)`.

    It takes `x`; then, with `cross`, the context that keys and values come from; then, with
    `masked`, a boolean mask of shape `(..., keys)` or `(..., queries, keys)`. Queries run in
    blocks, so memory grows linearly with length.

    Args:
        width: the features of the output.
        num_heads: the heads of queries.
        head_size: by default, `width // num_heads`.
        num_kv_heads: fewer heads of keys and values, each serving a group of query heads.
        use_bias: whether the four projections have biases.
        memory: a budget for the layer's scratch, backward pass included, as for `ab.map`.
        causal: whether query `i` sees only the keys up to `i`.
        dropout: the share of attention weights dropped in training.
    """

    width: int
    num_heads: int
    _: dataclasses.KW_ONLY
    head_size: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = False
    memory: int | float | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = checked_count("num_heads", self.num_heads)
        self.groups = heads if self.num_kv_heads is None else self.num_kv_heads
        if heads % checked_count("num_kv_heads", self.groups):
            raise ValueError(f"`num_kv_heads` ({self.groups}) must divide `num_heads` ({heads}).")
        if self.head_size is None and checked_count("width", self.width) % heads:
            raise ValueError(f"`num_heads` ({heads}) must divide `width`, or give `head_size`.")
        size = self.width // heads if self.head_size is None else self.head_size
        self.size = checked_count("head_size", size)
        self.budget = math.inf if self.memory is None else parse_bytes("memory", self.memory)
        self.query, self.key, self.value, self.output = (
            Dense(width, use_bias=False, dtype=self.dtype, weight_dtype=self.weight_dtype)
            for width in (heads * size, self.groups * size, self.groups * size, self.width)
        )

    def forward(self, scope: Scope, x: PyTree) -> Any:
        x, context, mask = self._inputs(x)
        batch = x.shape[:-2]
        x, context, mask = (
            a if a is None else a.reshape(math.prod(batch), *a.shape[len(batch) :])
            for a in (x, context, mask)
        )
        key = self._dropout_key(scope)
        keys = key if key is None else jax.random.split(key, (len(x), self.groups))
        is_free = self.memory is None or scope.shapes_only
        y = (self._projected_whole if is_free else self._head_by_head)(
            scope, x, context, mask, keys
        )
        return self._biased(scope, "output", y).reshape(*batch, *y.shape[1:])

    def _biased(self, scope: Scope, name: str, y: Any) -> Any:
        if not self.use_bias:
            return y
        bias = self._weight(scope, f"{name}_bias", y.shape[-1:], jax.nn.initializers.zeros)
        return y + bias.astype(y.dtype)

    def _projected_whole(self, scope: Scope, x: Any, context: Any, mask: Any, keys: Any) -> Any:
        """The fastest way: four large products, and only the softmax in steps."""

        def project(name: str, source: Any) -> Any:
            # As one matrix, or XLA copies the cotangent to take the weights' gradient.
            y = scope.run(getattr(self, name), jax.lax.collapse(source, 0, 2))
            return y.reshape(*source.shape[:2], y.shape[1])

        q, k, v = (
            self._biased(scope, name, project(name, source))
            for name, source in (("query", x), ("key", context), ("value", context))
        )
        q, k, v = (a.reshape(*a.shape[:2], a.shape[2] // self.size, self.size) for a in (q, k, v))
        y = self._fused(q, k, v, mask) if keys is None else None
        if y is None:
            attend = self._attend()
            q = q.transpose(0, 2, 1, 3).reshape(
                len(q), self.groups, self.num_heads // self.groups, *q.shape[1::2]
            )
            scores = max(1, math.prod(q.shape[2:4]) * k.shape[1])
            flags = True, (True, True, True, False, True), True, True
            mapped = chunked_multihead_map(attend, *flags, max(1, attend.most_scores // scores))
            y = mapped(q, k.swapaxes(1, 2), v.swapaxes(1, 2), mask, keys).transpose(0, 3, 1, 2, 4)
        return project("output", y.reshape(*x.shape[:2], self.num_heads * self.size))

    def _fused(self, q: Any, k: Any, v: Any, mask: Any) -> Any:
        """None where cuDNN's kernel does not apply."""
        is_half = q.dtype == k.dtype and q.dtype in (jnp.bfloat16, jnp.float16)
        if current_backend() == "gpu" and is_half and self.size % 8 == 0 and self.size <= 128:
            with contextlib.suppress(NotImplementedError, RuntimeError):  # an old card or cuDNN
                return attend_fused(q, k, v, mask, self.causal, "cudnn")
        return None

    def _head_by_head(self, scope: Scope, x: Any, context: Any, mask: Any, keys: Any) -> Any:
        """Projections run inside the map too, so that the budget covers them."""

        def matrix(name: str, features: int) -> Any:  # of any linear layer, such as a LoRA
            return scope.run(getattr(self, name), jnp.eye(features, dtype=x.dtype))

        def by_group(name: str, source: Any) -> tuple[Any, Any]:
            w = matrix(name, source.shape[-1])
            bias = self._biased(scope, name, jnp.zeros_like(w[0]))
            return w.reshape(len(w), self.groups, -1).swapaxes(0, 1), bias.reshape(self.groups, -1)

        def pair(x: Any, context: Any, mask: Any, key: Any, projections: Any, wo: Any) -> Any:
            sources = zip((x, *[x if context is None else context] * 2), projections, strict=True)
            q, k, v = (source.astype(w.dtype) @ w + bias for source, (w, bias) in sources)
            y = attend(q.reshape(len(q), -1, self.size).swapaxes(0, 1), k, v, mask, key)
            return y.swapaxes(0, 1).reshape(len(q), -1) @ wo

        attend = self._attend(self.budget)
        projections = by_group("query", x), by_group("key", context), by_group("value", context)
        wo = matrix("output", self.num_heads * self.size).reshape(self.groups, -1, self.width)
        has_batch, has_head = (*[True] * 4, False, False), (*[False] * 3, True, True, True)
        mapped = chunked_multihead_map(pair, has_batch, has_head, True, False, memory=self.memory)
        return mapped(x, context if self.cross else None, mask, keys, projections, wo)
