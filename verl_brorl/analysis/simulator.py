"""BroRL's token-level simulator: one softmax over a vocabulary, trained on N draws a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax

from verl_brorl.core.mass_balance import MassBalance, expected_unsampled_square, mass_balance
from verl_brorl.errors import UsageError

CORRECT_LOGIT = 3.0
ANCHOR_LOGIT = 5.0
MAX_VALUES_OF_N = 20
MAX_WORK = 10**11  # tokens x steps x values of N: some 150 times that of the defaults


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
    """One simulation for each N, all from the same seed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # AdamW's step is brief, and torch's other threads would spin while numpy works.
    try:
        return [_train(rollouts, settings, on_step) for rollouts in settings.rollouts]
    finally:
        torch.set_num_threads(threads)


def _train(rollouts: int, settings: SimulationOptions, on_step: Callable[[], object]) -> Simulation:
    """Each step draws N tokens, subtracts their mean reward, and takes an AdamW step on -(1/N) sum_draws r p."""
    rng = np.random.default_rng(settings.seed)
    correct = np.arange(settings.vocabulary) < settings.correct
    rewards = np.where(correct, 1.0, -1.0)
    logits = np.where(correct, CORRECT_LOGIT, 0.0)
    logits[0] = ANCHOR_LOGIT
    parameter = torch.from_numpy(logits)  # Shares its memory with `logits`.
    optimiser = torch.optim.AdamW([parameter], lr=settings.lr, weight_decay=settings.weight_decay, fused=True)

    start = p = softmax(logits)
    curves, terms = np.empty((settings.steps + 1, 3)), np.empty((settings.steps, 3))
    curves[0] = _progress(p[: settings.correct], start[: settings.correct])
    for step in range(settings.steps):
        counts = _draw_counts(rng, p, rollouts)
        baseline = 2 * counts[: settings.correct].sum() / rollouts - 1
        terms[step] = mass_balance(p, correct, counts > 0, reward_correct=1 - baseline, reward_wrong=-1 - baseline)
        parameter.grad = torch.from_numpy(_logit_gradient(p, counts * (rewards - baseline) / rollouts))
        optimiser.step()
        p = softmax(logits)
        curves[step + 1] = _progress(p[: settings.correct], start[: settings.correct])
        on_step()
    unsampled_share = float(expected_unsampled_square(start, rollouts).sum() / np.square(start).sum())
    return Simulation(rollouts, curves[:, 0], curves[:, 1], curves[:, 2], terms, unsampled_share)


def _draw_counts(rng: np.random.Generator, p: np.ndarray, draws: int) -> np.ndarray:
    """How often each token is drawn. `multinomial` costs the same at any N, but is slow for each token."""
    if draws > len(p):
        return rng.multinomial(draws, p)
    edges = np.cumsum(p)  # As `rng.choice` does, but sorted draws are found several times faster.
    return np.bincount(edges.searchsorted(np.sort(rng.random(draws)) * edges[-1]), minlength=len(p))


def _logit_gradient(p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """d/dz_j of -sum_i w_i p_i, with p = softmax(z), is p_j (sum_i w_i p_i - w_j)."""
    return p * ((weights * p).sum() - weights)


def _progress(p: np.ndarray, start: np.ndarray) -> tuple[float, float, float]:
    """Of the correct tokens: their mass, the share above their starting probability, and the largest fall below it."""
    return p.sum(), float(np.mean(p > start)), max(0.0, (start - p).max())
