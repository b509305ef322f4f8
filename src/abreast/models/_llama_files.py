"""Reading a Hugging Face Llama checkpoint."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from abreast import nn
from abreast.models._folders import Settings, Tensors, find, open_tensors
from abreast.models._llama import FeedForward, Llama, TiedEmbedding
from abreast.models._pretrained import CONFIG, DEPTH, WEIGHTS, Naming, check_sizes, filled
from abreast.nn.layers import Rotary, frequencies
from abreast.storage import FilePath

LLAMA = Naming(
    stack="decoder/block",
    blocks="model.layers",
    in_blocks={
        "attention/norm": "input_layernorm",
        "attention/heads/query": "self_attn.q_proj",
        "attention/heads/key": "self_attn.k_proj",
        "attention/heads/value": "self_attn.v_proj",
        "attention/heads/output": "self_attn.o_proj",
        "feed_forward/norm": "post_attention_layernorm",
        "feed_forward/gate": "mlp.gate_proj",
        "feed_forward/up": "mlp.up_proj",
        "feed_forward/down": "mlp.down_proj",
    },
    others={"embeddings": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
)
_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CONTEXT = "original_max_position_embeddings"
_SIZES = DEPTH, "hidden_size", "intermediate_size", "vocab_size"
# The only value of each that is implemented.
_FIXED = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "quantization_config": None,
    "sliding_window": None,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "is_causal": True,
}
_LARGEST_HEAD = 1 << 16  # so that a damaged config cannot take all memory


def load_llama(
    name_or_folder: FilePath,
    dtype: DTypeLike | None = None,
    memory: int | float | str | None = None,
) -> nn.Model:
    """A pretrained Llama decoder: a `Model` from `(ids, mask)` to the logits of each next token.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and either
            model.safetensors or its shards and their index.
        dtype: in which weights are stored and computed; by default float32, whatever the files
            hold.
        memory: a budget for each attention layer, and for the logits in `next_token_loss`. With
            one, blocks are also recomputed backwards.

    Returns:
        A model that takes `(ids, mask)`, both of shape `(batch, tokens)`, where the mask is 0 or
        False on padding at either end, and gives `(batch, tokens, vocab_size)`. The weights of its
        blocks are stacked on axis 0, under `decoder/block`.
    """
    dtype = _checked_dtype(dtype)
    config = Settings.read(find(name_or_folder, CONFIG), "load_llama")
    for name, value in _FIXED.items():
        config.choice(name, value)
    if config.file.with_name("adapter_config.json").exists():
        warnings.warn(
            f"{name_or_folder} holds an adapter too. Add it with load_peft.", stacklevel=2
        )
    layer = _described(config, dtype, memory)
    is_tied = layer.head is layer.embeddings
    with open_tensors(name_or_folder, WEIGHTS) as tensors:
        check_sizes(config, _SIZES, tensors, LLAMA)
        if is_tied:
            _check_tie(tensors)
        model = filled(
            layer, tensors, LLAMA, lambda n: [n, _HEAD] if is_tied and n == _TABLE else [n]
        )
    _warn_of_unread(tensors, config.count(DEPTH))
    return model


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype:
    try:
        checked = jnp.dtype(np.float32 if dtype is None else dtype)
    except TypeError:
        checked = None
    if checked is None or not jnp.issubdtype(checked, np.floating) or checked.itemsize < 2:
        raise ValueError(f'`dtype` must be a floating type such as "bfloat16", not {dtype!r}.')
    return np.dtype(jax.dtypes.canonicalize_dtype(checked))


def _described(config: Settings, dtype: np.dtype, memory: int | float | str | None) -> Llama:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if (head_size := config.count("head_dim", width // heads)) > _LARGEST_HEAD:
        raise ValueError(f"{config.file} has heads of {head_size} features, so it is damaged.")
    norm = functools.partial(nn.RMSNorm, config.number("rms_norm_eps", 1e-6), weight_dtype=dtype)
    attention = nn.Attention(
        width,
        heads,
        head_size=head_size,
        num_kv_heads=config.count("num_key_value_heads", heads),
        causal=True,
        masked=True,
        rotary=_rotary(config, head_size),
        use_bias=config.choice("attention_bias", False, True),
        dropout=config.number("attention_dropout", 0),
        memory=memory,
        weight_dtype=dtype,
        name="heads",
    )
    has_bias, inner = config.choice("mlp_bias", False, True), config.count("intermediate_size")
    dense = (nn.Dense(n, bool(has_bias), weight_dtype=dtype) for n in (inner, inner, width))
    block = nn.Serial(
        nn.Select([0, 1, 1]),  # keeps the mask for the next block
        nn.Residual(norm(name="norm"), attention, name="attention"),
        FeedForward(norm(), *dense, name="feed_forward"),
    )
    decoder = nn.Repeat(block, config.count(DEPTH), remat=memory is not None)
    vocabulary = config.count("vocab_size")
    if config.choice("tie_word_embeddings", False, True):
        tied = TiedEmbedding(vocabulary, width, weight_dtype=dtype)
        return Llama(tied, decoder, norm(), tied, memory)
    head = nn.Dense(vocabulary, use_bias=False, weight_dtype=dtype)
    return Llama(nn.Embedding(vocabulary, width, weight_dtype=dtype), decoder, norm(), head, memory)


def _rotary(config: Settings, head_size: int) -> Rotary:
    """Version 5 of transformers writes rope_parameters, and earlier ones rope_scaling."""
    rope = config.part("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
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


def _warn_of_unread(tensors: Tensors, depth: int) -> None:
    """Old checkpoints store the rotary frequencies, and whole layers have had their warning."""
    weights = (name for name in tensors.unread if not name.endswith("inv_freq"))
    if unread := sorted(name for name in weights if (LLAMA.block_of(name) or 0) < depth):
        warnings.warn(
            f"{tensors.file} holds {len(unread)} tensors, such as {unread[0]}, for which its "
            f"{CONFIG} has no place. They are left out.",
            stacklevel=3,
        )
