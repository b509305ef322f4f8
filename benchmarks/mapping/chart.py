"""The README's chart: what each way of mapping costs, as a multiple of "auto"."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

RIVALS = {"vmap": "jax.vmap", "lax.map": "lax.map", "loop": "Python loop"}


def draw(panels, path):
    """`panels` is `{panel: {workload: {contender: seconds}}}`."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (panel, workloads) in zip(all_axes, panels.items(), strict=True):
        rows = np.arange(len(workloads))
        for place, (name, label) in enumerate(RIVALS.items()):
            ratios = np.array([times[name] / times["auto"] for times in workloads.values()])
            axes.barh(rows + 0.27 * (place - 1), ratios - 1, 0.25, left=1, label=label)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel=f"{panel}, as a multiple of abreast's")
        axes.set_yticks(rows, workloads)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
        axes.use_sticky_edges = False
    all_axes[0].invert_yaxis()
    all_axes[0].legend(loc="upper right")
    figure.savefig(path, dpi=110)
