"""Reading a Hugging Face checkpoint of BERT or RoBERTa."""

import re
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from abreast import nn
from abreast.models._bert import Embeddings, Encoder, FirstToken
from abreast.models._folders import Settings, Source, Tensors, open_tensors
from abreast.models._naming import BERT, ROBERTA, Naming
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
from abreast.nn.core import Arrays, fast_eval_shape
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.trees import as_key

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
_SCORING = "ForSequenceClassification"
# The tensors that shape the hidden states. The others are ids, a pooler or a task's head.
_IN_ENCODER = re.compile(
    r"(bert\.|roberta\.)?(embeddings|encoder)\.(?!position_ids|token_type_ids)"
)


def load_bert(
    name_or_folder: FilePath,
    memory: int | float | str | None = None,
    *,
    labels: int | None = None,
    rng: ArrayLike = 0,
    revision: str | None = None,
    adapter: bool | None = None,
) -> nn.Model:
    """Loads a pretrained BERT or RoBERTa, as a `Model` that gives hidden states or logits.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and either
            model.safetensors or its shards and their index.
        memory: a budget for each attention layer; with one, blocks are also recomputed backwards.
        labels: how many logits a head should give for each row. The checkpoint's own head for
            sequence classification is kept if it has that many, and otherwise a new one is made.
            By default, it has the checkpoint's own head, if any. With 0, it has none.
        rng: a seed or a key for a new head.
        revision: the branch, tag or commit of a Hugging Face name. All files come from one commit.
        adapter: whether to add a PEFT adapter that lies beside the model, as `load_peft` would.
            By default a folder's is added, and a repository that has one is refused.

    Returns:
        A model with float32 weights. It takes `(ids, mask)` or `(ids, mask, segments)`, all of
        shape `(batch, tokens)`. It gives `(batch, tokens, hidden_size)`, or with a head
        `(batch, labels)`. The mask is 0 or False on padding. In a row of several documents, it
        numbers them from 1, and each runs as if alone, but a head scores only the first. The
        weights of the blocks are stacked on axis 0, under `encoder/block`, and those of a head are
        under `classifier`.
    """
    source = Source(name_or_folder, revision)
    config = read_config(source, "load_bert")
    is_roberta = config.choice("model_type", "bert", "roberta", "xlm-roberta") != "bert"
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    config.choice("is_causal", False)
    activation = _ACTIVATIONS[config.choice("hidden_act", *_ACTIVATIONS)]()
    labels = None if labels is None else checked_count("labels", labels, least=0)
    is_adapted, naming = adds_adapter(source, adapter), ROBERTA if is_roberta else BERT
    with open_tensors(source, weights_file(config)) as tensors:
        check_sizes(config, _SIZES, tensors, naming)
        saved = 0 if labels == 0 else _saved_labels(config, tensors, naming)
        head = _head(config, saved if labels is None else labels, is_roberta, tensors)
        is_new = labels is not None and labels != saved
        new = _new_weights(head, config, rng) if is_new else {}
        layer = Encoder(*_layers(config, activation, memory, is_roberta), *head)
        model = filled(layer, tensors, naming, _spellings, new)
    check_all_read(config, tensors, naming, lambda name: not _IN_ENCODER.match(name))
    return with_own_adapter(model, source) if is_adapted else model


def _saved_labels(config: Settings, tensors: Tensors, naming: Naming) -> int:
    """The number of labels in the checkpoint's classification head, or 0 if it has none."""
    classes = config.items("architectures", str, "only a list of names")
    if not any(name.endswith(_SCORING) for name in classes):
        return 0
    name = f"{naming.others['classifier/lora_logits']}.weight"
    if len(shape := tensors.shapes.get(name, ())) != 2:
        raise ValueError(
            f"{tensors.file} lacks the matrix {name}, which its config calls for. To load it with "
            "no head, give labels=0."
        )
    return int(shape[0])


def _head(config: Settings, labels: int, is_roberta: bool, tensors: Tensors) -> list[nn.Layer]:
    """The layers after the encoder. Those whose names start with `lora_` train beside adapters."""
    if not labels:
        return []
    width = config.count("hidden_size")
    rate = config.number("classifier_dropout", config.number("hidden_dropout_prob", 0.1))
    last = nn.Tanh(), nn.Dropout(rate), nn.Dense(labels, name="lora_logits")
    if is_roberta:
        hidden = [nn.Dropout(rate), nn.Dense(width, name="lora_hidden")]
    elif tensors.shapes.keys() & _spellings("pooler.dense.weight"):
        return [FirstToken(), nn.Dense(width, name="pooler"), nn.Serial(*last, name="classifier")]
    else:  # a masked language model has no pooler, so that is new too
        hidden = [nn.Dense(width, name="lora_pooler")]
    return [FirstToken(), nn.Serial(*hidden, *last, name="classifier")]


def _new_weights(head: list[nn.Layer], config: Settings, rng: ArrayLike) -> Arrays:
    """The weights of a new head: normal matrices and zero biases, as in transformers."""
    if not head:
        return {}
    shapes = fast_eval_shape(head[-1].init, np.zeros((1, config.count("hidden_size")), np.float32))
    key, scale = as_key("rng", rng), config.number("initializer_range", 0.02)
    weights = {}
    for number, (path, like) in enumerate(sorted(shapes.weights.items())):
        init = jax.nn.initializers.normal(scale) if like.ndim == 2 else jax.nn.initializers.zeros
        weights[f"classifier/{path}"] = init(
            jax.random.fold_in(key, number), like.shape, like.dtype
        )
    return weights


def _spellings(name: str) -> list[str]:
    """A model with a task's head has a prefix, and the first checkpoints had other endings."""
    module, _, suffix = name.rpartition(".")
    suffixes = suffix, "gamma" if suffix == "weight" else "beta"
    prefixes = "", "bert.", "roberta."
    return [f"{prefix}{module}.{suffix}" for prefix in prefixes for suffix in suffixes]


def _layers(
    config: Settings, activation: nn.Layer, memory: int | float | str | None, is_roberta: bool
) -> list[nn.Layer]:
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
    words = nn.Embedding(config.count("vocab_size"), width)
    positions = nn.Embedding(config.count("max_position_embeddings"), width)
    segments = nn.Embedding(config.count("type_vocab_size", 2), width)
    padding = config.count("pad_token_id", 1, least=0) if is_roberta else None
    return [
        Embeddings(words, positions, segments, padding, name="embeddings"),
        norm("embeddings_norm"),
        nn.Dropout(rate),
        nn.Repeat(block, config.count(DEPTH), remat=memory is not None, name="encoder"),
        nn.Select([0], n_in=2),
    ]
