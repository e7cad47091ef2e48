"""BroRL's token-level simulator: one softmax over a vocabulary, trained on N draws a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import softmax

from verl_brorl.analysis.plots import COLOURS, tidy
from verl_brorl.core.mass_balance import MassBalance, expected_unsampled_square, mass_balance
from verl_brorl.errors import UsageError
from verl_brorl.files.writing import write_atomically

CORRECT_LOGIT = 3.0
ANCHOR_LOGIT = 5.0
MAX_VALUES_OF_N = 20
MAX_WORK = 10**11  # tokens x steps x values of N: some 150 times that of the defaults

SUFFIXES = (".png", ".svg", ".pdf")

_MAX_POINTS = 2000  # of a curve: several for each pixel of its panel
_CURVE_TITLES = ("Correct mass", "Correct tokens above their start", "Worst drop of a correct token")
_TERM_COLOURS = {"sampled correct": "#374151", "sampled wrong": "#9ca3af", "unsampled coupling": "#eab308"}


@dataclass(frozen=True)
class SimulationOptions:
    """The flags of `verl-brorl simulate`, which holds their defaults."""

    rollouts: Sequence[int]
    vocabulary: int
    correct: int
    steps: int
    lr: float
    weight_decay: float
    seed: int

    def __post_init__(self) -> None:
        if not 1 <= len(self.rollouts) <= MAX_VALUES_OF_N:
            raise UsageError(f"--rollouts takes 1 to {MAX_VALUES_OF_N} values, not {len(self.rollouts)}")
        for flag, value, low, high in [
            *(("rollouts", n, 1, 10**9) for n in self.rollouts),
            ("vocabulary", self.vocabulary, 2, 10**7),
            ("correct", self.correct, 1, self.vocabulary - 1),
            ("steps", self.steps, 1, 10**6),
            ("lr", self.lr, 0, 1),
            ("weight-decay", self.weight_decay, 0, 1),
            ("seed", self.seed, 0, 2**32 - 1),
        ]:
            if not low <= value <= high:
                raise UsageError(f"--{flag} must lie between {low:,} and {high:,}, not {value:,}")
        if (work := self.vocabulary * self.steps * len(self.rollouts)) > MAX_WORK:
            raise UsageError(
                f"--vocabulary x --steps x the number of --rollouts values must be at most {MAX_WORK:,}, "
                f"not {work:,}. Lower one of them"
            )


@dataclass(frozen=True)
class Simulation:
    """One value of N. The first three curves start before the first step; `terms` has a row for each step."""

    rollouts: int
    correct_mass: np.ndarray
    improved_share: np.ndarray
    worst_drop: np.ndarray
    terms: np.ndarray
    unsampled_share: float

    def summary(self) -> dict[str, float]:
        """Returns the simulation's final figures and mean mass-balance terms, by name."""
        return {
            "rollouts": self.rollouts,
            "initial_correct_mass": float(self.correct_mass[0]),
            "correct_mass": float(self.correct_mass[-1]),
            "improved_share": float(self.improved_share[-1]),
            "worst_drop": float(self.worst_drop[-1]),
            "unsampled_share": self.unsampled_share,
            **dict(zip(MassBalance._fields, self.terms.mean(axis=0).tolist(), strict=True)),
            "negative_balance_share": float(np.mean(self.terms.sum(axis=1) < 0)),
        }


