"""Reading a Hugging Face checkpoint of Llama, Mistral, Qwen2 or Qwen3."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from abreast import nn
from abreast.models._folders import Settings, Source, Tensors, open_tensors
from abreast.models._llama import FeedForward, Llama, TiedEmbedding, decoder_block
from abreast.models._naming import LLAMA
from abreast.models._pretrained import (
    CONFIG,
    DEPTH,
    adds_adapter,
    check_all_read,
    check_sizes,
    filled,
    read_config,
    weights_file,
    with_own_adapter,
)
from abreast.nn.layers import Rotary, frequencies
from abreast.storage import FilePath

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CONTEXT = "original_max_position_embeddings"
_SIZES = DEPTH, "hidden_size", "intermediate_size", "vocab_size"
# For each `model_type`, its class in transformers and its default `max_position_embeddings`.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", 2048),
    "mistral": ("MistralForCausalLM", 131_072),
    "qwen2": ("Qwen2ForCausalLM", 32_768),
    "qwen3": ("Qwen3ForCausalLM", 32_768),
}
_LAYER_TYPES = "full_attention", "sliding_attention"
# The only value of each that is implemented.
_FIXED = {
    "dual_chunk_attention_config": None,
    "use_mrope": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
}
# Rotary tables, which old checkpoints store; and the heads of reward and value models.
_SPARE = re.compile(r".*\.(inv_freq|cos_cached|sin_cached)|(score|v_head|value_head)\..*")
_LARGEST_HEAD = _MOST_BLOCKS = 1 << 16  # so that a damaged config cannot take all memory


def load_llama(
    name_or_folder: FilePath,
    dtype: DTypeLike | None = None,
    memory: int | float | str | None = None,
    *,
    revision: str | None = None,
    adapter: bool | None = None,
) -> nn.Model:
    """Loads a pretrained Llama, Mistral, Qwen2 or Qwen3, as a `Model` that gives logits.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and either
            model.safetensors or its shards and their index.
        dtype: in which weights are stored and computed; by default float32, whatever the files
            hold.
        memory: a budget for each attention layer, and for the logits in `next_token_loss`. With
            one, blocks are also recomputed backwards.
        revision: the branch, tag or commit of a Hugging Face name. All files come from one commit.
        adapter: whether to add a PEFT adapter that lies beside the model, as `load_peft` would.
            By default a folder's is added, and a repository that has one is refused.

    Returns:
        A model that takes `(ids, mask)`, both of shape `(batch, tokens)`, and gives
        `(batch, tokens, vocab_size)`. The mask is 0 or False on padding at either end. In a row
        of several documents, it numbers them from 1, and each runs as if alone. The weights of the
        blocks are stacked on axis 0, under `decoder/block`.
    """
    dtype = _checked_dtype(dtype)
    source = Source(name_or_folder, revision)
    config = read_config(source, "load_llama")
    _check_supported(config)
    layer = _described(config, dtype, memory, _stop_ids(source, config))
    is_adapted = adds_adapter(source, adapter)
    is_tied = layer.head is layer.embeddings
    with open_tensors(source, weights_file(config)) as tensors:
        check_sizes(config, _SIZES, tensors, LLAMA)
        if is_tied:
            _check_tie(tensors)
        model = filled(
            layer, tensors, LLAMA, lambda n: [n, _HEAD] if is_tied and n == _TABLE else [n]
        )
    check_all_read(config, tensors, LLAMA, _SPARE.fullmatch)
    return with_own_adapter(model, source) if is_adapted else model


def _check_supported(config: Settings) -> None:
    for name, value in _FIXED.items():
        config.choice(name, value)
    config.choice("hidden_act", "silu", "swish")
    name = _FAMILIES[_family(config)][0]
    readable = f'only ["{name}"]'
    classes = config.items("architectures", str, readable)
    if classes and name.lower() not in map(str.lower, classes):  # the first was spelt "LLaMA"
        raise config.refusal("architectures", readable)


def _family(config: Settings) -> str:
    return str(config.choice("model_type", *_FAMILIES))


def _stop_ids(source: Source, config: Settings) -> tuple[int, ...] | None:
    """The ids that end a text. A chat model's generation config may list more than its config."""
    if source.has(file := "generation_config.json"):
        own = Settings.read(source.find(file), "load_llama")
        config = own if "eos_token_id" in own.values else config
    if type(one := config.values.get("eos_token_id")) is int:
        return (one,)
    return tuple(config.items("eos_token_id", int, "only an id or a list of them")) or None


