"""PEFT's adapter_config.json: what we read of it, what we refuse, and what we write."""

import collections
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from abreast.models._folders import Settings

CONFIG = "adapter_config.json"
_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias"),
    "init_lora_weights",
}
# These change no output, given the tensors. Any other setting must be off.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # PiSSA and others change it


class Size(NamedTuple):
    """That of one adapter, whose scale is `alpha / rank`."""

    rank: int
    alpha: float


def check_supported(config: Settings) -> None:
    config.choice("peft_type", "LORA")
    config.choice("bias", "none")
    config.choice("init_lora_weights", *_KEEP_THE_BASE)
    for name, value in config.values.items():
        if value and name not in _READ | _HARMLESS:
            raise config.refusal(name, "plain LoRA alone, and so only false or null")


def size_at(config: Settings, module: str) -> Size:
    ranks, alphas = config.part("rank_pattern"), config.part("alpha_pattern")
    rank_key, alpha_key = _matching_key(ranks, module), _matching_key(alphas, module)
    rank = config.count("r", 8) if rank_key is None else ranks.count(rank_key)
    alpha = config.number("lora_alpha", 8) if alpha_key is None else alphas.number(alpha_key)
    return Size(
        rank, alpha * math.sqrt(rank) if config.choice("use_rslora", False, True) else alpha
    )


def _matching_key(patterns: Settings, module: str) -> str | None:
    """The first that matches the end of the name, from a dot on."""
    try:
        return next((p for p in patterns.values if re.fullmatch(rf"(.*\.)?({p})", module)), None)
    except re.error as error:
        message = f"{patterns.file} has a pattern that is no regular expression: {error}."
        raise ValueError(message) from None


def written(sizes: Mapping[str, Size], task: str | None, base: str | None) -> dict[str, object]:
    """`sizes` has the name of each adapted module."""
    usual = collections.Counter(sizes.values()).most_common(1)[0][0]
    by_pattern = {re.sub(r"\d+", r"\\d+", re.escape(name)): size for name, size in sizes.items()}
    # Servers want the short names; but BERT calls three layers of a block "dense".
    names = sorted({module.rpartition(".")[2] for module in sizes})
    return {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "rank_pattern": {p: s.rank for p, s in by_pattern.items() if s.rank != usual.rank},
        "alpha_pattern": {p: s.alpha for p, s in by_pattern.items() if s.alpha != usual.alpha},
        "target_modules": "|".join(by_pattern) if "dense" in names else names,
        "lora_dropout": 0.0,
        "bias": "none",
    }
