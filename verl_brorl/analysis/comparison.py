"""One run against another, by BroRL's paired t-test over problems."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats

from verl_brorl.analysis.runs import EqualCost, Run
from verl_brorl.analysis.scores import Pairing, Source, label, pair_up, pass_rates
from verl_brorl.analysis.table import BLANK, Table, percent
from verl_brorl.analysis.validations import Validation, cautions

TEST_HEADER = ["A", "B", "B - A", "95% interval", "t", "p", "p (B > A)"]


@dataclass(frozen=True)
class TTest:
    """`low` and `high` bound the mean difference with 95% confidence. `p` is two-sided."""

    low: float
    high: float
    t: float
    p: float
    p_greater: float


def paired_test(control: np.ndarray, treated: np.ndarray) -> TTest | None:
    """None where the differences do not vary, as with one problem: t is then undefined."""
    if np.ptp(treated - control) < 1e-12:
        return None
    result = stats.ttest_rel(treated, control)
    low, high = result.confidence_interval(0.95)
    return TTest(low, high, result.statistic, result.pvalue, stats.t.sf(result.statistic, result.df))


def comparison_table(control: Run, treated: Run, equal: EqualCost | None = None) -> Table:
    """At their last validations, or at those that cost the same."""
    if not (control.validated_steps and treated.validated_steps):
        return Table(f"{treated.name} against {control.name}", notes=["No comparison: both runs need a validation."])
    a, b = (run.validation(equal.steps[run.name] if equal else run.validated_steps[-1]) for run in (control, treated))
    pairings = pair_up(a.counts, b.counts)
    rows = [
        _row(source, pairing, k, a, b)
        for source, pairing in pairings.items()
        if pairing.paired
        for k in sorted({1, pairing.ks[-1]})
    ]
    notes = [*cautions([a, b]), *_notes(pairings)]
    if rows:
        notes.append("The test is over problems. It leaves out the variation between training seeds.")
    if any(row[-1] == BLANK for row in rows):
        notes.append("There is no test where the difference is the same on every problem.")
    return Table(
        f"B = {b.name} against A = {a.name}" + (f", at equal cost ({equal.cost.label})" if equal else ""),
        ["source", "metric", "problems", *TEST_HEADER],
        rows,
        text_columns=2,
        notes=notes,
    )


def _row(source: Source, pairing: Pairing, k: int, control: Validation, treated: Validation) -> list[str]:
    a, b = pass_rates(pairing.before, k), pass_rates(pairing.after, k)
    marks = control.mark(source), treated.mark(source)
    means = percent(a.mean()) + marks[0], percent(b.mean()) + marks[1], points((b - a).mean()) + max(marks)
    return [label(source), f"pass@{k}", f"{len(a):,}", *means, *t_test_cells(paired_test(a, b))]


def t_test_cells(test: TTest | None) -> list[str]:
    if test is None:
        return [BLANK] * 4
    return [f"{points(test.low)} to {points(test.high)}", f"{test.t:.2f}", f"{test.p:.2g}", f"{test.p_greater:.2g}"]


def points(difference: float) -> str:
    return f"{100 * difference:+z.2f}"


def _notes(pairings: dict[Source, Pairing]) -> Iterator[str]:
    for source, pairing in pairings.items():
        if source is None:
            continue
        if not pairing.paired:
            yield f"{source}: left out, as the runs share none of its problems."
            continue
        if pairing.unpaired:
            yield f"{source}: {pairing.unpaired:,} problem(s) left out, as only one of the runs has them."
        if len(samples := pairing.samples) > 1:
            yield f"{source}: {samples[0]:,} to {samples[-1]:,} samples a problem, so k stops at {samples[0]:,}."
