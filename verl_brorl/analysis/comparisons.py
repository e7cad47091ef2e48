"""One run against another by BroRL's paired t-test over problems, and methods by Welch's t-test over their seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
from scipy import stats

from verl_brorl.analysis.runs import CAUTION, EqualCost, Run, Validation, by_method, cautions, sampled_differently
from verl_brorl.analysis.scores import Pairing, Source, label, on_shared_problems, pair_up, pass_rates
from verl_brorl.analysis.summaries import Score, benchmark_names, scores_of
from verl_brorl.text.terminal import BLANK, Table, percent

TEST_HEADER = ["A", "B", "B - A", "95% interval", "t", "p", "p (B > A)"]

Seeds = Sequence[Score]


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


def welch_test(control: Sequence[float], treated: Sequence[float]) -> TTest | None:
    """None where a side has one seed, or neither varies."""
    if min(len(control), len(treated)) < 2:
        return None
    variances = [stdev(side) ** 2 / len(side) for side in (control, treated)]
    if (error := sum(variances) ** 0.5) < 1e-12:
        return None
    # scipy's ttest_ind warns where one side does not vary, as when every seed reaches 100%.
    freedom = error**4 / (variances[0] ** 2 / (len(control) - 1) + variances[1] ** 2 / (len(treated) - 1))
    difference = fmean(treated) - fmean(control)
    (low, high), t = stats.t.interval(0.95, freedom, difference, error), difference / error
    return TTest(low, high, t, 2 * stats.t.sf(abs(t), freedom), stats.t.sf(t, freedom))


def seed_tables(runs: Sequence[Run], equal: EqualCost | None = None) -> list[Table]:
    """At equal cost, or else at each run's last validation. Each method after the first is tested against the first."""
    steps = equal.steps if equal else {run.name: run.validated_steps[-1] for run in runs if run.validated_steps}
    if not (shown := [run for run in runs if run.name in steps]):
        return []
    whole = [run.validation(steps[run.name]) for run in shown]
    shared = on_shared_problems([each.counts for each in whole])
    validations = [replace(each, counts=counts) for each, counts in zip(whole, shared, strict=True)]
    notes = ["Each figure is the mean over seeds, with their standard deviation.", *cautions(validations)]
    if left_out := max(len(each.counts) for each in whole) - len(shared[0]):
        notes.append(f"{CAUTION} up to {left_out:,} problem(s) of a run are left out, as some other run lacks them.")
    if not equal and (unscored := [run.name for run in runs if run.group and run.name not in steps]):
        notes.append(f"{CAUTION} left out, with no validation: {', '.join(unscored)}.")
    by_k = []
    for k in sorted({1, min((count.samples for counts in shared for count in counts), default=1)}):
        scores = {score.validation.run: score for score in scores_of(validations, k)}
        by_k.append({name: [scores[run.name] for run in seeds] for name, seeds in by_method(shown).items()})
    when = f"at equal {equal.cost.label}" if equal else "at their last validations"
    control, *others = by_k[0]
    table = Table(
        f"Methods {when}",
        *_means(by_k, equal),
        text_columns=2,
        notes=notes + (equal.notes if equal else []),
        findings=[_finding(control, other, by_k[0], when) for other in others if shared[0]],
    )
    return [table, *(_tests(control, other, by_k, when) for other in others if shared[0])]


def _means(by_k: Sequence[Mapping[str, Seeds]], equal: EqualCost | None) -> tuple[list[str], list[list[str]]]:
    names = benchmark_names([score for seeds in by_k[0].values() for score in seeds])
    rows = [
        [method, f"pass@{seeds[0].k}", str(len(seeds))]
        + ([equal.cost.text(fmean(equal.spent[score.validation.run] for score in seeds))] if equal else [])
        + [_spread(seeds, name) for name in (*names, None)]
        for methods in by_k
        for method, seeds in methods.items()
    ]
    return ["method", "metric", "seeds", *([equal.cost.label] if equal else []), *names, "mean"], rows


def _values(seeds: Seeds, benchmark: str | None) -> list[float]:
    return [value for score in seeds if (value := score.of(benchmark)) is not None]


def _mark(seeds: Seeds, benchmark: str | None) -> str:
    return max(score.mark(benchmark) for score in seeds)


def _spread(seeds: Seeds, benchmark: str | None) -> str:
    values = _values(seeds, benchmark)
    deviation = f" +/- {100 * stdev(values):.2f}" if len(values) > 1 else ""
    return (percent(fmean(values)) if values else BLANK) + deviation + _mark(seeds, benchmark)


def _finding(control: str, treated: str, methods: Mapping[str, Seeds], when: str) -> str:
    a, b, both = (
        _values(methods[control], None),
        _values(methods[treated], None),
        [*methods[control], *methods[treated]],
    )
    difference = f"{points(fmean(b) - fmean(a))}{_mark(both, None)} points of mean pass@1"
    if (test := welch_test(a, b)) is None:
        text = f"{treated} against {control}, {when}: {difference}. A test needs two seeds of each, and some spread."
    else:
        verdict = "is not clearly different from" if test.p >= 0.05 else "beats" if test.t > 0 else "loses to"
        interval = f"95% interval over seeds {points(test.low)} to {points(test.high)}"
        text = f"{treated} {verdict} {control} {when}: {difference} ({interval}, p = {test.p:.2g})."
    return text + " But their sampling settings differ." * sampled_differently([score.validation for score in both])


def _tests(control: str, treated: str, by_k: Sequence[Mapping[str, Seeds]], when: str) -> Table:
    def rows() -> Iterator[list[str]]:
        names = list(by_k[0][control][0].benchmarks)
        for name in [None, *names] if len(names) > 1 else names:
            for methods in by_k:
                sides = methods[control], methods[treated]
                (a, b), marks = (_values(side, name) for side in sides), [_mark(side, name) for side in sides]
                means = percent(fmean(a)) + marks[0], percent(fmean(b)) + marks[1]
                cells = points(fmean(b) - fmean(a)) + max(marks), *t_test_cells(welch_test(a, b))
                yield ["(mean)" if name is None else name, f"pass@{sides[0][0].k}", *means, *cells]

    validations = [score.validation for method in (control, treated) for score in by_k[0][method]]
    notes = ["The test is over seeds, on these problems. It needs two seeds of each method, and some spread."]
    title = f"B = {treated} against A = {control}, {when}"
    return Table(title, ["benchmark", "metric", *TEST_HEADER], list(rows()), 2, notes + cautions(validations))
