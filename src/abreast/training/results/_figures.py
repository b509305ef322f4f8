"""What the figures of a run and of a search have in common."""

import functools
import io
import math
from typing import TYPE_CHECKING

from abreast.storage import FilePath, resolve
from abreast.support import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 3


def panels(feature: str, count: int, inches: tuple[float, float]) -> tuple["Figure", list["Axes"]]:
    """A figure with that many panels, each of that width and height."""
    with needs_extra("plot", feature):
        from matplotlib.figure import Figure

    columns = min(count, _PANELS_IN_A_ROW)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(inches[0] * columns, inches[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def finish_figure(figure: "Figure", path: FilePath | None) -> "Figure":
    """Has its labels drawn as they are written, and saves it to any `path`."""
    _switch_off_math(figure)
    # By itself, a notebook shows a figure only once pyplot has drawn one.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    if path is not None:
        resolve(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(resolve(path), dpi=120)
    return figure


def _switch_off_math(figure: "Figure") -> None:
    """Users' names may hold dollars. Only the numbers on an axis, such as 10^3, stay formulas."""
    from matplotlib.text import Text
    from matplotlib.ticker import LogFormatter, ScalarFormatter

    numbers: set[object] = set()
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        numbers |= {axis.get_offset_text(), *(tick.label1 for tick in axis.get_minor_ticks())}
        if isinstance(axis.get_major_formatter(), LogFormatter | ScalarFormatter):
            numbers |= {tick.label1 for tick in axis.get_major_ticks()}
    for text in figure.findobj(Text):
        if text not in numbers:
            text.set(parse_math=False, usetex=False)


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
