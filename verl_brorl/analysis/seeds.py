"""Methods side by side, each as the mean over its seeds, with Welch's t-test over seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from scipy import stats

from verl_brorl.analysis.benchmarks import Score, benchmark_names, scores_of
from verl_brorl.analysis.comparison import TEST_HEADER, TTest, points, t_test_cells
from verl_brorl.analysis.runs import EqualCost, Run, by_method
from verl_brorl.analysis.scores import on_shared_problems
from verl_brorl.analysis.table import BLANK, Table, percent
from verl_brorl.analysis.validations import CAUTION, cautions, sampled_differently

Seeds = Sequence[Score]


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
