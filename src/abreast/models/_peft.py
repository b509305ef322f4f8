"""LoRA adapters as the folders that the PEFT library writes and reads."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy

from abreast import nn
from abreast.models._bert import BERT
from abreast.models._folders import Settings, Tensors, find, open_tensors
from abreast.models._llama_files import LLAMA
from abreast.models._peft_config import CONFIG, Size, check_supported, is_targeted, size_at, written
from abreast.models._pretrained import Naming
from abreast.nn.layers import layers_of_type
from abreast.storage import FilePath, replacing, resolve
from abreast.support import wide_dtype
from abreast.trees import describe, to_host

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."
_TASKS = (LLAMA, "CAUSAL_LM"), (BERT, "FEATURE_EXTRACTION")


class _Factors(NamedTuple):
    """An adapter of one dense layer, or one for each block, with our shapes."""

    a: np.ndarray
    b: np.ndarray
    size: Size


def save_peft(model: nn.Model, folder: FilePath, *, base_name: str | None = None) -> None:
    """Writes a model's adapters, and nothing else of it, as a folder that PEFT loads.

    Args:
        model: from `load_llama` or `load_bert`, with adapters from `nn.add_lora` or `load_peft`.
        folder: local. It is created if need be, and its adapter files are replaced.
        base_name: the base model's name or folder, for loaders that fetch it themselves, such as
            PEFT's `AutoPeftModel`.
    """
    naming, task = _architecture("model", model)
    if base_name is not None and not isinstance(base_name, str):
        raise TypeError(f"`base_name` must be a string, not {describe(base_name)}.")
    if not (adapters := dict(layers_of_type(nn.LoRA, model.layer))):
        raise ValueError("`model` has no adapters. Add some with nn.add_lora, and train them.")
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
        for module, *factors in zip(naming.modules(path, len(a)), a, b, strict=True):
            sizes[module] = Size(int(adapter.rank), int(alpha) if alpha.is_integer() else alpha)
            for name, factor in zip(_tensor_names(module), factors, strict=True):
                tensors[name] = np.ascontiguousarray(factor.T)
    target = resolve(folder)
    if target.is_file():
        raise NotADirectoryError(f"{target} is a file; give the name of a folder.")
    with replacing(target / CONFIG) as config, replacing(target / _WEIGHTS) as weights:
        config.write_text(json.dumps(written(sizes, task, base_name), indent=2) + "\n")
        safetensors.numpy.save_file(tensors, weights, {"format": "pt"})


def load_peft(base: nn.Model, folder: FilePath) -> nn.Model:
    """`base` with the LoRA adapters of a PEFT folder, keeping the arrays that it has.

    Args:
        base: from `load_llama` or `load_bert`, with no adapters.
        folder: holds adapter_config.json and adapter_model.safetensors; or a Hugging Face name.

    Returns:
        A model as from `nn.add_lora`, with the folder's ranks, scales and weights.
    """
    naming, _ = _architecture("base", base)
    for path, _ in layers_of_type(nn.LoRA, base.layer):
        raise ValueError(f"`base` already has an adapter, at {path}. Give the bare model.")
    config = Settings.read(find(folder, CONFIG), "load_peft")
    check_supported(config)
    found = {}
    with open_tensors(folder, _WEIGHTS) as tensors:
        _check_copies(base, naming, tensors)
        for path in filter(naming.knows, dict(layers_of_type(nn.Dense, base.layer))):
            if factors := _read_layer(base.weights[f"{path}/w"], path, naming, config, tensors):
                found[path] = factors
    _check_all_read(tensors, bool(found))
    model = base
    for size in dict.fromkeys(factors.size for factors in found.values()):
        paths = {path for path, factors in found.items() if factors.size == size}
        model = nn.add_lora(model, size.rank, paths.__contains__, alpha=size.alpha)
    weights = dict(model.weights)
    for path, (a, b, _) in found.items():
        weights |= jax.device_put({f"{path}/lora_a": a, f"{path}/lora_b": b})
    return model.replace(weights=weights)


def _architecture(argument: str, model: object) -> tuple[Naming, str]:
    for naming, task in _TASKS if isinstance(model, nn.Model) else ():
        assert isinstance(model, nn.Model)
        paths = (path for path, _ in layers_of_type(nn.Attention, model.layer))
        if f"{naming.stack}/attention/heads" in paths:
            return naming, task
    raise TypeError(
        f"`{argument}` must be one model from load_llama or load_bert, not {describe(model)}. "
        "Pick one of a Members by its index, and save other models with ab.save."
    )


def _tensor_names(module: str) -> tuple[str, str]:
    return f"{_PREFIX}{module}.lora_A.weight", f"{_PREFIX}{module}.lora_B.weight"


def _by_block(matrices: jax.Array) -> np.ndarray:
    return to_host(matrices).reshape(-1, *matrices.shape[-2:])


def _read_layer(
    w: jax.Array, path: str, naming: Naming, config: Settings, tensors: Tensors
) -> _Factors | None:
    """The adapters of the dense layer with the weights `w`, if it has any."""
    (features, width), by_block = w.shape[-2:], {}
    for block, usual in enumerate(naming.modules(path, len(w))):
        module = _as_named_in(tensors, usual)
        a, b = _tensor_names(module)
        if is_targeted(config, module, block if naming.is_stacked(path) else None):
            rank = (size := size_at(config, module)).rank
            factors = tensors.read(a, (rank, features)).T, tensors.read(b, (width, rank)).T
            by_block[block] = _Factors(*factors, size)
    return _stacked(by_block, w.shape) if by_block else None


def _as_named_in(tensors: Tensors, module: str) -> str:
    """BERT under a task's head is one module deeper, and Llama with no head is one higher."""
    tops = {name.removeprefix(_PREFIX).partition(".")[0] for name in tensors.shapes}
    if "bert" in tops:
        return f"bert.{module}"
    return module.removeprefix("model.") if "layers" in tops else module


