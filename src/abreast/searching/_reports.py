"""A search as a table, as HTML, as a DataFrame or as a figure."""

import dataclasses
import html
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from abreast.searching._folds import Fold
from abreast.searching.configs import Config, entry_names
from abreast.storage import FilePath
from abreast.support import distinct_labels, format_table, label, needs_extra, one_line
from abreast.training import Run, finish_figure, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

_LOG_SCALE_RATIO = 10
_MOST_TICKS = 5


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Results:
    """The fields of a `Search`, which documents them."""

    configs: list[Config]
    scores: np.ndarray
    spreads: np.ndarray
    ranking: list[int]
    failed: list[int]
    halved: list[int]
    folds: list[Fold] | None
    run: Run


def table(found: Results, shown: int) -> str:
    more = _more(found, shown)
    return format_table(_rows(found, shown)) + (more and f"\n{more}")


def as_html(found: Results, shown: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    heading, *rows = _rows(found, shown)
    body, more = "".join(line("td", row) for row in rows), _more(found, shown)
    text = f"<table><thead>{line('th', heading)}</thead><tbody>{body}</tbody></table>"
    return text + (more and f"<p>{more}</p>")


def frame(found: Results) -> "DataFrame":
    with needs_extra("pandas", "Search.to_frame"):
        import pandas as pd

    scores = {"score": found.scores, "spread": found.spreads, "place": np.argsort(found.ranking)}
    measures = [(str(found.run.monitor), found.scores), *_metrics(found).items()]
    endings = {**_seed_spreads(found), **_lengths(found), "status": _statuses(found)}
    columns = pd.DataFrame(found.configs, index=pd.RangeIndex(len(found.configs), name="config"))
    for name in entry_names(found.configs):
        given = [config[name] for config in found.configs if name in config]
        # pandas would turn None into NaN, and integers beside NaN into floats.
        has_gaps = len(given) < len(found.configs)
        if any(value is None or (has_gaps and type(value) is int) for value in given):
            cells = [config.get(name, np.nan) for config in found.configs]
            columns[name] = pd.Series(cells, columns.index, object)
    for name, values in *scores.items(), *endings.items(), *measures:
        columns[f"search.{name}" if name in columns else name] = values
    return columns


def plot(found: Results, path: FilePath | None) -> "Figure":
    configs = found.configs
    names = [n for n in entry_names(configs) if len(set(_labels(configs, n))) > 1]
    if not names:
        raise ValueError("There is nothing to plot, since no entry differs between the configs.")
    figure, all_axes = panels("Search.plot", len(names), (4.5, 3.2))
    best, *others = found.ranking
    groups = {
        "halved": ([i for i in others if i in found.halved], "silver"),
        "trained": ([i for i in others if i not in found.halved], "tab:blue"),
        "best": ([best], "tab:red"),
    }
    for axes, name in zip(all_axes, names, strict=True):
        places = _places(axes, configs, name)
        for title, (chosen, color) in groups.items():
            if chosen:
                points = places[chosen], found.scores[chosen], found.spreads[chosen]
                axes.errorbar(*points, fmt="o", color=color, elinewidth=0.6, label=title)
        is_log = found.run.mode == "min" and _spans_decades(found.scores)
        axes.set(xlabel=one_line(name), ylabel=found.run.monitor)
        axes.set_yscale("log" if is_log else "linear")
    all_axes[0].legend(fontsize="small")
    if found.failed:
        figure.suptitle(f"{len(found.failed)} of {len(configs)} configs failed, and are not shown")
    return finish_figure(figure, path)


def _places(axes: "Axes", configs: Sequence[Config], name: str) -> np.ndarray:
    """Where the configs are along the entry's axis, which it sets up for numbers or for names."""
    values = [config.get(name) for config in configs]
    numbers = np.array(
        [value if type(value) in (int, float) else np.nan for value in values], float
    )
    if np.isfinite(numbers[[name in config for config in configs]]).all():
        axes.set_xscale("log" if _spans_decades(numbers) else "linear")
        if len(ticks := np.unique(numbers[np.isfinite(numbers)])) <= _MOST_TICKS:
            axes.set_xticks(ticks, distinct_labels(ticks))
            axes.minorticks_off()
        return numbers
    labels = _labels(configs, name)
    names = list(dict.fromkeys(labels[i] for i in np.lexsort([np.array(labels), numbers])))
    axes.set_xticks(range(len(names)), [text or "(not given)" for text in names])
    axes.set_xlim(-0.5, len(names) - 0.5)
    return np.array(list(map(names.index, labels)))


def _labels(configs: Sequence[Config], name: str) -> list[str]:
    """Of each config's entry of that name. Only a config that lacks it has an empty one."""
    labels = iter(distinct_labels(config[name] for config in configs if name in config))
    return [(next(labels) or "''") if name in config else "" for config in configs]


def varied_labels(configs: Sequence[Config]) -> list[str]:
    """For each config, its index and the entries in which some configs differ."""
    columns = {one_line(name): _labels(configs, name) for name in entry_names(configs)}
    varied = {name: texts for name, texts in columns.items() if len(set(texts)) > 1}
    return [
        f"{i}: " + ", ".join(f"{name}={texts[i]}" for name, texts in varied.items() if texts[i])
        for i in range(len(configs))
    ]


def _spans_decades(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(finite.size and finite.min() > 0 and finite.max() > _LOG_SCALE_RATIO * finite.min())


def _rows(found: Results, shown: int) -> list[list[str]]:
    """A heading, and the best configs."""
    names = entry_names(found.configs)
    columns = [(str(found.run.monitor), found.scores)]
    if len(found.run.scores) > len(found.configs):
        columns.append(("spread", found.spreads))
    for more in _seed_spreads, _metrics, _lengths:
        columns += more(found).items()
    columns.append(("status", _statuses(found)))
    rows = [["config", *names, *(name for name, _ in columns)]]
    labels = [_labels(found.configs, name) for name in names]
    for index in found.ranking[:shown]:
        entries = [column[index] for column in labels]
        rows.append([str(index), *entries, *(label(values[index]) for _, values in columns)])
    return rows


def _more(found: Results, shown: int) -> str:
    return f"... and {len(found.configs) - shown} more" if shown < len(found.configs) else ""


def _by_config(found: Results, values: np.ndarray) -> np.ndarray:
    return values.reshape(len(found.configs), -1)


def _metrics(found: Results) -> dict[str, np.ndarray]:
    is_scored = ~np.isnan(found.scores)
    return {
        name: np.where(is_scored, _by_config(found, values).mean(1), np.nan)
        for name, values in found.run.metrics.items()
        if name != found.run.monitor
    }


def _seed_spreads(found: Results) -> dict[str, np.ndarray]:
    """Where `spreads` is over the folds, the deviation over the seeds of a mean over the folds."""
    scores = found.run.scores.reshape(len(found.configs), len(found.folds or ()) or 1, -1)
    if min(scores.shape[1:]) == 1:
        return {}
    is_scored = ~np.isnan(found.scores)[:, None, None]
    return {"seed_spread": np.where(is_scored, scores, np.nan).mean(1).std(1)}


def _lengths(found: Results) -> dict[str, np.ndarray]:
    """The epochs, or for a sweep the steps, of each config's longest-trained member."""
    run = found.run
    if run.steps is not None and run.lengths is not None:
        return {"steps": _by_config(found, run.lengths).max(1)}
    return {"epochs": _by_config(found, (~np.isnan(run.history["loss"])).sum(0)).max(1)}


def _statuses(found: Results) -> np.ndarray:
    statuses = dict.fromkeys(found.halved, "halved") | dict.fromkeys(found.failed, "failed")
    return np.array([statuses.get(index, "") for index in range(len(found.configs))])
