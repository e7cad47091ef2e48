"""Draws a report's figures, as SVG for the page and as PDF. Each is a row of panels under its own legend."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from verl_brorl.text.terminal import abridged, printable

_PAIRS = [to_hex(colormaps["tab20"](index)) for index in range(20)]
COLOURS = _PAIRS[0::2] + _PAIRS[1::2]  # The ten strong ones first.

PANELS_IN_A_ROW = 3
_LONGEST_NAME = 46
_IN_A_LEGENDS_ROW = 4
# A user's `$` is no mathematics. The browser sets an SVG's text, so it shows scripts that matplotlib's font lacks.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "pdf.fonttype": 42, "axes.titlesize": 11}


class Line(NamedTuple):
    method: str
    x: np.ndarray
    y: np.ndarray
    band: np.ndarray | None  # its lower and its upper edge, which are NaN where it has none
    stars: np.ndarray  # the x and y of scores with missing samples or the verifier's faults
    is_dashed: bool = False
    is_pooled: bool = False


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str | None  # None for a share, which is shown in percent
    lines: list[Line]
    mark: float | None = None  # the x at which the methods are compared
    unit: float = 1  # of x, in that of the cost


def tidy(axes: Axes) -> None:
    """Removes the top and right borders of the axes, and draws a light horizontal grid."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


def as_svg(panels: Sequence[Panel], methods: Sequence[str]) -> bytes:
    """Draws a row of panels as SVG. A method's place in `methods` gives its colour."""
    with _plot_style():
        _draw_figure(panels, methods).savefig(image := BytesIO(), format="svg", metadata={"Date": None})
    return image.getvalue()


def as_pdf(figures: Sequence[Sequence[Panel]], methods: Sequence[str]) -> bytes:
    """Returns a PDF with a page for each figure."""
    with _plot_style(), PdfPages(document := BytesIO(), metadata={"CreationDate": None}) as pages:
        for panels in figures:
            pages.savefig(_draw_figure(panels, methods))
    return document.getvalue()


@contextmanager
def _plot_style() -> Iterator[None]:
    """Applies the report's matplotlib settings, and silences warnings of missing glyphs."""
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _short_label(text: str) -> str:
    """Returns the text made printable, and shortened to fit a title or a legend."""
    return abridged(printable(text), _LONGEST_NAME)


def _draw_figure(panels: Sequence[Panel], methods: Sequence[str]) -> Figure:
    """Draws the panels side by side, under a legend of the methods."""
    colours = dict(zip(methods, COLOURS, strict=False))
    drawn = [method for method in methods if any(line.method == method for each in panels for line in each.lines)]
    columns = min(
        _IN_A_LEGENDS_ROW, len(panels) * _LONGEST_NAME // max(len(_short_label(method)) + 6 for method in drawn) or 1
    )
    margin = 2 if len(panels) < PANELS_IN_A_ROW else 0
    size = 4 * len(panels) + margin, 3.2 + 0.22 * (len(drawn) // columns)
    figure = Figure(figsize=size, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for line in panel.lines:
            _draw_line(axes, line, colours[line.method])
        _format_axes(axes, panel)
    handles = {_short_label(method): Line2D([], [], color=colours[method], linewidth=2.5) for method in drawn}
    if any(panel.mark for panel in panels):
        handles["compared here"] = Line2D([], [], color="#6b7280", linestyle=":")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _draw_line(axes: Axes, line: Line, colour: str) -> None:
    """Draws a curve with its band, and stars the scores that have missing samples or verifier failures."""
    marker = "o" if len(line.x) <= (1 if line.is_pooled else 30) else ""
    style: dict[str, Any] = {
        "linestyle": "--" if line.is_dashed else "-",
        "linewidth": 1.4,
        "marker": marker,
        "markersize": 3.5,
    }
    axes.plot(line.x, line.y, color=colour, clip_on=False, **style)  # a score of 0 lies on the axis
    if line.band is not None and len(line.x) == 1:
        axes.vlines(line.x, *line.band, color=colour, alpha=0.4)
    elif line.band is not None:
        axes.fill_between(line.x, *line.band, color=colour, alpha=0.14, linewidth=0)
    if len(line.stars):
        x, y = line.stars.T
        axes.scatter(x, y, marker="*", s=90, color=colour, edgecolor="black", lw=0.5, zorder=3, clip_on=False)


def _format_axes(axes: Axes, panel: Panel) -> None:
    """Sets a panel's title, labels, limits and ticks, and marks the cost at which the methods are compared."""
    tidy(axes)
    axes.set(title=_short_label(panel.title), xlabel=panel.x_label, ylabel=panel.y_label)
    if panel.mark:
        axes.axvline(panel.mark, color="#6b7280", linestyle=":")
    if panel.x_label == "k":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(left=max(0, axes.get_xlim()[0]))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if panel.y_label is None:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, 0), min(high, 1))
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):zg}%")
