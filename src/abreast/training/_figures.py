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
    """Saves it to any `path`."""
    # By itself, a notebook shows a figure only once pyplot has drawn one.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    if path is not None:
        resolve(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(resolve(path), dpi=120)
    return figure


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
