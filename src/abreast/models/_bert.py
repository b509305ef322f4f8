"""The layers that BERT and RoBERTa have beyond the usual ones."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from abreast import nn
from abreast.models._checkpoints import Pretrained
from abreast.nn.layers import along, token_positions
from abreast.trees import PyTree, describe


class Encoder(nn.Serial):
    """Layers in series from `Embeddings`, which may be given segment ids as a third input."""

    def _checked_input(self, context: PyTree, x: PyTree) -> PyTree:
        if isinstance(x, tuple | list) and len(x) == 3:
            ids, mask, segments = x
            x = (ids, segments), mask
        return super()._checked_input(context, x)


class Embeddings(Pretrained):
    """The sum of word, position and segment embeddings. It passes the mask on.

    Attributes:
        padding: RoBERTa's padding id. Its positions skip that token, and start after that number.
    """

    words: nn.Embedding
    positions: nn.Embedding
    segments: nn.Embedding
    padding: int | None = None

    n_in = n_out = 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        (ids, segments), mask = x if isinstance(x[0], tuple) else ((x[0], None), x[1])
        first = 0 if self.padding is None else self.padding + 1
        if ids.shape[-1] > (most := self.positions.vocabulary - first):
            raise ValueError(f"It takes at most {most} tokens; truncate `ids`.")
        if segments is not None and segments.shape != ids.shape:
            raise ValueError(f"The segment ids need the shape of `ids`, not {describe(segments)}.")
        documents = mask if mask is not None and mask.shape == ids.shape else None
        positions = scope.run(self.positions, self._positions(ids, documents))
        segments = scope.run(self.segments, jnp.zeros(1, int) if segments is None else segments)
        words = scope.run(self.words, ids)
        return words + along(words, segments) + along(words, positions), mask

    def _positions(self, ids: Array, documents: Array | None) -> Array:
        if self.padding is None:
            return token_positions(ids.shape[-1], documents)
        # Numbers above 1 make even a single document count from its own first token.
        numbers = 2 if documents is None else 2 * documents.astype(np.int32)
        numbers = jnp.where(ids == self.padding, 0, numbers)
        positions = self.padding + 1 + token_positions(ids.shape[-1], numbers)
        return jnp.where(numbers == 0, self.padding, positions)


class FirstToken(nn.Layer):
    """The hidden state from which a row is classified."""

    def forward(self, scope: nn.Scope, x: Array) -> Array:
        return x[..., 0, :]
