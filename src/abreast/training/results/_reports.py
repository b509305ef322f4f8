"""A run as a table, a figure or a DataFrame."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from abreast.checks import Mode
from abreast.mapping import Members, Plan
from abreast.storage import FilePath
from abreast.support import distinct_labels, format_table, needs_extra, one_line
from abreast.training.results._figures import finish_figure, panels
from abreast.training.run import lengths_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_MOST_LABELS = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """The fields of a `Run`, which documents them."""

    members: Members
    history: dict[str, np.ndarray]
    failed: list[int]
    stopped: list[int]
    hyper: dict[str, np.ndarray]
    scores: np.ndarray
    plan: Plan | None
    monitor: str | None = None
    mode: Mode = "min"
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    steps: np.ndarray | None = None
    lengths: np.ndarray | None = None
    former_hyper: list[tuple[int, int, dict[str, np.ndarray]]] = dataclasses.field(
        default_factory=list
    )


def table(run: Results, chosen: Sequence[int]) -> str:
    status = dict.fromkeys(run.stopped, "stopped") | dict.fromkeys(run.failed, "failed")
    scores = {} if run.monitor is None else {run.monitor: run.scores}
    columns = [(name, distinct_labels(values)) for name, values in run.hyper.items()]
    for name, values in (scores | run.metrics).items():
        columns.append((name, [f"{value:.4g}" for value in values]))
    unit, ends = _axis(run)
    lengths = lengths_in(run.history, ends, len(run.scores)) if run.lengths is None else run.lengths
    rows: list[list[object]] = [["member", *(name for name, _ in columns), f"{unit}s", "status"]]
    for i in chosen:
        rows.append([i, *(texts[i] for _, texts in columns), lengths[i], status.get(i, "")])
    more = len(run.scores) - len(chosen)
    return format_table(rows) + (f"\n... and {more} more" if more else "")


def plot(run: Results, path: FilePath | None) -> "Figure":
    with needs_extra("plot", "run.plot"):
        from matplotlib import colormaps

    if not run.history:
        raise ValueError("There is nothing to plot, since `step` reports no numbers.")
    texts = {one_line(name): distinct_labels(values) for name, values in run.hyper.items()}
    labels = [
        ", ".join(f"{name}={values[i]}" for name, values in texts.items())
        for i in range(len(run.scores))
    ]
    shades = dict(zip(dict.fromkeys(labels), np.linspace(0, 0.9, len(set(labels))), strict=True))
    figure, all_axes = panels("run.plot", len(run.history), (7, 4.5))
    unit, ends = _axis(run)
    for axes, (name, curves) in zip(all_axes, run.history.items(), strict=True):
        lines = axes.plot(ends, curves, linewidth=0.8)
        for line, label, curve in zip(lines, labels, curves.T, strict=True):
            if run.steps is not None:  # a report between two with no value would not be drawn
                line.set_data(ends[~np.isnan(curve)], curve[~np.isnan(curve)])
            line.set_color(colormaps["viridis"](shades[label]))
        is_log = name in ("loss", "validation") and not (curves <= 0).any()
        axes.set(xlabel=unit, ylabel=one_line(name), yscale="log" if is_log else "linear")
    if run.hyper and len(shades) <= _MOST_LABELS:
        named = dict(zip(labels, lines, strict=True))
        # Matplotlib 3.9 leaves out a label that is given with a leading underscore.
        legend = axes.legend(named.values(), [" "] * len(named), fontsize="small")
        for text, label in zip(legend.get_texts(), named, strict=True):
            text.set_text(label)
    return finish_figure(figure, path)


def frame(run: Results) -> "DataFrame":
    with needs_extra("pandas", "run.to_frame"):
        import pandas as pd

    unit, ends = _axis(run)
    member, epoch = np.indices((len(run.scores), len(ends))).reshape(2, -1)
    columns = {"member": member, unit: epoch if run.steps is None else ends[epoch]}
    by_row = {name: values[member] for name, values in run.hyper.items()}
    for until, changed, former in reversed(run.former_hyper):
        for name, value in former.items():
            by_row[name][changed * len(ends) :][:until] = value
    hyper = {name: values if values.ndim == 1 else list(values) for name, values in by_row.items()}
    history = {name: rows[epoch, member] for name, rows in run.history.items()}
    history = {f"history.{n}" if n in columns else n: values for n, values in history.items()}
    hyper = {f"hyper.{n}" if n in columns | history else n: values for n, values in hyper.items()}
    return pd.DataFrame({**columns, **hyper, **history})


def _axis(run: Results) -> tuple[str, np.ndarray]:
    """The run's unit, and how many were done at each row of its history."""
    if run.steps is None:
        return "epoch", np.arange(1, len(run.history["loss"]) + 1)
    return "step", run.steps
