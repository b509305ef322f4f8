"""Each config's learning curve, with a band over its seeds."""

from typing import TYPE_CHECKING

import numpy as np

from abreast.searching._reports import Results, varied_labels
from abreast.storage import FilePath
from abreast.support import checked_count, one_line
from abreast.training import finish_figure, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = 10  # that are easy to tell apart


def curves(found: Results, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation over seeds, each of shape `(epochs, configs)`.

    A member that has no value in an epoch counts with its latest, so that a curve does not jump
    when one seed has nothing to report, or has stopped. A curve ends with its config's last value.
    """
    values = found.run.history[name]
    epochs, has_value = np.arange(len(values))[:, None], ~np.isnan(values)
    latest = np.maximum.accumulate(np.where(has_value, epochs, 0))
    shape = len(values), len(found.configs), len(found.folds or ()) or 1, -1
    held = np.take_along_axis(values, latest, 0).reshape(shape)
    is_over = epochs > latest[-1].reshape(len(found.configs), -1).max(1)
    held[is_over] = np.nan
    parts = held.mean(2) if held.shape[3] > 1 else held[..., 0]  # with one seed, over the folds
    with np.errstate(invalid="ignore"):
        return parts.mean(2), parts.std(2)


def plot_curves(found: Results, path: FilePath | None, name: str | None, k: int | None) -> "Figure":
    run = found.run
    if (name := str(run.monitor) if name is None else name) not in run.history:
        raise ValueError(f"`name` is {name!r}, but the history holds {list(run.history)}.")
    shown = found.ranking[: None if k is None else checked_count("k", k)]
    means, deviations = curves(found, name)
    ends = np.arange(1, len(means) + 1) if run.steps is None else run.steps
    figure, (axes,) = panels("Search.plot_curves", 1, (9, 4.5))
    lines = []
    for place, config in enumerate(shown):
        mean, deviation = means[:, config], deviations[:, config]
        colour = f"C{place}" if place < _COLOURS else "silver"
        order = 2 - place / len(shown)  # the best lie on top
        marker = "o" if np.isfinite(mean).sum() == 1 else None  # a line of one point is not drawn
        lines += axes.plot(ends, mean, color=colour, linewidth=1.4, marker=marker, zorder=order)
        axes.fill_between(ends, mean - deviation, mean + deviation, color=colour, alpha=0.15, lw=0)
    axes.set(xlabel="epoch" if run.steps is None else "step", ylabel=one_line(name))
    # Matplotlib 3.9 leaves out a label that is given with a leading underscore.
    blanks, labels = [" "] * len(lines[:_COLOURS]), varied_labels(found.configs)
    legend = figure.legend(lines[:_COLOURS], blanks, loc="outside right upper", fontsize="small")
    for text, config in zip(legend.get_texts(), shown, strict=False):
        text.set_text(
            labels[config]
            + " (halved)" * (config in found.halved)
            + " (failed)" * (config in found.failed)
        )
    return finish_figure(figure, path)
