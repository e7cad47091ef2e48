"""Whether a run still improves in its second half. No rise is no proof of a stall, so each trend has an interval."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from verl_brorl.analysis.advice import advice
from verl_brorl.analysis.comparisons import format_points
from verl_brorl.analysis.runs import Run, sampled_differently
from verl_brorl.analysis.scores import pair_up, pass_rates
from verl_brorl.analysis.significance import over_problems
from verl_brorl.text.terminal import Table

_FEWEST_STEPS = _FEWEST_PROBLEMS = 20
_FLAT = 0.02  # a run has stalled if it has surely gained less
_CONFIDENCE = 0.99  # two trends are tested, and again at each look at a run


class Trend(NamedTuple):
    measure: str
    start: int
    end: int
    change: float
    low: float  # these bound it
    high: float

    def __str__(self) -> str:
        change = f"{format_points(self.change)} points from step {self.start:,} to {self.end:,}"
        interval = f"{_CONFIDENCE:.0%} interval {format_points(self.low)} to {format_points(self.high)}"
        return f"{self.measure} moved by {change} ({interval})."


class Progress(NamedTuple):
    verdict: str  # a sentence with the run's name
    findings: list[str]
    advice: list[str]

    def table(self, run: str) -> Table:
        """Returns the findings and the advice as a table without rows."""
        return Table(f"Progress of {run}", findings=self.findings, notes=self.advice)


def progress_of(run: Run) -> Progress | None:
    """Judges whether the run improves, stalls or falls in its second half, with advice unless it improves.

    It returns None for an evaluation, and for a run that has not made a step.
    """
    if not (length := _last_step(run) - run.first_step):
        return None
    is_long = (len(run.history.steps) or length) >= _FEWEST_STEPS
    trends = [*_training_trend(run), *_validation_trend(run)] if is_long else []
    rises, falls = any(each.low > 0 for each in trends), any(each.high < 0 for each in trends)
    findings = list(map(str, trends))
    if not trends:
        needs = f", and validations of {_FEWEST_PROBLEMS} problems near its middle and its end (trainer.test_freq)"
        findings.append(f"That takes {_FEWEST_STEPS} steps{needs if run.skipped or is_long else ''}.")
        state = "has logged too little to tell whether it has stalled"
    elif falls:
        state = "is getting better by one measure and worse by the other" if rises else "is getting worse"
    elif rises:
        state = "is still improving"
    elif any(each.high < _FLAT for each in trends):
        state = "has stalled"
    else:
        state = "shows no clear rise, though noise could hide one"
    verdict = f"In its second half, {run.name} {state}." if trends else f"{run.name} {state}."
    return Progress(verdict, [f"It {state}.", *findings], [] if rises and not falls else advice(run, falls))


def _last_step(run: Run) -> int:
    return max(run.history.steps or run.validated_steps, default=0)


def _training_trend(run: Run) -> Iterator[Trend]:
    """Yields the change in training accuracy over the run's second half, by a linear fit, if enough steps have one."""
    steps = sorted(run.history.steps)[len(run.history.steps) // 2 :]
    known = [(step, accuracy) for step in steps if (accuracy := run.history.steps[step].accuracy) is not None]
    # Skipping changes which prompts a step's accuracy is of.
    if len(known) >= _FEWEST_STEPS // 2 and not run.skipped:
        x, y = np.array(known).T
        slope, intercept = np.polyfit(x - x[0], y, 1)
        error = (((y - intercept - slope * (x - x[0])) ** 2).sum() / (len(x) - 2) / (len(x) * x.var())) ** 0.5
        margin = stats.t.ppf((1 + _CONFIDENCE) / 2, len(x) - 2) * error
        change = np.array([slope, slope - margin, slope + margin]) * (x[-1] - x[0])
        # Rounded, so that a constant does not move.
        yield Trend("Training accuracy", known[0][0], known[-1][0], *change.round(9))


def _validation_trend(run: Run) -> Iterator[Trend]:
    """Yields the change in validation's pass@1 from near the run's middle to its end, if the two can be compared."""
    length = _last_step(run) - run.first_step

    def share_done(step: int) -> float:
        return (step - run.first_step) / length

    middle = [step for step in run.validated_steps if 1 / 3 <= share_done(step) <= 2 / 3]
    if not middle or share_done(end := run.validated_steps[-1]) < 3 / 4:
        return
    start = min(middle, key=lambda step: abs(share_done(step) - 1 / 2))
    first, last = run.validation(start), run.validation(end)
    pairings = pair_up(first.counts, last.counts).values()
    pairing = max(pairings, key=lambda each: len(each.after) if each.paired else 0)
    if pairing.paired and len(pairing.after) >= _FEWEST_PROBLEMS and not sampled_differently([first, last]):
        changes = pass_rates(pairing.after, 1) - pass_rates(pairing.before, 1)
        change = over_problems(changes, np.full(len(changes), 1 / len(changes)), _CONFIDENCE)
        yield Trend("Validation's pass@1", start, end, change.mean, change.low, change.high)
