"""Reading LoRA adapters from the folders that the PEFT library writes."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from abreast import nn
from abreast.models._bert import Embeddings
from abreast.models._folders import Settings, Source, Tensors, open_tensors
from abreast.models._naming import BERT, LLAMA, ROBERTA, Naming, owner_and_name, under_head
from abreast.models._peft_config import (
    CONFIG,
    Size,
    check_supported,
    dropout_in,
    is_targeted,
    size_at,
    whole_modules,
)
from abreast.nn.core import Arrays
from abreast.nn.layers import layers_of_type
from abreast.storage import FilePath
from abreast.support import wide_dtype
from abreast.trees import describe, is_in_head, to_host

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
CLASSIFYING = "SEQ_CLS"


class _Factors(NamedTuple):
    """An adapter of one dense layer, or one for each block, with our shapes."""

    a: np.ndarray
    b: np.ndarray
    size: Size


def load_peft(base: nn.Model, folder: FilePath, *, revision: str | None = None) -> nn.Model:
    """Loads the LoRA adapters in a PEFT folder onto `base`, with any layers that it holds whole.

    Args:
        base: from `load_llama` or `load_bert`, with no other adapters. Its arrays are not copied.
        folder: holds adapter_config.json and adapter_model.safetensors; or a Hugging Face name.
        revision: the branch, tag or commit of a Hugging Face name. All files come from one commit.

    Returns:
        A model as from `nn.add_lora`, with the folder's ranks, scales, dropout and weights.
    """
    return with_peft(base, Source(folder, revision))


def with_peft(base: nn.Model, source: Source) -> nn.Model:
    naming, task = architecture("base", base)
    config = Settings.read(source.find(CONFIG), "load_peft")
    check_supported(config)
    backbone, found, dropout = backbone_of(base), {}, dropout_in(config)
    whole = whole_modules(config, _modules_to_replace(naming, backbone))
    with open_tensors(source, WEIGHTS) as tensors:
        replaced = _read_whole(backbone, naming, whole, tensors)
        _check_copies(backbone | replaced, naming, tensors)
        for path in _dense_paths(naming, backbone):
            w = backbone[f"{path}/w"]
            if factors := _read_layer(w, path, naming, config, whole, tensors):
                found[path] = factors
    _check_all_read(tensors, bool(found), task == CLASSIFYING)
    new = dict(replaced)
    for path, (a, b, _) in found.items():
        new |= jax.device_put({f"{path}/lora_a": a, f"{path}/lora_b": b})
    if any(layers_of_type(nn.LoRA, base.layer)):
        _check_is_added(base, found, new)
        return base
    model = base.replace(weights=backbone | replaced)
    for size in dict.fromkeys(factors.size for factors in found.values()):
        paths = {path for path, factors in found.items() if factors.size == size}
        model = nn.add_lora(model, size.rank, paths.__contains__, alpha=size.alpha, dropout=dropout)
    return model.replace(weights={path: new.get(path, w) for path, w in model.weights.items()})


def backbone_of(model: nn.Model) -> Arrays:
    """All but the adapters' weights, under the paths that they have with no adapters."""
    weights = dict(model.weights)
    for path, _ in layers_of_type(nn.LoRA, model.layer):
        for inner in [each for each in weights if each.startswith(f"{path}/")]:
            weight, name = weights.pop(inner), inner.rpartition("/")[2]
            if name not in ("lora_a", "lora_b"):
                weights[f"{path}/{name}"] = weight
    return weights


def can_be_replaced(naming: Naming, backbone: Arrays, layer: str) -> bool:
    """Whether a folder can hold that layer whole. PEFT would untie a tied table from the head."""
    return naming.knows(layer) and not (layer == "embeddings" and _is_tied(naming, backbone))


def _is_tied(naming: Naming, backbone: Arrays) -> bool:
    return "head" in naming.others and "head/w" not in backbone


def _dense_paths(naming: Naming, backbone: Arrays) -> list[str]:
    matrices = (path for path in backbone if path.endswith("/w") and not is_in_head(path))
    owners = (path.removesuffix("/w") for path in matrices)
    return [path for path in owners if naming.knows(path) and not path.startswith("embeddings")]


def _modules_to_replace(naming: Naming, backbone: Arrays) -> list[str]:
    depths = {owner_and_name(path)[0]: len(w) for path, w in backbone.items() if w.ndim}
    layers = (layer for layer in depths if can_be_replaced(naming, backbone, layer))
    return [module for layer in layers for module in naming.modules(layer, depths[layer])]


