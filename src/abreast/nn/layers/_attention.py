"""Attention layers. A query that may see no key attends to nothing, and gives zeros."""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from abreast.mapping import chunked_multihead_map
from abreast.nn.core import Scope, unpack
from abreast.nn.layers._attend import Attend, Mask, example_numbers
from abreast.nn.layers._cache import KVCache, extended, up_to
from abreast.nn.layers._cudnn import attend_by_cudnn, suits_cudnn
from abreast.nn.layers._documents import token_positions
from abreast.nn.layers._linear import LECUN_NORMAL, Dense, Weighted, along
from abreast.nn.layers._lora import LoRA
from abreast.nn.layers._normalization import check_rate, safe_to_batch
from abreast.nn.layers._rotary import Rotary, frequencies, rotated
from abreast.programs import hardware_of
from abreast.support import checked_count, is_symbolic, parse_bytes, widened
from abreast.trees import PyTree

_CPU_SCORES, _ACCELERATOR_SCORES = 1 << 20, 1 << 26  # in one step
_BUDGET_BYTES_A_SCORE = 64  # its few float32 copies then take under half of a budget
_BUDGET_BYTES_A_FEATURE = 48  # likewise, for the inputs and all that is projected from them
_BUDGET_BYTES_A_CAST_WEIGHT = 24  # and for the copies of matrices that are not float32
_FLOAT32 = jnp.dtype("float32")

_Inputs = tuple[Array, Array, Mask]  # x, the context and the mask


class _Attending(Weighted):
    _: dataclasses.KW_ONLY
    causal: bool = False
    cross: bool = False
    masked: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_rate("dropout", self.dropout)
        self.n_in = 1 + self.cross + self.masked

    def _inputs(self, given: Sequence[PyTree], slots: int | None = None) -> _Inputs:
        """`slots` are those of a cache, which a mask then spans in place of the context."""
        x, *rest = given
        context = rest[0] if self.cross else x
        if isinstance(x, tuple):
            raise TypeError("To give it a context or a mask, set `cross` or `masked`.")
        if x.ndim < 2 or x.shape[:-2] != context.shape[:-2]:
            raise ValueError("Inputs need the shape (..., tokens, features), with like batch axes.")
        if not self.masked or (mask := rest[-1]) is None:
            return x, context, None
        keys = context.shape[-2] if slots is None else slots
        shapes = (*x.shape[:-2], keys), (*x.shape[:-1], keys)
        if mask.shape not in shapes or jnp.issubdtype(mask.dtype, jnp.inexact):
            raise ValueError(
                f"The mask must be booleans or integers, nonzero where a key may be seen, with the "
                f"shape {shapes[0]} or {shapes[1]}."
            )
        if mask.shape == shapes[0] and (self.cross or slots):  # it numbers no query's document
            return x, context, jnp.asarray(mask, bool)
        return x, context, jnp.asarray(mask)

    def _dropout_key(self, scope: Scope) -> Array | None:
        if not (self.dropout and scope.is_training_for("attention's dropout")):
            return None
        key = scope.rng()
        return None if scope.shapes_only else safe_to_batch(key)

    def _attend(self, x: Array, budget: float = math.inf) -> Attend:
        most = _CPU_SCORES if hardware_of([x]).is_cpu else _ACCELERATOR_SCORES
        return Attend(self.causal, self.dropout, int(min(most, budget / _BUDGET_BYTES_A_SCORE)))


class AttentionHead(_Attending):
    """One head of attention on a single example, for use in `MultiHead`.

    Args:
        head_size: the features of a query, a key and a value.
        causal: whether query `i` sees only the keys up to `i`.
        cross: whether keys and values come from a second input, the context, and not from `x`.
        masked: whether the last input is a mask.
        dropout: the share of attention weights dropped in training.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `x`, of shape `(tokens, features)`; then, with `cross`, the context,
        `(keys, context_features)`; then, with `masked`, booleans of shape `(keys,)` or
        `(tokens, keys)`, True where a key may be seen. Without `cross`, `x` is the context,
        and integers of shape `(keys,)` are document numbers, as for `Attention`.

    Output:
        `(tokens, features)`.

    Weights:
        query: `(features, head_size)`.
        key, value: `(context_features, head_size)`.
        output: `(head_size, features)`.
    """

    head_size: int

    def forward(self, scope: Scope, x: PyTree) -> Array:
        x, context, mask = self._inputs(unpack(x, self.n_in))
        if x.ndim != 2:
            raise ValueError(
                "A head sees one example. Put it in nn.MultiHead, or use nn.Attention."
            )
        of_x, of_context = (x.shape[-1], self.head_size), (context.shape[-1], self.head_size)
        shapes = {"query": of_x, "key": of_context, "value": of_context, "output": of_x[::-1]}
        weights = [self._weight(scope, name, shape, LECUN_NORMAL) for name, shape in shapes.items()]
        x, context, wq, wk, wv, wo = self._cast(x, context, *weights)
        key = self._dropout_key(scope)
        q, k, v = x @ wq, context @ wk, context @ wv
        return self._attend(x)(q[None], k.T, v.T, mask, key)[0] @ wo


