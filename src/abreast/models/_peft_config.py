"""PEFT's adapter_config.json: what we read of it, what we refuse, and what we write."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from abreast.models._folders import Settings

CONFIG = "adapter_config.json"
_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias"),
    *("init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform"),
    *("modules_to_save", "lora_dropout"),
}
# These change no output, given the tensors. Any other setting must be off.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "fan_in_fan_out", "runtime_config", "eva_config"),
    *(
        "layers_pattern",
        "loftq_config",
        "megatron_core",
        "qalora_group_size",
        "ensure_weight_tying",
    ),
}
_NAMES = "only a list of names or a regular expression"
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal"  # PiSSA and others change it


class Size(NamedTuple):
    """The rank and the alpha of one adapter, whose scale is `alpha / rank`."""

    rank: int
    alpha: float


def check_supported(config: Settings) -> None:
    config.choice("peft_type", "LORA")
    config.choice("bias", "none")
    config.choice("init_lora_weights", *_KEEP_THE_BASE)
    for name, value in config.values.items():
        if value not in (False, []) and name not in _READ | _HARMLESS:
            raise config.refusal(name, "plain LoRA alone, and so only false or null")
    if "target_modules" not in config.values:
        raise config.refusal("target_modules", _NAMES)
    for name in "target_modules", "exclude_modules":
        if not isinstance(config.values.get(name), str):
            config.items(name, str, _NAMES)
    if type(config.values.get("layers_to_transform")) is not int:
        config.items("layers_to_transform", int, "only a block's number or a list of them")


def whole_modules(config: Settings, modules: Sequence[str]) -> set[str]:
    """Those of `modules` that the folder holds whole, by name or as part of a larger module."""
    found: set[str] = set()
    is_classifier = config.values.get("task_type") == "SEQ_CLS"
    if is_classifier:  # PEFT saves the head, whether or not it lists it
        found |= {module for module in modules if module.startswith("classifier")}
    for name in config.items("modules_to_save", str, "only a list of names"):
        # Under a head, a name has this prefix. PEFT matches any ending, even within a word.
        ending = re.sub(r"^(ro)?berta?\.", "", name) + "."
        named = {module for module in modules if ending in f"{module}."}
        # For a classifier, PEFT also lists the heads of other families, which are not there.
        if not named and not (is_classifier and name in ("score", "pre_classifier")):
            hint = " (for a classifier, give load_bert `labels`)" * name.startswith("classifier")
            raise config.refusal(
                "modules_to_save", f"only layers with weights of their own in `base`{hint}"
            )
        found |= named
    return found


def dropout_in(config: Settings) -> float:
    if (rate := config.number("lora_dropout", 0)) >= 1:
        raise config.refusal("lora_dropout", "only a number below 1")
    return rate


def is_targeted(config: Settings, module: str, block: int | None) -> bool:
    """Whether PEFT would adapt that module, which is in that block, if any."""
    targets, blocks = config.values["target_modules"], config.values.get("layers_to_transform", [])
    if _selects(config, config.values.get("exclude_modules", []), module):
        return False
    if targets == "all-linear":
        return block is not None
    is_in_blocks = blocks == [] or block in (blocks if isinstance(blocks, list) else [blocks])
    return _selects(config, targets, module) and (is_in_blocks or module in list(targets))


def _selects(config: Settings, names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return _matches(config, names, module)
    return any(f".{module}".endswith(f".{name}") for name in names)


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
    return next((p for p in patterns.values if _matches(patterns, rf"(.*\.)?({p})", module)), None)


def _matches(config: Settings, pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        message = f"{config.file} has a pattern that is no regular expression: {error}."
        raise ValueError(message) from None


def written(
    sizes: Mapping[str, Size],
    dropout: float,
    whole: Sequence[str],
    task: str | None,
    base: str | None,
) -> dict[str, object]:
    """`sizes` has the name of each adapted module, and `whole` those that are saved whole."""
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
        "modules_to_save": list(whole) or None,
        "lora_dropout": dropout,
        "bias": "none",
    }
