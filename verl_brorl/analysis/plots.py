"""The report's plots, as SVG. A method is known in them by its colour.

No user's text reaches matplotlib, which would read `$` as mathematics and lacks most scripts. Names go in captions.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from verl_brorl.analysis.runs import TIME, Cost, Run, by_method
from verl_brorl.analysis.scores import Pairing, mean_with_margin
from verl_brorl.analysis.summaries import problem_count
from verl_brorl.core.coverage import powers_of_two

_PAIRS = [to_hex(colormaps["tab20"](index)) for index in range(20)]
COLOURS = _PAIRS[0::2] + _PAIRS[1::2]  # The ten strong ones first.

MAX_POINTS = 500  # of one curve


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.set_axisbelow(True)


class Point(NamedTuple):
    value: float
    margin: float = 0.0  # half of its interval
    has_gaps: bool = False


Curve = Mapping[int, Point]  # by step


def _colours(runs: Sequence[Run]) -> list[str]:
    colours = dict(zip(by_method(runs), COLOURS, strict=False))
    return [colours[run.method] for run in runs]


def pass_curves(runs: Sequence[Run], pairings: Sequence[Pairing | None]) -> bytes:
    """`pairings` has an entry for each run, which is None where the run lacks the source."""
    axes = _axes()
    for run, pairing, colour in zip(runs, pairings, _colours(runs), strict=True):
        if pairing is None:
            continue
        ks = pairing.ks
        for counts, line, fill in ((pairing.before, "--", "white"), (pairing.after, "-", colour)):
            if counts:
                points = [mean_with_margin([counts], k) for k in ks]
                if run.group or (counts is pairing.before and pairing.after):  # many bands would hide the lines
                    points = [(mean, 0.0) for mean, _ in points]
                _draw(axes, ks, points, colour, linestyle=line, marker="o", markersize=5, markerfacecolor=fill)
    ticks = powers_of_two(max(pairing.ks[-1] for pairing in pairings if pairing))
    ticks = ticks[:: 1 if len(ticks) <= 10 else 2]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [str(k) for k in ticks])
    axes.minorticks_off()
    axes.set_xlabel("k")
    return _svg(_in_percent(axes, "pass@k"))


def solved_at_one_end(runs: Sequence[Run], pairings: Sequence[Pairing | None]) -> bytes:
    axes = _axes()
    shown = [(each, colour) for each, colour in zip(pairings, _colours(runs), strict=True) if each and each.paired]
    width = 0.7 / len(shown)
    for index, (pairing, colour) in enumerate(shown):
        counts = pairing.only_after_and_before()
        bars = axes.bar(np.arange(2) + (index - (len(shown) - 1) / 2) * width, counts, 0.9 * width, color=colour)
        axes.bar_label(bars, [problem_count(count) for count in counts], padding=2, rotation=90 * (len(shown) > 4))
    axes.set_xticks([0, 1], ["only after", "only before"])
    ks = [str(pairing.ks[-1]) for pairing, _ in shown]
    axes.set_xlabel(f"at k = {ks[0]}" if len(set(ks)) == 1 else f"at k = {', '.join(ks)} in turn")
    axes.set(ylabel="problems", ylim=(0, max(1, 1.1 * axes.get_ylim()[1])))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))
    return _svg(axes)


def curves(
    runs: Sequence[Run], figures: Sequence[Curve], against: Cost | None, measure: str, is_share: bool = True
) -> bytes:
    """Against a cost, or else against steps. `figures` has an entry for each run."""
    axes, unit, scale = _axes(), against.label if against else "steps", 1
    spent = [
        run.spent_by(sorted(each), against) if against else sorted(each)
        for run, each in zip(runs, figures, strict=True)
    ]
    if against is TIME:
        longest = max(max(each, default=0) for each in spent)
        unit, scale = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
    seeds = defaultdict(list)
    for curve, costs, colour in zip(figures, spent, _colours(runs), strict=True):
        if curve:
            seeds[colour].append(np.column_stack([np.array(costs) / scale, [curve[step] for step in sorted(curve)]]))
    for colour, lines in seeds.items():
        for line in _pooled(lines):
            marker = "o" if len(line) <= 30 and (len(lines) == 1 or len(line) == 1) else ""
            _draw(axes, line[:, 0], line[:, 1:3], colour, linewidth=1.3, marker=marker, markersize=4)
        if len(marked := np.concatenate([line[line[:, 3] > 0, :2] for line in lines])):
            x, y = marked.T
            axes.scatter(x, y, marker="*", s=90, color=colour, edgecolor="black", lw=0.5, zorder=3, clip_on=False)
    axes.set_xlabel(f"{unit} of training" if against is TIME else unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=against is not TIME, min_n_ticks=1))
    if against is not TIME:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(ylabel=measure, ylim=(max(0, axes.get_ylim()[0]), None), xlim=(max(0, axes.get_xlim()[0]), None))
    return _svg(_in_percent(axes, measure) if is_share else axes)


def _pooled(lines: list[np.ndarray]) -> list[np.ndarray]:
    """The seeds' mean and standard deviation, over the range that all of them cover. Without one they stay apart."""
    start, end = max(line[0, 0] for line in lines), min(line[-1, 0] for line in lines)
    if len(lines) == 1 or start > end:
        return lines
    x = np.unique(np.concatenate([line[:, 0] for line in lines]).clip(start, end))
    x = np.linspace(start, end, MAX_POINTS) if len(x) > MAX_POINTS else x
    values = np.array([np.interp(x, line[:, 0], line[:, 1]) for line in lines])
    return [np.column_stack([x, values.mean(0), values.std(0, ddof=1)])]


def _draw(axes: Axes, x: Any, points: Any, colour: str, **style: Any) -> None:
    means, margins = np.array(points).reshape(-1, 2).T
    axes.plot(x, means, color=colour, clip_on=False, **style)  # a score of 0 lies on the axis
    if len(means) == 1 and margins.any():
        axes.vlines(x, means - margins, means + margins, color=colour, alpha=0.4)
    elif margins.any():
        axes.fill_between(x, means - margins, means + margins, color=colour, alpha=0.12, linewidth=0)


def cap_curves(runs: Sequence[Run], caps: Sequence[Curve]) -> bytes:
    """`caps` has an entry for each run, which is empty where its groups did not grow."""
    axes = _axes()
    for cap, colour in zip(caps, _colours(runs), strict=True):
        steps, marker = sorted(cap), "o" if len(cap) <= 30 else ""
        axes.plot(steps, [cap[step].value for step in steps], color=colour, linewidth=1.3, marker=marker, markersize=4)
    values = [point.value for cap in caps for point in cap.values()]
    axes.set_yscale("log", base=2)
    axes.set(xlabel="steps", ylabel="rollouts a prompt, at most", ylim=(min(values) / 2, max(values) * 2))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:g}")
    return _svg(axes)


def _axes() -> Axes:
    axes = Figure(figsize=(4.6, 3.1)).add_axes((0.17, 0.16, 0.79, 0.8))
    tidy(axes)
    return axes


def _in_percent(axes: Axes, measure: str) -> Axes:
    low, high = axes.get_ylim()
    axes.set(ylabel=measure, ylim=(max(low, 0), min(high, 1)))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):zg}%")
    return axes


def _svg(axes: Axes) -> bytes:
    image = BytesIO()
    cast(Figure, axes.figure).savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()
