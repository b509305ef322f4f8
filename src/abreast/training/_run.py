"""What `fit` returns."""

import dataclasses
from typing import Any

import numpy as np

from abreast._extras import needs_extra
from abreast.mapping import Plan, checked_count, format_table
from abreast.storage import FilePath, resolve
from abreast.trees import Members

_MOST_LABELS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The outcome of `fit`. It prints as a table of the best members.

    Attributes:
        members: the trained members; with `patience`, each at its best.
        history: `"loss"` and, with validation, `"validation"`, of shape `(epochs, members)`: the
            mean over each epoch's examples, and NaN once a member has failed or stopped.
        failed: the members whose loss or update stopped being finite.
        stopped: the members that ran out of patience.
        hyper: each member's hyperparameters, after any changes by a callback.
        scores: for each member, the validation loss of its weights, or else its last training
            loss. NaN if it has none.
        plan: how the epochs ran; None if none did.
    """

    members: Members
    history: dict[str, np.ndarray]
    failed: list[int]
    stopped: list[int]
    hyper: dict[str, np.ndarray]
    scores: np.ndarray
    plan: Plan | None

    @property
    def ranking(self) -> list[int]:
        """The indices of the members, from the lowest score."""
        return [int(i) for i in np.argsort(self.scores, kind="stable")]

    def best(self, k: int = 1) -> Members:
        """The `k` members with the lowest scores, best first."""
        scored = int((~np.isnan(self.scores)).sum())
        if checked_count("k", k) > scored:
            raise ValueError(f"`k` is {k}, but only {scored} members have a score.")
        return self.members[self.ranking[:k]]

    def table(self, k: int | None = None) -> str:
        """The members, or the best `k`, with their hyperparameters and scores."""
        chosen = self.ranking[: None if k is None else checked_count("k", k)]
        status = dict.fromkeys(self.stopped, "stopped") | dict.fromkeys(self.failed, "failed")
        epochs = (~np.isnan(self.history["loss"])).sum(0)
        rows: list[list[object]] = [["member", *self.hyper, self._measure, "epochs", "status"]]
        for i in chosen:
            values = [_short(values[i]) for values in (*self.hyper.values(), self.scores)]
            rows.append([i, *values, epochs[i], status.get(i, "")])
        more = len(self.scores) - len(chosen)
        return format_table(rows) + (f"\n... and {more} more" if more else "")

    def plot(self, path: FilePath | None = None) -> Any:
        """A figure of the learning curves, coloured by hyperparameters, and saved to any `path`."""
        with needs_extra("plot", "run.plot"):
            from matplotlib import colormaps
            from matplotlib.figure import Figure

        labels = [
            ", ".join(f"{name}={_short(values[i])}" for name, values in self.hyper.items())
            for i in range(len(self.scores))
        ]
        shades = dict(
            zip(dict.fromkeys(labels), np.linspace(0, 0.9, len(set(labels))), strict=True)
        )
        figure = Figure(figsize=(7 * len(self.history), 4.5), layout="constrained")
        panels = figure.subplots(1, len(self.history), squeeze=False)[0]
        for axes, (name, curves) in zip(panels, self.history.items(), strict=True):
            lines = axes.plot(np.arange(1, len(curves) + 1), curves, linewidth=0.8)
            for line, label in zip(lines, labels, strict=True):
                line.set_color(colormaps["viridis"](shades[label]))
            axes.set(xlabel="epoch", ylabel=name, yscale="linear" if (curves <= 0).any() else "log")
        if self.hyper and len(shades) <= _MOST_LABELS:
            named = dict(zip(labels, lines, strict=True))
            axes.legend(named.values(), named, fontsize="small")
        if path is not None:
            resolve(path).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(resolve(path), dpi=120)
        return figure

    def __repr__(self) -> str:
        return self.table(20)

    @property
    def _measure(self) -> str:
        return "validation" if "validation" in self.history else "loss"


def _short(value: Any) -> str:
    return f"{float(value):.4g}" if np.ndim(value) == 0 else str(np.asarray(value).tolist())
