"""The BERT encoder, and reading it from a Hugging Face checkpoint."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from abreast import nn
from abreast.models._folders import Settings, find, open_tensors
from abreast.models._pretrained import CONFIG, DEPTH, WEIGHTS, Naming, check_sizes, filled
from abreast.storage import FilePath
from abreast.trees import PyTree

BERT = Naming(
    stack="encoder/block",
    blocks="encoder.layer",
    in_blocks={
        "attention/heads/query": "attention.self.query",
        "attention/heads/key": "attention.self.key",
        "attention/heads/value": "attention.self.value",
        "attention/heads/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward/up": "intermediate.dense",
        "feed_forward/down": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    others={
        "embeddings/words": "embeddings.word_embeddings",
        "embeddings/positions": "embeddings.position_embeddings",
        "embeddings/segments": "embeddings.token_type_embeddings",
        "embeddings_norm": "embeddings.LayerNorm",
    },
)
_SIZES = (
    *(DEPTH, "num_attention_heads", "hidden_size", "intermediate_size"),
    *("vocab_size", "max_position_embeddings", "type_vocab_size"),
)
_ACTIVATIONS: dict[str, Callable[[], nn.Layer]] = {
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


def load_bert(name_or_folder: FilePath, memory: int | float | str | None = None) -> nn.Model:
    """A pretrained BERT encoder: a `Model` from `(ids, mask)` to the last hidden states.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and either
            model.safetensors or its shards and their index.
        memory: a budget for each attention layer; with one, blocks are also recomputed backwards.

    Returns:
        A model with float32 weights, and no pooler or task head. It takes `(ids, mask)`, both of
        shape `(batch, tokens)`, where the mask is 0 or False on padding, and gives
        `(batch, tokens, hidden_size)`. The weights of its blocks are stacked on axis 0, under
        `encoder/block`.
    """
    config = Settings.read(find(name_or_folder, CONFIG), "load_bert")
    config.choice("model_type", "bert")
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    activation = _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]()
    with open_tensors(name_or_folder, WEIGHTS) as tensors:
        check_sizes(config, _SIZES, tensors, BERT)
        return filled(_described(config, activation, memory), tensors, BERT, _spellings)


def _spellings(name: str) -> list[str]:
    """A model with a task's head has a prefix, and the first checkpoints had other endings."""
    module, _, suffix = name.rpartition(".")
    suffixes = suffix, "gamma" if suffix == "weight" else "beta"
    return [f"{prefix}{module}.{suffix}" for prefix in ("", "bert.") for suffix in suffixes]


def _described(
    config: Settings, activation: nn.Layer, memory: int | float | str | None
) -> nn.Layer:
    width, rate = config.count("hidden_size"), config.number("hidden_dropout_prob", 0.1)

    def norm(name: str) -> nn.Layer:
        return nn.LayerNorm(config.number("layer_norm_eps", 1e-12), name=name)

    attention = nn.Attention(
        width,
        config.count("num_attention_heads"),
        masked=True,
        use_bias=True,
        dropout=config.number("attention_probs_dropout_prob", 0.1),
        memory=memory,
        name="heads",
    )
    up, down = nn.Dense(config.count("intermediate_size"), name="up"), nn.Dense(width, name="down")
    block = nn.Serial(
        nn.Select([0, 1, 1]),  # keeps the mask for the next block
        nn.Residual(attention, nn.Dropout(rate), name="attention"),
        norm("attention_norm"),
        nn.Residual(up, activation, down, nn.Dropout(rate), name="feed_forward"),
        norm("feed_forward_norm"),
    )
    words, positions = config.count("vocab_size"), config.count("max_position_embeddings")
    sizes = words, positions, config.count("type_vocab_size", 2)
    return nn.Serial(
        Embeddings(*(nn.Embedding(size, width) for size in sizes), name="embeddings"),
        norm("embeddings_norm"),
        nn.Dropout(rate),
        nn.Repeat(block, config.count(DEPTH), remat=memory is not None, name="encoder"),
        nn.Select([0], n_in=2),
    )
