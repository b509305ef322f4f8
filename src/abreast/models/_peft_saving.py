"""Writing a model's adapters, and whatever else was trained, as a folder that PEFT loads."""

import json
import re
from collections.abc import Container, Mapping

import jax
import numpy as np
import safetensors.numpy

from abreast import nn
from abreast.models._checkpoints import Pretrained, changed_paths, sketch
from abreast.models._naming import Naming, owner_and_name, under_head
from abreast.models._peft import (
    CLASSIFYING,
    PREFIX,
    WEIGHTS,
    architecture,
    backbone_of,
    can_be_replaced,
    tensor_names,
)
from abreast.models._peft_config import CONFIG, Size, written
from abreast.nn.core import Arrays
from abreast.nn.layers import layers_of_type
from abreast.storage import FilePath, replacing, resolve
from abreast.trees import describe, is_in_head, to_host


def save_peft(
    model: nn.Model, folder: FilePath, *, base_name: str | None = None, base: nn.Model | None = None
) -> None:
    """Saves a model's adapters, and any other trained layers, as a folder that PEFT loads.

    That is its adapters, a classifier's head, and each other layer with no adapter whose weights
    differ from the base's. Any other change is refused, since the folder would lose it.
    A cast to bfloat16, float16 or a wider type is no change.

    Args:
        model: from `load_llama` or `load_bert`, with adapters from `nn.add_lora` or `load_peft`.
        folder: local. It is created if need be, and its adapter files are replaced.
        base_name: the base model's name or folder, for loaders that fetch it themselves, such as
            PEFT's `AutoPeftModel`.
        base: the model onto which the folder will be loaded, if that is not the checkpoint that
            the loader read. With `base=model`, only the adapters and any head are written.
    """
    naming, task = architecture("model", model)
    if base_name is not None and not isinstance(base_name, str):
        raise TypeError(f"`base_name` must be a string, not {describe(base_name)}.")
    if not (adapters := dict(layers_of_type(nn.LoRA, model.layer))):
        raise ValueError("`model` has no adapters. Add some with nn.add_lora, and train them.")
    if len(rates := {adapter.dropout or 0.0 for adapter in adapters.values()}) > 1:
        raise ValueError(
            f"The adapters of `model` have the dropout rates {sorted(rates)}, but a PEFT folder "
            "holds only one. Save the model with ab.save."
        )
    prefix, backbone = naming.prefix if task == CLASSIFYING else "", backbone_of(model)
    factors, sizes = _adapter_tensors(model, adapters, naming, prefix)
    changed = [*_changed(model, base, naming), *filter(is_in_head, backbone)]
    whole = _whole_tensors(backbone, changed, adapters, naming)
    whole = {under_head(prefix, name): np.ascontiguousarray(x) for name, x in whole.items()}
    tensors = factors | {PREFIX + name: x for name, x in whole.items()}
    # PEFT wraps a classifier's head as one module, whatever layers it has.
    names = (re.sub(r"^classifier\..*", "classifier", name.rpartition(".")[0]) for name in whole)
    settings = written(sizes, float(rates.pop()), list(dict.fromkeys(names)), task, base_name)
    target = resolve(folder)
    if target.is_file():
        raise NotADirectoryError(f"{target} is a file; give the name of a folder.")
    with replacing(target / CONFIG) as config, replacing(target / WEIGHTS) as weights:
        config.write_text(json.dumps(settings, indent=2) + "\n")
        safetensors.numpy.save_file(tensors, weights, {"format": "pt"})


def _adapter_tensors(
    model: nn.Model, adapters: Mapping[str, nn.LoRA], naming: Naming, prefix: str
) -> tuple[dict[str, np.ndarray], dict[str, Size]]:
    """The factors by the names of their tensors, and the size of each adapted module."""
    tensors, sizes = {}, {}
    for path, adapter in adapters.items():
        if not isinstance(adapter.layer, nn.Dense):
            raise ValueError(
                f"`model` has one adapter over another at {path}, which a PEFT folder cannot "
                "hold. Give nn.add_lora a `where` that leaves out the layers adapted before."
            )
        if not naming.knows(path):
            raise ValueError(
                f"`model` has an adapter at {path}, which is no layer of the pretrained model, so "
                "PEFT has no place for it. Save such a model with ab.save."
            )
        a, b = (_by_block(model.weights[f"{path}/lora_{x}"]) for x in "ab")
        alpha = float(adapter.rank if adapter.alpha is None else adapter.alpha)
        modules = [prefix + module for module in naming.modules(path, len(a))]
        for module, *factors in zip(modules, a, b, strict=True):
            sizes[module] = Size(int(adapter.rank), int(alpha) if alpha.is_integer() else alpha)
            for name, factor in zip(tensor_names(module), factors, strict=True):
                tensors[name] = np.ascontiguousarray(factor.T)
    return tensors, sizes


def _by_block(matrices: jax.Array) -> np.ndarray:
    return to_host(matrices).reshape(-1, *matrices.shape[-2:])


def _changed(model: nn.Model, base: nn.Model | None, naming: Naming) -> list[str]:
    """The paths in the backbone at which the base has other weights, or none."""
    backbone = backbone_of(model)
    if base is not None:
        architecture("base", base)
        theirs = backbone_of(base)
        backbone = {path: w for path, w in backbone.items() if w is not theirs.get(path)}
        sketches = {path: sketch(to_host(w)) for path, w in theirs.items() if path in backbone}
        return changed_paths(backbone, [sketches])
    for _, layer in layers_of_type(Pretrained, model.layer):
        if layer.checkpoints is not None:
            return changed_paths(backbone, list(layer.checkpoints.sketches.values()))
    return [path for path in backbone if not naming.knows(owner_and_name(path)[0])]


def _whole_tensors(
    backbone: Arrays, changed: list[str], adapted: Container[str], naming: Naming
) -> dict[str, np.ndarray]:
    """The tensors of each layer that has a changed weight, for PEFT's `modules_to_save`."""
    layers = {path: owner_and_name(path)[0] for path in backbone}
    for path in changed:
        if layers[path] in adapted or not can_be_replaced(naming, backbone, layers[path]):
            raise ValueError(
                f"`model` differs from its base at {path}, and a PEFT folder would lose that. It "
                "holds neither the weights under an adapter, nor tied embeddings, nor layers that "
                "the pretrained model lacks. Save the model with ab.save, or train only the "
                "adapters. If the folder's base has that change too, give it as `base`."
            )
    whole = {layers[path] for path in changed}
    tensors: dict[str, np.ndarray] = {}
    for path in (path for path, layer in layers.items() if layer in whole):
        tensors |= naming.tensors(path, to_host(backbone[path]))
    return tensors
