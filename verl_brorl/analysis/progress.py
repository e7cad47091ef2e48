"""Whether a run still improves in its second half. No rise is no proof of a stall, so each trend has an interval."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from verl_brorl.analysis.advice import advice
from verl_brorl.analysis.comparisons import points
from verl_brorl.analysis.runs import Run, sampled_differently
from verl_brorl.analysis.scores import pair_up, pass_rates
from verl_brorl.text.terminal import Table

_FEWEST_STEPS = _FEWEST_PROBLEMS = 20
_FLAT = 0.02  # a run has stalled if it has surely gained less
_CONFIDENCE = 0.99  # two trends are tested, and again at each look at a run


class Trend(NamedTuple):
    measure: str
    start: int
    end: int
    low: float  # these bound its change
    high: float

    def __str__(self) -> str:
        change = f"{points((self.low + self.high) / 2)} points from step {self.start:,} to {self.end:,}"
        interval = f"{_CONFIDENCE:.0%} interval {points(self.low)} to {points(self.high)}"
        return f"{self.measure} moved by {change} ({interval})."


def progress_table(run: Run) -> Table:
    """For a run with a step."""
    trends = [*_training_trend(run), *_validation_trend(run)] if len(run.history.steps) >= _FEWEST_STEPS else []
    rises, falls = any(each.low > 0 for each in trends), any(each.high < 0 for each in trends)
    if not trends:
        needs = f"{_FEWEST_STEPS} steps"
        if run.skipped or len(run.history.steps) >= _FEWEST_STEPS:
            needs += f", and validations of {_FEWEST_PROBLEMS} problems near its middle and its end (trainer.test_freq)"
        verdict = f"There is too little to tell whether it has stalled. That takes {needs}."
    elif falls:
        verdict = "It is getting better by one measure and worse by the other." if rises else "It is getting worse."
    elif rises:
        verdict = "It is still improving."
    elif any(each.high < _FLAT for each in trends):
        verdict = "It has stalled."
    else:
        verdict = "It shows no clear rise, though noise could hide one."
    notes = [] if rises and not falls else advice(run, falls)
    verdict += " If it stalls, start here:" * bool(notes and not trends)
    return Table(f"Progress of {run.name}", findings=[verdict, *map(str, trends)], notes=notes)


def _training_trend(run: Run) -> Iterator[Trend]:
    steps = sorted(run.history.steps)[len(run.history.steps) // 2 :]
    known = [(step, accuracy) for step in steps if (accuracy := run.history.steps[step].accuracy) is not None]
    # Skipping changes which prompts a step's accuracy is of.
    if len(known) >= _FEWEST_STEPS // 2 and not run.skipped:
        x, y = np.array(known).T
        slope, intercept = np.polyfit(x - x[0], y, 1)
        error = (((y - intercept - slope * (x - x[0])) ** 2).sum() / (len(x) - 2) / (len(x) * x.var())) ** 0.5
        span = x[-1] - x[0]
        yield Trend("Training accuracy", known[0][0], known[-1][0], *_bounds(slope * span, error * span, len(x) - 2))


def _validation_trend(run: Run) -> Iterator[Trend]:
    length = max(run.history.steps) - run.first_step

    def share_done(step: int) -> float:
        return (step - run.first_step) / length

    middle = [step for step in run.validated_steps if 1 / 3 <= share_done(step) <= 2 / 3]
    if not middle or share_done(end := run.validated_steps[-1]) < 3 / 4:
        return
    start = min(middle, key=lambda step: abs(share_done(step) - 1 / 2))
    first, last = run.validation(start), run.validation(end)
    pairing = max(pair_up(first.counts, last.counts).values(), key=lambda each: each.paired * len(each.after))
    if pairing.paired and len(pairing.after) >= _FEWEST_PROBLEMS and not sampled_differently([first, last]):
        changes = pass_rates(pairing.after, 1) - pass_rates(pairing.before, 1)
        error = changes.std(ddof=1) / len(changes) ** 0.5
        yield Trend("Validation's pass@1", start, end, *_bounds(changes.mean(), error, len(changes) - 1))


def _bounds(change: float, error: float, freedom: int) -> tuple[float, float]:
    """Rounded, so that a constant does not seem to move."""
    margin = stats.t.ppf((1 + _CONFIDENCE) / 2, freedom) * error
    return round(change - margin, 9), round(change + margin, 9)
