"""The Llama decoder, and its loss."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from abreast import nn
from abreast.mapping import vmap
from abreast.models._checkpoints import Pretrained
from abreast.support import parse_bytes, widened
from abreast.trees import PyTree, describe

_BUDGET_BYTES_A_LOGIT = 16  # a few float32 copies


class TiedEmbedding(nn.Embedding):
    """Looks up integer ids; and gives features the logit of each id, from the same table."""

    def forward(self, scope: nn.Scope, x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, np.floating):
            return super().forward(scope, x)
        table = self._weight(scope, "w", (self.vocabulary, self.width), self.kernel_init)
        return jnp.inner(*self._cast(x, table))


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
    """From `(ids, mask)` to logits. With tied weights, `head` is `embeddings` itself."""

    embeddings: nn.Embedding
    decoder: nn.Layer
    norm: nn.Layer
    head: nn.Layer
    memory: int | float | str | None

    n_in = 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        return scope.run(self.head, self._hidden(scope, *x))

    def _hidden(self, scope: nn.Scope, ids: Array, mask: Array | None) -> PyTree:
        if not jnp.issubdtype(ids.dtype, np.integer):
            raise TypeError(f"`ids` must be integers, as from a tokenizer, not {describe(ids)}.")
        if mask is not None and mask.shape == ids.shape:  # padding may have any id, even -100
            ids = jnp.where(jnp.asarray(mask, bool), ids, 0)
        hidden, _ = scope.run(self.decoder, (scope.run(self.embeddings, ids), mask))
        return scope.run(self.norm, hidden)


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
    """A Llama's mean cross-entropy, over the real tokens that follow a token of their document.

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
    parts = {field.name: getattr(model.layer, field.name) for field in dataclasses.fields(Llama)}
    losses, _ = model.replace(layer=_TokenLosses(**parts)).apply((ids, documents), rng, training)
    return jnp.where(counts, losses, 0).sum() / jnp.maximum(counts.sum(dtype=losses.dtype), 1)