def simulate(settings: SimulationOptions, on_step: Callable[[], object] = lambda: None) -> list[Simulation]:
    """Runs one simulation for each number of rollouts N, all from the same seed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # AdamW's step is brief, and torch's other threads would spin while numpy works.
    try:
        return [_train(rollouts, settings, on_step) for rollouts in settings.rollouts]
    finally:
        torch.set_num_threads(threads)


def _train(rollouts: int, settings: SimulationOptions, on_step: Callable[[], object]) -> Simulation:
    """Trains the softmax with N rollouts a step, and returns its curves.

    Each step draws N tokens, subtracts their mean reward, and takes an AdamW step on -(1/N) sum_draws r p.
    """
    rng = np.random.default_rng(settings.seed)
    correct = np.arange(settings.vocabulary) < settings.correct
    rewards = np.where(correct, 1.0, -1.0)
    logits = np.where(correct, CORRECT_LOGIT, 0.0)
    logits[0] = ANCHOR_LOGIT
    parameter = torch.from_numpy(logits)  # Shares its memory with `logits`.
    optimiser = torch.optim.AdamW([parameter], lr=settings.lr, weight_decay=settings.weight_decay, fused=True)

    start = p = softmax(logits)
    curves, terms = np.empty((settings.steps + 1, 3)), np.empty((settings.steps, 3))
    curves[0] = _correct_token_stats(p[: settings.correct], start[: settings.correct])
    for step in range(settings.steps):
        counts = _draw_counts(rng, p, rollouts)
        baseline = 2 * counts[: settings.correct].sum() / rollouts - 1
        terms[step] = mass_balance(p, correct, counts > 0, reward_correct=1 - baseline, reward_wrong=-1 - baseline)
        parameter.grad = torch.from_numpy(_logit_gradient(p, counts * (rewards - baseline) / rollouts))
        optimiser.step()
        p = softmax(logits)
        curves[step + 1] = _correct_token_stats(p[: settings.correct], start[: settings.correct])
        on_step()
    unsampled_share = float(expected_unsampled_square(start, rollouts).sum() / np.square(start).sum())
    return Simulation(rollouts, curves[:, 0], curves[:, 1], curves[:, 2], terms, unsampled_share)


def _draw_counts(rng: np.random.Generator, p: np.ndarray, draws: int) -> np.ndarray:
    """Samples `draws` tokens from `p`, and returns how often each came.

    `multinomial` costs the same at any N, but is slow for each token.
    """
    if draws > len(p):
        return rng.multinomial(draws, p)
    edges = np.cumsum(p)  # As `rng.choice` does, but sorted draws are found several times faster.
    return np.bincount(edges.searchsorted(np.sort(rng.random(draws)) * edges[-1]), minlength=len(p))


def _logit_gradient(p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns d/dz_j of -sum_i w_i p_i, with p = softmax(z), which is p_j (sum_i w_i p_i - w_j)."""
    return p * ((weights * p).sum() - weights)


def _correct_token_stats(p: np.ndarray, start: np.ndarray) -> tuple[float, float, float]:
    """Returns the correct tokens' mass, the share of them above their starting probability, and their largest fall."""
    return p.sum(), float(np.mean(p > start)), max(0.0, (start - p).max())


def write_plot(simulations: Sequence[Simulation], out: Path) -> None:
    """Writes the simulator's plot: three curves for each N, and the make-up of its mass balance."""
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
    write_atomically(out, image.getvalue())


def _plot_terms(axes: Axes, simulations: Sequence[Simulation]) -> None:
    """Draws each N's three mass-balance terms as bars.

    They are shares, because the terms grow by orders of magnitude from one N to the next.
    """
    means = np.array([simulation.terms.mean(axis=0) for simulation in simulations])
    totals = np.abs(means).sum(axis=1, keepdims=True)
    shares = means / np.where(totals > 0, totals, 1)
    places = np.arange(len(simulations))
    for index, (name, colour) in enumerate(_TERM_COLOURS.items()):
        axes.bar(places + 0.27 * (index - 1), shares[:, index], 0.25, color=colour, label=name)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xticks(places, [f"{each.rollouts:,}" for each in simulations], rotation=90 if len(places) > 7 else 0)
    axes.set(title="Mean mass-balance terms (a proxy for AdamW)", xlabel="N", ylabel="share of the three terms' size")
    axes.set_ylim(top=1.2)  # Room for the legend.
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, ncols=3, loc="upper center", fontsize="small", columnspacing=1)
    tidy(axes)
