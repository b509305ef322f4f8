"""The BERT encoder."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from abreast import nn
from abreast.trees import PyTree

ACTIVATIONS: dict[str, Callable[[], nn.Layer]] = {
    "gelu": lambda: nn.Gelu(approximate=False),
    "gelu_new": nn.Gelu,
    "gelu_pytorch_tanh": nn.Gelu,
    "relu": nn.Relu,
}


class Embeddings(nn.Layer):
    """The sum of word, position and first-segment embeddings."""

    words: nn.Embedding
    positions: nn.Embedding
    segments: nn.Embedding

    def forward(self, scope: nn.Scope, x: jax.Array) -> PyTree:
        if x.shape[-1] > (most := self.positions.vocabulary):
            raise ValueError(f"It takes at most {most} tokens; truncate `ids`.")
        positions = scope.run(self.positions, jnp.arange(x.shape[-1]))
        return scope.run(self.words, x) + scope.run(self.segments, jnp.zeros(1, int)) + positions


def bert(config: Mapping[str, Any], memory: int | float | str | None) -> nn.Layer:
    """From `(ids, mask)` to the last hidden states."""
    width, rate = config["hidden_size"], config.get("hidden_dropout_prob", 0.1)

    def norm(name: str) -> nn.Layer:
        return nn.LayerNorm(config.get("layer_norm_eps", 1e-12), name=name)

    attention = nn.Attention(
        width,
        config["num_attention_heads"],
        masked=True,
        use_bias=True,
        dropout=config.get("attention_probs_dropout_prob", 0.1),
        memory=memory,
        name="heads",
    )
    up, down = nn.Dense(config["intermediate_size"], name="up"), nn.Dense(width, name="down")
    activation = ACTIVATIONS[config.get("hidden_act", "gelu")]()
    block = nn.Serial(
        nn.Select([0, 1, 1]),  # keeps the mask for the next block
        nn.Residual(attention, nn.Dropout(rate), name="attention"),
        norm("attention_norm"),
        nn.Residual(up, activation, down, nn.Dropout(rate), name="feed_forward"),
        norm("feed_forward_norm"),
    )
    words, positions = config["vocab_size"], config["max_position_embeddings"]
    sizes = words, positions, config.get("type_vocab_size", 2)
    return nn.Serial(
        Embeddings(*(nn.Embedding(size, width) for size in sizes), name="embeddings"),
        norm("embeddings_norm"),
        nn.Dropout(rate),
        nn.Repeat(block, config["num_hidden_layers"], remat=memory is not None, name="encoder"),
        nn.Select([0], n_in=2),
    )
