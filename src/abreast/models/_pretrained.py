"""Giving a described model the tensors of a checkpoint."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import jax
import numpy as np

from abreast import nn
from abreast.models._checkpoints import Pretrained, sketch
from abreast.models._folders import INDEX, Settings, Source, Tensors
from abreast.models._naming import Naming
from abreast.models._peft import with_peft
from abreast.models._peft_config import CONFIG as ADAPTER_CONFIG
from abreast.nn.core import Arrays, fast_eval_shape
from abreast.nn.layers import layers_of_type

CONFIG, DEPTH = "config.json", "num_hidden_layers"


def read_config(source: Source, reader: str) -> Settings:
    """Refuses the settings by which transformers changes a model of any architecture."""
    config = Settings.read(source.find(CONFIG), reader)
    config.choice("quantization_config", None)
    config.choice("configuration_files", None, [])
    config.choice("per_layer_config", None, {})
    config.choice("pruned_heads", None, {})
    return config


def weights_file(config: Settings) -> str:
    """The name of the file of weights, or of its index, which a config may give."""
    name = config.values.get("transformers_weights", "model.safetensors")
    if isinstance(name, str) and name.removesuffix(INDEX).endswith(".safetensors"):
        path = PurePosixPath(name)
        if not path.is_absolute() and ".." not in path.parts:
            return str(path)
    raise config.refusal("transformers_weights", "only a safetensors file or index in its folder")


def adds_adapter(source: Source, adapter: bool | None) -> bool:
    """Whether to add the adapter that lies beside the model. `adapter` is the user's choice."""
    if adapter is not None:
        if not isinstance(adapter, bool):
            raise TypeError(
                f"`adapter` must be True, False or None, not {adapter!r}. To add an adapter from "
                "elsewhere, use load_peft."
            )
        return adapter
    has_adapter = source.has(ADAPTER_CONFIG)
    # For a repository, transformers fetches the base that the adapter names, and not these weights.
    if has_adapter and not source.is_folder:
        raise ValueError(
            f"{source.name} holds both a model and an adapter, which may already be merged into "
            "the model. Give adapter=True to add it, or adapter=False to leave it out."
        )
    return has_adapter


def with_own_adapter(model: nn.Model, source: Source) -> nn.Model:
    try:
        return with_peft(model, source)
    except (ValueError, FileNotFoundError) as error:
        error.add_note("To load the model without the adapter beside it, give adapter=False.")
        raise


def check_sizes(config: Settings, names: Sequence[str], tensors: Tensors, naming: Naming) -> None:
    """Before the model is traced, which takes memory for each layer and head."""
    longest = max((size for shape in tensors.shapes.values() for size in shape), default=0)
    layers = len(set(map(naming.block_of, tensors.shapes)) - {None})
    for name in filter(config.values.__contains__, names):
        most = layers if name == DEPTH else longest
        if config.count(name) > most:
            raise ValueError(
                f"{config.file} has {name}={config.count(name)}, but {tensors.file.name} allows "
                f"only a whole number from 1 to {most}."
            )
    if (used := config.count(DEPTH)) < layers:
        warnings.warn(
            f"{tensors.file} has {layers} layers, but its {CONFIG} has {DEPTH}={used}, so the "
            f"last {layers - used} are left out.",
            stacklevel=3,
        )


def filled(
    layer: nn.Layer,
    tensors: Tensors,
    naming: Naming,
    spellings: Callable[[str], Sequence[str]],
    new: Arrays | None = None,
) -> nn.Model:
    """`layer` takes `(ids, mask)`.

    Args:
        spellings: gives each name that a tensor may be under.
        new: the weights that are not to be read.
    """

    def tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
        return tensors.read(next(filter(tensors.shapes.__contains__, spellings(name)), name), shape)

    def weight(path: str, like: jax.Array) -> np.ndarray:
        if new and path in new:
            sketches[path] = sketch(array := np.asarray(new[path]))
            return array
        array = np.empty(like.shape, like.dtype)
        for name, stored in naming.tensors(path, array).items():
            # A cast while transposing would take several times as long.
            stored[...] = tensor(name, stored.shape).astype(like.dtype, copy=False)
        sketches[path] = sketch(array)
        return array

    tokens = jax.ShapeDtypeStruct((1, 1), np.int32)
    shapes: nn.Model = fast_eval_shape(layer.init, (tokens, tokens))
    sketches: dict[str, np.ndarray] = {}
    # One at a time, so that the host never holds a second copy of them all.
    weights = {
        path: jax.device_put(weight(path, like)).block_until_ready()
        for path, like in shapes.weights.items()
    }
    for _, pretrained in layers_of_type(Pretrained, layer):
        pretrained.remember(weights, sketches)
    return shapes.replace(weights=weights)


def check_all_read(
    config: Settings, tensors: Tensors, naming: Naming, is_spare: Callable[[str], object]
) -> None:
    """`is_spare` picks the tensors that change no output. A config may leave out whole layers."""
    kept = (name for name in tensors.unread if (naming.block_of(name) or 0) < config.count(DEPTH))
    if unread := sorted(name for name in kept if not is_spare(name)):
        raise ValueError(
            f"{tensors.file} holds {len(unread)} tensors, such as {unread[0]}, for which its "
            f"{CONFIG} has no place, so the outputs would be those of another model. Correct the "
            "config, or remove those tensors if the model does not use them."
        )