def _check_copies(base: nn.Model, naming: Naming, tensors: Tensors) -> None:
    """PEFT may save the embeddings and the head too, in the type that they were trained in."""
    matrices = {p: base.weights[f"{p}/w"] for p in naming.others if f"{p}/w" in base.weights}
    is_tied = "head" in naming.others and "head" not in matrices
    if is_tied:
        matrices["head"] = matrices["embeddings"]
    for path, matrix in matrices.items():
        name = _PREFIX + _as_named_in(tensors, naming.others[path])
        for copy in {f"{name}.weight", f"{name}.base_layer.weight"} & tensors.shapes.keys():
            own = to_host(matrix).T if path == "head" and not is_tied else to_host(matrix)
            saved = tensors.read(copy, own.shape)
            pairs = (saved.astype(own.dtype), own), (saved, own.astype(saved.dtype))
            if not any(np.array_equal(*pair) for pair in pairs):
                raise ValueError(f"{tensors.file} has other weights at {copy} than `base` has.")


def _stacked(by_block: Mapping[int, _Factors], shape: Sequence[int]) -> _Factors:
    """Blocks have one rank and one scale, so zeros fill the rest, and `b` takes another scale."""
    *stack, features, width = shape
    rank = max(factors.size.rank for factors in by_block.values())
    scale = max(size.alpha / size.rank for *_, size in by_block.values())
    a = np.zeros((*stack, features, rank), np.float32)
    b = np.zeros((*stack, rank, width), np.float32)
    for block, (own_a, own_b, size) in by_block.items():
        at = block if stack else ...
        a[at][:, : size.rank] = own_a
        share = size.alpha / size.rank / scale if scale else 1
        b[at][: size.rank] = own_b.astype(wide_dtype(own_b.dtype)) * share
    return _Factors(a, b, Size(rank, scale * rank))


def _check_all_read(tensors: Tensors, has_adapters: bool) -> None:
    # BERT's pooler comes after the hidden states, and `load_bert` leaves it out too.
    if unread := sorted(name for name in tensors.unread if not re.search(r"\.pooler\.", name)):
        raise ValueError(
            f"{tensors.file} holds {unread[0]}, for which `base` has no place. Either it is for "
            f"another model; or {CONFIG} does not target it; or it changes more than dense "
            "layers: embeddings, a head that is tied to them, or a task's head."
        )
    if not has_adapters:
        raise ValueError(f"{tensors.file} holds no adapter for any layer of `base`.")