class Attention(_Attending):
    """Multi-head attention, from `(..., tokens, features)` to `(..., tokens, width)`.

    Queries run in blocks, so memory grows linearly with length.

    Args:
        width: the features of the output.
        num_heads: the heads of queries.
        causal: whether query `i` sees only the keys up to `i`.
        cross: whether keys and values come from a second input, the context, and not from `x`.
        masked: whether a mask comes after those.
        cached: whether positions and a `KVCache` come last, and the cache is a second output.
        dropout: the share of attention weights dropped in training.
        head_size: by default, `width // num_heads`.
        num_kv_heads: fewer heads of keys and values, each serving a group of query heads. It must
            divide `num_heads`, which is its default.
        use_bias: whether the four projections have biases.
        output_bias: whether the last of them has one, if that differs from `use_bias`.
        qk_norm: the epsilon of an RMS norm over each head's query and key, before `rotary`.
        rotary: turns queries and keys by their positions, which by default count from 0 along `x`
            and the context. A base, such as 10000.0, or `head_size / 2` frequencies. Feature `i`
            of a head pairs with feature `i + head_size / 2`.
        memory: a budget for the layer's scratch, backward pass included, as for `ab.map`. Inputs
            that are small beside it run whole, by an estimate that the compiler does not check.
        dtype: to compute in; by default, what the input and the weights promote to.
        weight_dtype: in which the weights are stored.

    Input:
        `x`, of shape `(..., tokens, features)`; then, with `cross`, the context,
        `(..., keys, context_features)`; then, with `masked`, booleans of shape `(..., keys)` or
        `(..., tokens, keys)`, True where a key may be seen. Without `cross`, `x` is the context,
        and integers of shape `(..., keys)` are document numbers: 0 is padding, a token sees only
        those with its own number, and each document's rotary positions count from 0.

        With `cached`, then come the positions, integers of shape `(..., tokens)`, and the cache.
        Either may be None. With a cache, `x` has one batch axis, and the keys are the cache's
        slots: each token is written to the slot of its position, and sees the slots up to that
        one. A negative position is not written, and one past the last slot gives NaN.

    Output:
        `(..., tokens, width)`. A query that may see no key gives zeros, plus any `output_bias`.
        With `cached`, then the new cache.

    Weights:
        query/w: `(features, num_heads * head_size)`.
        key/w, value/w: `(context_features, num_kv_heads * head_size)`.
        output/w: `(num_heads * head_size, width)`.
        query_bias, key_bias, value_bias, output_bias: with `use_bias`, one number for each column
            of that `w`.
        query_norm_scale, key_norm_scale: with `qk_norm`, `(head_size,)`.

    >>> x, mask = jnp.ones((2, 10, 6)), jnp.ones((2, 10), bool)
    >>> Attention(8, num_heads=2, masked=True).output_signature((x, mask)).shape
    (2, 10, 8)
    """

    width: int
    num_heads: int
    _: dataclasses.KW_ONLY
    head_size: int | None = None
    num_kv_heads: int | None = None
    use_bias: bool = False
    rotary: Rotary | None = None
    memory: int | float | str | None = None
    cached: bool | None = None
    output_bias: bool | None = None
    qk_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cached:
            if self.cross or not self.causal:
                raise ValueError("`cached` is for a decoder, with `causal` and without `cross`.")
            self.n_in, self.n_out = self.n_in + 2, 2
        heads = checked_count("num_heads", self.num_heads)
        self.groups = heads if self.num_kv_heads is None else self.num_kv_heads
        if heads % checked_count("num_kv_heads", self.groups):
            raise ValueError(f"`num_kv_heads` ({self.groups}) must divide `num_heads` ({heads}).")
        if self.head_size is None and checked_count("width", self.width) % heads:
            raise ValueError(f"`num_heads` ({heads}) must divide `width`, or give `head_size`.")
        size = self.width // heads if self.head_size is None else self.head_size
        self.size = checked_count("head_size", size)
        if self.rotary is not None:
            steps = frequencies(self.rotary, size)
            self.rotary = tuple(steps.tolist()) if np.ndim(self.rotary) else self.rotary
        self.budget = math.inf if self.memory is None else parse_bytes("memory", self.memory)
        self.query, self.key, self.value, self.output = (
            Dense(width, use_bias=False, dtype=self.dtype, weight_dtype=self.weight_dtype)
            for width in (heads * size, self.groups * size, self.groups * size, self.width)
        )

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        *given, positions, cache = x if self.cached else (*unpack(x, self.n_in), None, None)
        x, context, mask = self._inputs(given, None if cache is None else cache.slots)
        batch, positions = x.shape[:-2], _checked_positions(positions, x, cache)
        inputs, positions = jax.tree.map(
            lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]),
            ((x, context, mask), positions),
        )
        key = self._dropout_key(scope)
        keys = None if key is None else jax.random.split(key, (math.prod(batch), self.groups))
        if cache is None and self._goes_head_by_head(scope, *inputs[:2]):
            y = self._head_by_head(scope, inputs, positions, keys)
        else:
            y, cache = self._projected_whole(scope, inputs, positions, keys, cache)
        y = self._biased(scope, "output", y).reshape(*batch, *y.shape[1:])
        return (y, cache) if self.cached else y

    def _goes_head_by_head(self, scope: Scope, x: Array, context: Array) -> bool:
        if self.memory is None or scope.shapes_only:
            return False
        if (needed := self._bytes_if_whole(x, context)) <= self.budget:
            return False
        # That way needs each projection as one matrix, and one with dropout is none.
        projections = self.query, self.key, self.value, self.output
        if scope.training and any(isinstance(p, LoRA) and p.dropout for p in projections):
            raise ValueError(
                f"To train adapters with dropout on this input, `memory` must be at least "
                f"{needed:.0f} bytes. Raise it, use a smaller batch, or train without that dropout."
            )
        return True

    def _bytes_if_whole(self, x: Array, context: Array) -> float:
        if is_symbolic(*x.shape, *context.shape):
            return math.inf
        of_queries = x.shape[-1] + 2 * self.num_heads * self.size + self.width
        of_keys = context.shape[-1] + 2 * self.groups * self.size
        features = len(x) * (x.shape[1] * of_queries + context.shape[1] * of_keys)
        size = features * _BUDGET_BYTES_A_FEATURE
        if {x.dtype, jnp.dtype(self.weight_dtype), jnp.dtype(self.dtype or x.dtype)} != {_FLOAT32}:
            weights = (
                self.num_heads * (x.shape[-1] + self.width) + 2 * self.groups * context.shape[-1]
            )
            size += weights * self.size * _BUDGET_BYTES_A_CAST_WEIGHT
        return size

    def _biased(self, scope: Scope, name: str, y: Array) -> Array:
        is_own = name == "output" and self.output_bias is not None
        if not (self.output_bias if is_own else self.use_bias):
            return y
        bias = self._weight(scope, f"{name}_bias", y.shape[-1:], jax.nn.initializers.zeros)
        return y + along(y, bias.astype(y.dtype))

    def _norm_scales(self, scope: Scope) -> list[Array]:
        names = () if self.qk_norm is None else ("query_norm_scale", "key_norm_scale")
        return [self._weight(scope, name, (self.size,), jax.nn.initializers.ones) for name in names]

    def _positioned(
        self, q: Array, k: Array, scales: list[Array], mask: Mask, positions: Array | None
    ) -> tuple[Array, Array]:
        """Queries and keys, `(..., tokens, heads, size)`, after any norm and any rotation."""
        if self.qk_norm is not None:
            q, k = _normed(q, scales[0], self.qk_norm), _normed(k, scales[1], self.qk_norm)
        if self.rotary is None:
            return q, k
        if positions is None:
            of_tokens = mask if mask is not None and mask.ndim == k.ndim - 2 else None
            positions = token_positions(k.shape[-3], of_tokens)
        of_queries = token_positions(q.shape[-3], None) if self.cross else positions
        return rotated(q, of_queries, self.rotary), rotated(k, positions, self.rotary)

    def _projected_whole(
        self,
        scope: Scope,
        inputs: _Inputs,
        positions: Array | None,
        keys: Array | None,
        cache: KVCache | None,
    ) -> tuple[Array, KVCache | None]:
        """The fastest way: four large products, and only the softmax in steps."""

        def project(name: str, source: Array) -> Array:
            # As one matrix, or XLA copies the cotangent to take the weights' gradient.
            y: Array = scope.run(getattr(self, name), jax.lax.collapse(source, 0, 2))
            return y.reshape(*source.shape[:2], y.shape[1])

        x, context, mask = inputs
        sources = {"query": x, "key": context, "value": context}
        q, k, v = (self._biased(scope, name, project(name, a)) for name, a in sources.items())
        q, k, v = (a.reshape(*a.shape[:2], a.shape[2] // self.size, self.size) for a in (q, k, v))
        q, k = self._positioned(q, k, self._norm_scales(scope), mask, positions)
        attend = self._attend(q, self.budget)
        if cache is not None and positions is not None:
            k, v, cache = extended(cache, k, v, positions)
            q = jnp.where(positions[..., None, None] < k.shape[1], q, np.nan)
            mask = up_to(positions, k.shape[1], mask)
            attend = dataclasses.replace(attend, causal=False)  # the mask has taken that over
        if keys is None and self.memory is None and suits_cudnn(q, k, v, mask, hardware_of([q])):
            y = attend_by_cudnn(attend, q, k, v, mask)
        else:
            y = attend.all_heads(q, k, v, mask, keys)
        return project("output", y.reshape(*x.shape[:2], self.num_heads * self.size)), cache

    def _head_by_head(
        self, scope: Scope, inputs: _Inputs, positions: Array | None, keys: Array | None
    ) -> Array:
        """Projections run inside the map too, so that the budget covers them."""

        def matrix(name: str, features: int) -> Array:  # of any linear layer, such as a LoRA
            return cast(Array, scope.run(getattr(self, name), jnp.eye(features, dtype=x.dtype)))

        def by_group(name: str, source: Array) -> tuple[Array, Array]:
            w = matrix(name, source.shape[-1])
            bias = self._biased(scope, name, jnp.zeros_like(w[0]))
            return w.reshape(len(w), self.groups, -1).swapaxes(0, 1), bias.reshape(self.groups, -1)

        def pair(
            example: PyTree, mask: Mask, key: Array | None, projections: PyTree, wo: Array
        ) -> Array:
            x, context, positions, index = example
            context = context if self.cross else x
            sources = zip((x, context, context), projections, strict=True)
            q, k, v = (source.astype(w.dtype) @ w + bias[None] for source, (w, bias) in sources)
            q, k = (a.reshape(len(a), -1, self.size) for a in (q, k))
            q, k = self._positioned(q, k, scales, mask, positions)
            y = attend(q.swapaxes(0, 1), k[:, 0].T, v.T, mask, key, index)
            return y.swapaxes(0, 1).reshape(len(q), -1) @ wo

        (x, context, mask), attend = inputs, self._attend(inputs[0], self.budget)
        projections = by_group("query", x), by_group("key", context), by_group("value", context)
        wo = matrix("output", self.num_heads * self.size).reshape(self.groups, -1, self.width)
        numbers, scales = example_numbers(mask), self._norm_scales(scope)
        has_batch = True, numbers is None, True, False, False
        has_head = False, False, True, True, True
        mapped = chunked_multihead_map(pair, has_batch, has_head, True, False, memory=self.memory)
        examples = x, context if self.cross else None, positions, numbers
        return cast(Array, mapped(examples, mask, keys, projections, wo))


def _checked_positions(positions: Array | None, x: Array, cache: KVCache | None) -> Array | None:
    if positions is None and cache is None:
        return None
    if positions is None or positions.shape != x.shape[:-1] or positions.dtype.kind not in "iu":
        raise ValueError(f"The positions must be integers of shape {x.shape[:-1]}.")
    return positions


def _normed(x: Array, scale: Array, epsilon: float) -> Array:
    wide = widened(x)
    wide = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
    return (wide * along(wide, scale)).astype(x.dtype)