def _read_whole(
    backbone: Arrays, naming: Naming, whole: Container[str], tensors: Tensors
) -> Arrays:
    """The weights of which the folder replaces all blocks or some."""
    replaced = {}
    for path, weight in backbone.items():
        owner, _ = owner_and_name(path)
        if naming.knows(owner) and any(m in whole for m in naming.modules(owner, len(weight))):
            array = np.array(to_host(weight))
            for name, stored in naming.tensors(path, array).items():
                if name.rpartition(".")[0] in whole:
                    stored[...] = tensors.read(PREFIX + _as_named_in(tensors, name), stored.shape)
            replaced[path] = jax.device_put(array)
    return replaced


def _check_is_added(base: nn.Model, found: Mapping[str, _Factors], new: Arrays) -> None:
    """A loader has already added the adapter that lies beside its model."""
    adapters = dict(layers_of_type(nn.LoRA, base.layer))
    sizes = {path: Size(each.rank, each.alpha or each.rank) for path, each in adapters.items()}
    if sizes != {path: factors.size for path, factors in found.items()} or not all(
        np.array_equal(base.weights.get(path, ()), weight) for path, weight in new.items()
    ):
        raise ValueError(
            f"`base` already has an adapter, at {min(adapters)}. Give the bare model; if the "
            "adapter lay in its folder, load it with adapter=False."
        )


def architecture(argument: str, model: object) -> tuple[Naming, str]:
    """The names that transformers gives this model's layers, and PEFT's name for its task."""
    if isinstance(model, nn.Model):
        paths = [path for path, _ in layers_of_type(nn.Attention, model.layer)]
        if f"{LLAMA.stack}/attention/heads" in paths:
            return LLAMA, "CAUSAL_LM"
        if f"{BERT.stack}/attention/heads" in paths:
            is_bert = all(x.padding is None for _, x in layers_of_type(Embeddings, model.layer))
            has_head = "classifier/lora_logits/w" in model.weights
            return BERT if is_bert else ROBERTA, CLASSIFYING if has_head else "FEATURE_EXTRACTION"
    raise TypeError(
        f"`{argument}` must be one model from load_llama or load_bert, not {describe(model)}. "
        "Pick one of a Members by its index, and save other models with ab.save."
    )


def tensor_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def _read_layer(
    w: jax.Array,
    path: str,
    naming: Naming,
    config: Settings,
    whole: Container[str],
    tensors: Tensors,
) -> _Factors | None:
    """The adapters of the dense layer with the weights `w`, if it has any."""
    (features, width), by_block = w.shape[-2:], {}
    for block, usual in enumerate(naming.modules(path, len(w))):
        module = _as_named_in(tensors, usual)
        a, b = tensor_names(module)
        in_block = block if naming.is_stacked(path) else None
        if usual not in whole and is_targeted(config, module, in_block):
            rank = (size := size_at(config, module)).rank
            factors = tensors.read(a, (rank, features)).T, tensors.read(b, (width, rank)).T
            by_block[block] = _Factors(*factors, size)
    return _stacked(by_block, w.shape) if by_block else None


def _as_named_in(tensors: Tensors, module: str) -> str:
    """BERT under a task's head is one module deeper, and Llama with no head is one higher."""
    tops = {name.removeprefix(PREFIX).partition(".")[0] for name in tensors.shapes}
    for prefix in tops & {"bert", "roberta"}:
        return under_head(f"{prefix}.", module)
    return module.removeprefix("model.") if "layers" in tops else module


def _check_copies(backbone: Arrays, naming: Naming, tensors: Tensors) -> None:
    """PEFT may save the embeddings and the head too, in the type that they were trained in."""
    matrices = {p: backbone[f"{p}/w"] for p in naming.others if f"{p}/w" in backbone}
    if is_tied := _is_tied(naming, backbone):
        matrices["head"] = matrices["embeddings"]
    for path, matrix in matrices.items():
        name = PREFIX + _as_named_in(tensors, naming.others[path])
        for copy in {f"{name}.weight", f"{name}.base_layer.weight"} & tensors.unread:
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


def _check_all_read(tensors: Tensors, has_adapters: bool, has_head: bool) -> None:
    # BERT's pooler comes after the hidden states, so only a head depends on it.
    if unread := sorted(name for name in tensors.unread if has_head or ".pooler." not in name):
        raise ValueError(
            f"{tensors.file} holds {unread[0]}, for which `base` has no place. Either it is for "
            f"another model; or {CONFIG} does not target it; or it changes more than dense "
            "layers: embeddings, a head that is tied to them, or a head that `base` lacks."
        )
    if not has_adapters:
        raise ValueError(f"{tensors.file} holds no adapter for any layer of `base`.")
