"""The BERT encoder, and reading it from a Hugging Face checkpoint."""

import re
from collections.abc import Callable

import jax.numpy as jnp

from abreast import nn
from abreast.models._checkpoints import Pretrained
from abreast.models._folders import Settings, Source, open_tensors
from abreast.models._naming import BERT
from abreast.models._pretrained import (
    DEPTH,
    adds_adapter,
    check_all_read,
    check_sizes,
    filled,
    read_config,
    weights_file,
    with_own_adapter,
)
from abreast.nn.layers import along, token_positions
from abreast.storage import FilePath
from abreast.trees import PyTree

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
# The tensors that shape the hidden states. The others are ids, a pooler or a task's head.
_IN_ENCODER = re.compile(r"(bert\.)?(embeddings|encoder)\.(?!position_ids|token_type_ids)")


class Embeddings(Pretrained):
    """The sum of word, position and first-segment embeddings. It passes the mask on."""

    words: nn.Embedding
    positions: nn.Embedding
    segments: nn.Embedding

    n_in = n_out = 2

    def forward(self, scope: nn.Scope, x: PyTree) -> PyTree:
        ids, mask = x
        if ids.shape[-1] > (most := self.positions.vocabulary):
            raise ValueError(f"It takes at most {most} tokens; truncate `ids`.")
        of_tokens = mask if mask is not None and mask.shape == ids.shape else None
        positions = scope.run(self.positions, token_positions(ids.shape[-1], of_tokens))
        words, segment = scope.run(self.words, ids), scope.run(self.segments, jnp.zeros(1, int))
        return words + along(words, segment) + along(words, positions), mask


def load_bert(
    name_or_folder: FilePath,
    memory: int | float | str | None = None,
    *,
    revision: str | None = None,
    adapter: bool | None = None,
) -> nn.Model:
    """A pretrained BERT encoder: a `Model` from `(ids, mask)` to the last hidden states.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and either
            model.safetensors or its shards and their index.
        memory: a budget for each attention layer; with one, blocks are also recomputed backwards.
        revision: the branch, tag or commit of a Hugging Face name. All files come from one commit.
        adapter: whether to add a PEFT adapter that lies beside the model, as `load_peft` would.
            By default a folder's is added, and a repository that has one is refused.

    Returns:
        A model with float32 weights, and no pooler or task head. It takes `(ids, mask)`, both of
        shape `(batch, tokens)`, and gives `(batch, tokens, hidden_size)`. The mask is 0 or False
        on padding. In a row of several documents, it numbers them from 1, and each runs as if
        alone. The weights of the blocks are stacked on axis 0, under `encoder/block`.
    """
    source = Source(name_or_folder, revision)
    config = read_config(source, "load_bert")
    config.choice("model_type", "bert")
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    config.choice("is_causal", False)
    activation = _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]()
    is_adapted = adds_adapter(source, adapter)
    with open_tensors(source, weights_file(config)) as tensors:
        check_sizes(config, _SIZES, tensors, BERT)
        model = filled(_described(config, activation, memory), tensors, BERT, _spellings)
    check_all_read(config, tensors, BERT, lambda name: not _IN_ENCODER.match(name))
    return with_own_adapter(model, source) if is_adapted else model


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
