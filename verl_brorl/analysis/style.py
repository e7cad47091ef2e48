"""The look that all plots share."""

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

_PAIRS = [to_hex(colormaps["tab20"](index)) for index in range(20)]
COLOURS = _PAIRS[0::2] + _PAIRS[1::2]  # The ten strong ones first.


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)
