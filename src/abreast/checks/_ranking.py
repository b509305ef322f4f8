"""Which entry of the history ranks members, and whether its lowest or highest value is best."""

import re
from collections.abc import Sequence
from typing import Literal

Mode = Literal["min", "max"]
_ERRORS = {
    *("loss", "losses", "logloss", "error", "errors", "err", "mse", "rmse", "mae", "mape", "smape"),
    *("msle", "rmsle", "nrmse", "nll", "crossentropy", "perplexity", "ppl", "brier", "wer", "cer"),
}
_GAINS = {
    *("accuracy", "acc", "auc", "auroc", "auprc", "rocauc", "r2", "f1", "precision", "recall"),
    *("reward", "rewards", "return", "returns"),
}
# These may follow the word that counts, as in "loss/val" and "r2_score".
_QUALIFIER = re.compile(
    r"val|valid|validation|test|train|eval|mean|avg|average|total|score|rate|macro|micro|weighted"
    r"|at|(top)?\d*"
)
# These turn the word that counts into something else, as in "neg_loss" and "steps_to_accuracy".
_TURNS = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "not", "no", "non", "zero"),
    *("to", "until", "of", "vs", "delta", "diff", "gap", "drop", "std", "var", "variance"),
}


def mode_of(name: str, mode: Mode | None) -> Mode:
    """`mode` if it is given, or else the direction that `name` plainly has."""
    if mode not in (None, "min", "max"):
        raise ValueError(f'`mode` must be "min" or "max", not {mode!r}.')
    if (found := mode or _plain_mode(name)) is None:
        raise ValueError(
            f"{name!r} ranks the members, but its name does not say which way. Give "
            'mode="max" if its highest value is best, or mode="min" if its lowest is.'
        )
    return found


def default_monitor(has_validation_loss: bool, metrics: Sequence[str]) -> str:
    """What ranks members that have held-out data, where `monitor` is not given."""
    if has_validation_loss or not metrics:
        return "validation"
    if len(metrics) > 1:
        raise ValueError(
            f"Any of the metrics {list(metrics)} could rank the members. Say which, as in "
            f"`monitor={metrics[0]!r}`."
        )
    return metrics[0]


def _plain_mode(name: str) -> Mode | None:
    if name == "validation":
        return "min"
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("²", "2")
    words = re.findall(r"[a-z0-9]+", re.sub(r"cross.entropy", "crossentropy", spaced))
    if re.match(r"\s*(1\s*)?[-/]", name) or _TURNS.intersection(words):
        return None
    while words and _QUALIFIER.fullmatch(words[-1]):
        words.pop()
    if words and words[-1] in _ERRORS:
        return "min"
    return "max" if words and words[-1] in _GAINS and _ERRORS.isdisjoint(words) else None
