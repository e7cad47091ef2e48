"""The simulator's plot: three curves for each N, and the make-up of its mass balance."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from verl_brorl.analysis.simulator import Simulation
from verl_brorl.analysis.style import COLOURS, tidy
from verl_brorl.output_files import write_whole

SUFFIXES = (".png", ".svg", ".pdf")

_MAX_POINTS = 2000  # of a curve: several for each pixel of its panel
_CURVE_TITLES = ("Correct mass", "Correct tokens above their start", "Worst drop of a correct token")
_TERM_COLOURS = {"sampled correct": "#374151", "sampled wrong": "#9ca3af", "unsampled coupling": "#eab308"}


def write_plot(simulations: Sequence[Simulation], out: Path) -> None:
    figure = Figure(figsize=(11, 8), layout="constrained")
    *panels, balance = figure.subplots(2, 2).flat
    for simulation, colour in zip(simulations, COLOURS, strict=False):
        curves = (simulation.correct_mass, simulation.improved_share, simulation.worst_drop)
        for axes, curve in zip(panels, curves, strict=True):
            steps = np.linspace(0, len(curve) - 1, min(len(curve), _MAX_POINTS)).round().astype(int)
            axes.plot(steps, curve[steps], color=colour, label=f"N = {simulation.rollouts:,}")
    for axes, title in zip(panels, _CURVE_TITLES, strict=True):
        axes.set(title=title, xlabel="step")
        tidy(axes)
    panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=panels[0].get_lines(), loc="outside upper center", ncols=7, frameon=False)
    _plot_terms(balance, simulations)
    image = BytesIO()
    figure.savefig(image, format=out.suffix[1:].lower(), dpi=110)
    write_whole(out, image.getvalue())


def _plot_terms(axes: Axes, simulations: Sequence[Simulation]) -> None:
    """As shares, because the terms grow by orders of magnitude from one N to the next."""
    means = np.array([simulation.terms.mean(axis=0) for simulation in simulations])
    totals = np.abs(means).sum(axis=1, keepdims=True)
    shares = means / np.where(totals > 0, totals, 1)
    places = np.arange(len(simulations))
    for index, (name, colour) in enumerate(_TERM_COLOURS.items()):
        axes.bar(places + 0.27 * (index - 1), shares[:, index], 0.25, color=colour, label=name)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xticks(places, [f"{each.rollouts:,}" for each in simulations], rotation=90 * (len(places) > 7))
    axes.set(title="Mean mass-balance terms (a proxy for AdamW)", xlabel="N", ylabel="share of the three terms' size")
    axes.set_ylim(top=1.2)  # Room for the legend.
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=3, loc="upper center", fontsize="small", columnspacing=1)
    tidy(axes)
