"""Reading a Hugging Face BERT checkpoint."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from abreast import nn
from abreast.models._bert import ACTIVATIONS, bert
from abreast.nn.core import fast_eval_shape
from abreast.support import needs_extra

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_BLOCK = "encoder/block/"
_SIZES = (
    *("num_hidden_layers", "num_attention_heads", "hidden_size", "intermediate_size"),
    *("vocab_size", "max_position_embeddings", "type_vocab_size"),
)
_MODULES = {
    "embeddings/words": "embeddings.word_embeddings",
    "embeddings/positions": "embeddings.position_embeddings",
    "embeddings/segments": "embeddings.token_type_embeddings",
    "embeddings_norm": "embeddings.LayerNorm",
    "attention/heads/query": "attention.self.query",
    "attention/heads/key": "attention.self.key",
    "attention/heads/value": "attention.self.value",
    "attention/heads/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward/up": "intermediate.dense",
    "feed_forward/down": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}


def load_bert(
    name_or_folder: str | os.PathLike[str], memory: int | float | str | None = None
) -> nn.Model:
    """A pretrained BERT encoder: a `Model` from `(ids, mask)` to the last hidden states.

    Args:
        name_or_folder: a Hugging Face name, or a folder with config.json and model.safetensors.
        memory: a budget for each attention layer; with one, blocks are also recomputed backwards.

    Returns:
        A model with float32 weights, and no pooler or task head. It takes `(ids, mask)`, both of
        shape `(batch, tokens)`, where the mask is 0 or False on padding, and gives
        `(batch, tokens, hidden_size)`. The weights of its blocks are stacked on axis 0, under
        `encoder/block`.
    """
    config = _read_config(_find(name_or_folder, _CONFIG))
    file = _find(name_or_folder, _WEIGHTS)
    try:
        tensors = safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is not a safetensors file ({error}).") from error
    with tensors:
        _check_sizes(config, file, tensors)
        try:
            layer = bert(config, memory)
        except KeyError as error:
            raise ValueError(f"The {_CONFIG} of {name_or_folder} lacks {error}.") from None
        tokens = jax.ShapeDtypeStruct((1, 1), np.int32)
        shapes: nn.Model = fast_eval_shape(layer.init, (tokens, tokens))
        weights = {p: _read(file, tensors, p, like.shape) for p, like in shapes.weights.items()}
    return shapes.replace(weights=jax.device_put(weights))


def _find(source: str | os.PathLike[str], name: str) -> Path:
    folder = Path(source).expanduser()
    is_name = isinstance(source, str) and not source.startswith((".", "~")) and not folder.anchor
    if folder.is_dir() or not is_name:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} must be a folder that holds {name}.")
        return folder / name
    with needs_extra("hub", f"{source} is not a folder, and loading it by name"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(str(source), name))
    except Exception as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and Hugging Face gave no {name} for it: {error}"
        ) from error


def _read_config(file: Path) -> dict[str, object]:
    try:
        config = dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not a JSON object: {error}") from None
    supported: dict[str, list[object]] = {
        "model_type": ["bert"],
        "position_embedding_type": ["absolute"],
        "hidden_act": list(ACTIVATIONS),
        "is_decoder": [False],
    }
    for setting, values in supported.items():
        if config.get(setting, values[0]) not in values:
            raise ValueError(
                f"{file} has {setting}={config[setting]!r}, but load_bert reads only "
                f"{' or '.join(map(repr, values))}."
            )
    return config


def _check_sizes(config: dict[str, Any], file: Path, tensors: Any) -> None:
    """Before the model is described, which takes memory for each layer and head."""
    names = tensors.keys()
    longest = max((size for n in names for size in tensors.get_slice(n).get_shape()), default=0)
    layers = len({found[1] for name in names if (found := re.search(r"layer\.(\d+)\.", name))})
    for setting in filter(config.__contains__, _SIZES):
        most = layers if setting == "num_hidden_layers" else longest
        if type(config[setting]) is not int or not 1 <= config[setting] <= most:
            raise ValueError(
                f"{file.with_name(_CONFIG)} has {setting}={config[setting]!r}, but {file.name} "
                f"allows only a whole number from 1 to {most}."
            )
    if (used := config.get("num_hidden_layers", layers)) < layers:
        warnings.warn(
            f"{file} has {layers} layers, but its {_CONFIG} has num_hidden_layers={used}, so the "
            f"last {layers - used} are left out.",
            stacklevel=3,
        )


def _read(file: Path, tensors: Any, path: str, shape: tuple[int, ...]) -> np.ndarray:
    """The weight at `path`, from the tensors that Hugging Face's names give it."""
    module, name = path.removeprefix(_BLOCK).replace("_bias", "/bias").rsplit("/", 1)
    suffixes = ("weight", "gamma") if name in ("w", "scale") else ("bias", "beta")
    held = set(tensors.keys())

    def tensor(module: str, shape: tuple[int, ...]) -> np.ndarray:
        names = [f"{prefix}{module}.{suffix}" for prefix in ("", "bert.") for suffix in suffixes]
        if not (found := [name for name in names if name in held]):
            raise ValueError(f"{file} lacks the tensor {names[0]}, which its {_CONFIG} calls for.")
        array = np.asarray(tensors.get_tensor(found[0]), np.float32)
        if array.shape != shape:
            raise ValueError(
                f"{file} has shape {array.shape} at {found[0]}, but its config calls for {shape}."
            )
        return array

    if not path.startswith(_BLOCK):
        return tensor(_MODULES[module], shape)
    depth, transposed = shape[0], shape[1:][::-1]  # as PyTorch keeps a dense layer's matrix
    blocks = (f"encoder.layer.{i}.{_MODULES[module]}" for i in range(depth))
    return np.stack([tensor(block, transposed).T for block in blocks])