def _windows(config: Settings) -> tuple[int | None, ...] | None:
    """For each block, how many tokens a query sees; or None if every block sees all."""
    family, depth = _family(config), config.count(DEPTH)
    if depth > _MOST_BLOCKS:
        raise config.refusal(DEPTH, f"only a whole number from 1 to {_MOST_BLOCKS}")
    if family == "llama":
        config.choice("sliding_window", None)
        return None
    if family == "mistral":  # transformers would take it for another family
        config.choice("layer_types", None)
    is_on = family == "mistral" or config.choice("use_sliding_window", False, True)
    is_on = is_on and not config.is_null("sliding_window")
    first = 0 if family == "mistral" else config.count("max_window_layers", 28, least=0)
    slides = [is_on and block >= first for block in range(depth)]
    readable = "one of full_attention and, with a window, sliding_attention for each layer"
    if types := config.items("layer_types", str, readable):
        if len(types) < depth or not set(types) <= set(_LAYER_TYPES[: 1 + is_on]):
            raise config.refusal("layer_types", readable)
        slides = [each == "sliding_attention" for each in types[:depth]]
    if not any(slides):
        return None
    return tuple(config.count("sliding_window", 4096) if flag else None for flag in slides)


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype:
    try:
        checked = jnp.dtype(np.float32 if dtype is None else dtype)
    except TypeError:
        checked = None
    if checked is None or not jnp.issubdtype(checked, np.floating) or checked.itemsize < 2:
        raise ValueError(f'`dtype` must be a floating type such as "bfloat16", not {dtype!r}.')
    return np.dtype(jax.dtypes.canonicalize_dtype(checked))


def _described(
    config: Settings,
    dtype: np.dtype,
    memory: int | float | str | None,
    stop: tuple[int, ...] | None,
) -> Llama:
    family, epsilon = _family(config), config.number("rms_norm_eps", 1e-6)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", 128 if family == "qwen3" else width // heads)
    if head_size > _LARGEST_HEAD:
        raise ValueError(f"{config.file} has heads of {head_size} features, so it is damaged.")
    norm = functools.partial(nn.RMSNorm, epsilon, weight_dtype=dtype)
    attention = nn.Attention(
        width,
        heads,
        head_size=head_size,
        num_kv_heads=config.count("num_key_value_heads", heads),
        causal=True,
        masked=True,
        cached=True,
        rotary=_rotary(config, head_size),
        use_bias=family == "qwen2" or config.choice("attention_bias", False, True),
        output_bias=False if family == "qwen2" else None,
        qk_norm=epsilon if family == "qwen3" else None,
        dropout=config.number("attention_dropout", 0),
        memory=memory,
        weight_dtype=dtype,
        name="heads",
    )
    has_bias, inner = config.choice("mlp_bias", False, True), config.count("intermediate_size")
    dense = (nn.Dense(n, bool(has_bias), weight_dtype=dtype) for n in (inner, inner, width))
    feed_forward = FeedForward(norm(), *dense, name="feed_forward")
    block = decoder_block(norm(name="norm"), attention, feed_forward)
    decoder = nn.Repeat(block, config.count(DEPTH), remat=memory is not None)
    vocabulary = config.count("vocab_size")
    context = config.count("max_position_embeddings", _FAMILIES[family][1])
    settings = memory, context, stop, _windows(config)
    if config.choice("tie_word_embeddings", False, True):
        tied = TiedEmbedding(vocabulary, width, weight_dtype=dtype)
        return Llama(tied, decoder, norm(), tied, *settings)
    head = nn.Dense(vocabulary, use_bias=False, weight_dtype=dtype)
    return Llama(
        nn.Embedding(vocabulary, width, weight_dtype=dtype), decoder, norm(), head, *settings
    )


def _rotary(config: Settings, head_size: int) -> Rotary:
    """Version 5 of transformers writes rope_parameters, and earlier ones rope_scaling."""
    rope = config.part("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    for name, value in rope.values.items():
        if isinstance(value, dict):
            raise rope.refusal(name, "rotary settings for all layers alike, and so no object")
    rope.choice("partial_rotary_factor", 1)
    base = rope.number("rope_theta", config.number("rope_theta", 10_000))
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", "llama3")
    if kind == "default":
        return base
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refusal("high_freq_factor", "only a number above low_freq_factor")
    if (factor := rope.number("factor")) < 1:
        raise rope.refusal("factor", "only a number of at least 1")
    context = config.count(
        _CONTEXT, rope.count(_CONTEXT, config.count("max_position_embeddings", 2048))
    )
    # Pairs that turn under `low` times over the first context slow down, and blend up to `high`.
    plain = frequencies(base, head_size)
    turns = plain * context / (2 * np.pi)
    return tuple((plain * np.interp(turns, [low, high], [1 / factor, 1])).tolist())


def _check_tie(tensors: Tensors) -> None:
    if {_TABLE, _HEAD} <= tensors.shapes.keys():
        table, head = (tensors.read(name, tensors.shapes[name]) for name in (_TABLE, _HEAD))
        if not np.array_equal(table, head):
            raise ValueError(
                f"{tensors.file} has an {_HEAD} that differs from its {_TABLE}, but its {CONFIG} "
                "ties them. To use both, set tie_word_embeddings to false there."
            )
