"""The study's plots, from the saved scores alone."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.study import runs
from benchmarks.study.arms import ARMS, CANDIDATES, CONTROLS, STUDIES
from verl_brorl.analysis.plots import COLOURS, tidy

_COST = "cost: rollouts plus rows trained on"
_OF_RECIPES = [name for name in ARMS if name not in ("grpo", *CONTROLS, *CANDIDATES, "my_adaptive")]
ONE_FLAG_TITLES = {
    "flag_maze": "MaxRL's maze, tiny model",
    "flag_sums": "Reasoning Gym's sums, SmolLM2-135M",
    "flag_puzzles": "Reasoning Gym's puzzles, SmolLM2-135M",
    "flag_cipher": "Our cipher, tiny model",
    "flag_multiplication": "Our multiplication, tiny model",
}


def _colour(arm):
    """The same in every plot. Arms with traces have panels of their own, and so can use the same colours."""
    if arm in CANDIDATES:
        return COLOURS[0]
    if arm not in _OF_RECIPES:
        return "grey" if arm == "my_grpo_small" else "black"
    alike = [name for name in _OF_RECIPES if ARMS[name].reads_traces == ARMS[arm].reads_traces]
    return COLOURS[alike.index(arm)]


def _draw(axes, name, arm, curves, measure):
    """The seeds' mean, in a band from the lowest to the highest."""
    costs = np.linspace(0, STUDIES[name].budget, 201)
    values = np.array([curve.at(costs, measure) for curve in curves])
    axes.plot(costs, values.mean(0), color=_colour(arm), label=runs.label(arm))
    axes.fill_between(costs, values.min(0), values.max(0), color=_colour(arm), alpha=0.1, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)


def _png(figure):
    figure.savefig(image := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
    return image.getvalue()


def of_study(name, arms):
    kinds = {"without traces": [arm for arm in arms if not ARMS[arm].reads_traces]}
    if with_traces := [arm for arm in arms if ARMS[arm].reads_traces]:
        kinds["with traces"] = ["grpo", *with_traces] if "grpo" in arms else with_traces
    figure = Figure(figsize=(11, 3.6 * len(kinds)), layout="constrained")
    for panels, (kind, shown) in zip(figure.subplots(len(kinds), 2, squeeze=False), kinds.items(), strict=True):
        for axes, measure in zip(panels, runs.MEASURES, strict=True):
            for arm in shown:
                _draw(axes, name, arm, arms[arm][1], measure)
            title = measure.replace("@k", f"@{STUDIES[name].task.samples}")
            axes.set(title=f"{title}, {kind}", xlabel=_COST, ylabel="held-out problems, %")
        if shown:
            panels[1].legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return _png(figure)


def one_flag(studies):
    """A GRPO command with and without the flag. A line has its name at its end."""
    figure = Figure(figsize=(10, 3.1 * len(studies)), layout="constrained")
    rows = figure.subplots(len(studies), 2, squeeze=False, gridspec_kw={"hspace": 0.06})
    for panels, (name, arms) in zip(rows, studies.items(), strict=True):
        for axes, measure in zip(panels, runs.MEASURES, strict=True):
            for arm, (_, curves) in arms.items():
                _draw(axes, name, arm, curves, measure)
            shown = measure.replace("@k", f"@{STUDIES[name].task.samples}")
            axes.set(title=f"{ONE_FLAG_TITLES[name]}\n{shown}, %", xlabel=_COST, ylim=(0, 1.08 * axes.get_ylim()[1]))
            _name_ends(axes)
    return _png(figure)


def _name_ends(axes):
    gap, height = 0.08 * axes.get_ylim()[1], -np.inf
    for line in sorted(axes.lines, key=lambda line: line.get_ydata()[-1]):
        height = max(line.get_ydata()[-1], height + gap)
        axes.text(line.get_xdata()[-1], height, f" {line.get_label()}", color=line.get_color(), va="center")
