"""The decoder of Llama, Mistral and Qwen, and its loss."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from abreast import nn
from abreast.mapping import vmap
from abreast.models._checkpoints import Pretrained
from abreast.nn.layers import along, layers_of_type, may_see, token_positions
from abreast.support import is_symbolic, parse_bytes, widened
from abreast.trees import PyTree, describe

_BUDGET_BYTES_A_LOGIT = 16  # a few float32 copies


class TiedEmbedding(nn.Embedding):
    """Looks up integer ids; and gives features the logit of each id, from the same table."""

    def forward(self, scope: nn.Scope, x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, np.floating):
            return super().forward(scope, x)
        table = self._weight(scope, "w", (self.vocabulary, self.width), self.kernel_init)
        return jnp.inner(*self._cast(x, table))


class Tokens(NamedTuple):
    """What each block needs besides its input, and hands on to the next.

    Attributes:
        windows: how many tokens this block may look back over, and then each later one; or None
            if no window would cut anything off.
    """

    mask: Array | None
    positions: Array
    cache: nn.KVCache | None
    windows: Array | None


class SelfAttention(nn.Layer):
    """The first half of a block, from `(x, tokens)` to the same."""

    norm: nn.Layer
    heads: nn.Attention

    n_in = n_out = 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        hidden, (mask, positions, cache, windows) = x
        seen = mask if windows is None else _within(windows[0], x[1])
        y, cache = scope.run(self.heads, (scope.run(self.norm, hidden), seen, positions, cache))
        later = None if windows is None else jnp.roll(windows, -1)
        return hidden + y, Tokens(mask, positions, cache, later)


def _within(window: Array, tokens: Tokens) -> Array:
    """The mask, narrowed to the keys that are fewer than `window` positions behind each query."""
    mask, positions, cache, _ = tokens
    keys = positions if cache is None else jnp.arange(cache.slots, dtype=np.int32)[None]
    is_near = positions[..., None] - keys[..., None, :] < window
    if mask is None:
        return is_near
    return is_near & (may_see(mask, mask) if mask.shape == positions.shape else mask.astype(bool))


class FeedForward(nn.Layer):
    """The second half of a block: a gated network, added to its input."""

    norm: nn.Layer
    gate: nn.Layer
    up: nn.Layer
    down: nn.Layer

    def forward(self, scope: nn.Scope, x: Array) -> PyTree:
        normed = scope.run(self.norm, x)
        gated = jax.nn.silu(scope.run(self.gate, normed)) * scope.run(self.up, normed)
        return x + scope.run(self.down, gated)


class Llama(Pretrained):
    """From `(ids, mask)` to logits. With tied weights, `head` is `embeddings` itself.

    Attributes:
        context: the most tokens that it was made for.
        stop: the ids that end a text.
        windows: for each block, how many tokens a query sees, if not all.
    """

    embeddings: nn.Embedding
    decoder: nn.Layer
    norm: nn.Layer
    head: nn.Layer
    memory: int | float | str | None
    context: int | None = None
    stop: tuple[int, ...] | None = None
    windows: tuple[int | None, ...] | None = None

    n_in = 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        return scope.run(self.head, self._hidden(scope, *x))

    def as_variant(self, cls: type["Llama"]) -> "Llama":
        """A layer of that class with the same parts, and so the same weights."""
        return cls(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Llama)})

    def _hidden(self, scope: nn.Scope, ids: Array, mask: Array | None) -> PyTree:
        if not jnp.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"`ids` must be integers, as from a tokenizer, not {describe(ids)}.")
        documents = mask if mask is not None and mask.shape == ids.shape else None
        if documents is not None:  # padding may have any id, even -100
            ids = jnp.where(jnp.asarray(documents, bool), ids, 0)
        # Added to zeros like `ids`, so that it is split over devices as they are.
        positions = token_positions(ids.shape[-1], documents)
        positions = jnp.zeros_like(ids, np.int32) + along(ids, positions)
        return self._decoded(scope, ids, mask, positions, None)[0]

    def _decoded(
        self,
        scope: nn.Scope,
        ids: Array,
        mask: Array | None,
        positions: Array,
        cache: nn.KVCache | None,
    ) -> tuple[Array, nn.KVCache | None]:
        keys = ids.shape[-1] if cache is None else cache.slots
        windows = None
        if self.windows and (is_symbolic(keys) or min(filter(None, self.windows)) < keys):
            windows = jnp.array([each or 2**30 for each in self.windows], np.int32)
        x = scope.run(self.embeddings, ids), Tokens(mask, positions, cache, windows)
        hidden, tokens = scope.run(self.decoder, x)
        return scope.run(self.norm, hidden), tokens.cache

    def __setstate__(self, state: Any) -> None:
        fields, *rest = state
        if not any(layers_of_type(SelfAttention, fields["decoder"])):  # a pickle of release 0.2
            fields = fields | {"decoder": _with_cached_attention(fields["decoder"])}
        super().__setstate__((fields, *rest))


def decoder_block(norm: nn.Layer, heads: nn.Attention, feed_forward: nn.Layer) -> nn.Layer:
    return nn.Serial(SelfAttention(norm, heads, name="attention"), feed_forward)


def _with_cached_attention(decoder: PyTree) -> nn.Repeat:
    _, residual, feed_forward = decoder.block.layers
    norm, old = residual.layers
    fields, site = old.__getstate__()  # a new layer would lack the adapters that this one has
    heads = nn.Attention.__new__(nn.Attention)
    heads.__setstate__((fields | {"cached": True, "n_in": 4, "n_out": 2}, site))
    return nn.Repeat(decoder_block(norm, heads, feed_forward), decoder.n, decoder.remat)


class Decoding(Llama):
    """The same weights, from `(ids, positions, cache)` to the logits and the new cache."""

    n_in, n_out = 3, 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        ids, positions, cache = x
        hidden, cache = self._decoded(scope, ids, None, positions, cache)
        return scope.run(self.head, hidden), cache


class _TokenLosses(Llama):
    """The same weights, from `(ids, mask)` to the loss of every token but the first."""

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        head = nn.lift(scope, lambda scope, hidden: scope.run(self.head, hidden))
        vocabulary = self.embeddings.vocabulary

        def token_loss(hidden: Array, target: Array) -> Array:
            logits = widened(head.here(hidden)[0])
            is_target = jnp.arange(vocabulary, dtype=np.int32) == target
            return jax.nn.logsumexp(logits) - jnp.where(is_target, logits, 0).sum()

        hidden, targets = self._hidden(scope, *x)[..., :-1, :], x[0][..., 1:].astype(np.int32)
        chunk = targets.size
        if self.memory is not None:
            chunk = parse_bytes("memory", self.memory) // (vocabulary * _BUDGET_BYTES_A_LOGIT)
        rows = hidden.reshape(targets.size, hidden.shape[-1]), targets.ravel()
        return vmap(token_loss, chunk=max(1, chunk))(*rows).reshape(targets.shape)


def next_token_loss(
    model: nn.Model,
    ids: ArrayLike,
    mask: ArrayLike,
    counted: ArrayLike | None = None,
    *,
    rng: ArrayLike | None = None,
    training: bool | None = None,
) -> Array:
    """Computes a decoder's mean cross-entropy in predicting each token from those before it.

    If the model was loaded with `memory`, it holds only as many logits at once as fit in that.

    Args:
        model: from `load_llama`, with any adapters.
        ids: `(batch, tokens)`.
        mask: the same shape; 0 or False on padding. In a row of several documents, it numbers
            them from 1, and each is predicted as if alone.
        counted: booleans of the same shape, True on the tokens to predict, such as an answer's.
        rng: as for `Model.apply`.
        training: as for `Model.apply`.

    Returns:
        A scalar in float32 or wider, which is 0 if no token counts.
    """
    if not (isinstance(model, nn.Model) and isinstance(model.layer, Llama)):
        raise TypeError(f"`model` must come from load_llama, but is {describe(model)}.")
    ids = jnp.asarray(ids)
    for argument, flags in ("mask", mask), ("counted", mask if counted is None else counted):
        if np.shape(flags) != ids.shape:
            raise ValueError(
                f"`{argument}` needs the shape of `ids`, {ids.shape}, but is {describe(flags)}."
            )
    documents = jnp.asarray(mask)
    if jnp.issubdtype(documents.dtype, np.floating):
        documents = jnp.ceil(abs(documents)).astype(np.int32)
    counts = documents[..., 1:].astype(bool) & (documents[..., 1:] == documents[..., :-1])
    if counted is not None:
        if (counted := jnp.asarray(counted)).dtype != bool:
            raise TypeError(
                f"`counted` must be booleans, such as `labels != -100`, not {describe(counted)}."
            )
        counts &= counted[..., 1:]
    scorer = model.replace(layer=model.layer.as_variant(_TokenLosses))
    losses, _ = scorer.apply((ids, documents), rng, training)
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(dtype=losses.dtype), 1)
