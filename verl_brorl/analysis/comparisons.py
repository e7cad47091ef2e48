"""Each method against the control, on the problems that all share: over seeds, or else over those problems."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from verl_brorl.analysis.equal_cost import Readings
from verl_brorl.analysis.runs import MARK, Validation, benchmark_of
from verl_brorl.analysis.scores import benchmark_weights, on_shared_problems, pass_rates
from verl_brorl.analysis.significance import Difference, most_conservative, over_problems, over_seeds, score_interval
from verl_brorl.text.terminal import BLANK, Table

AHEAD, BEHIND, UNCLEAR, NO_CLAIM = "ahead", "behind", "unclear", "no claim"


class Result(NamedTuple):
    difference: Difference
    is_over_seeds: bool
    verdict: str


class Comparison:
    """The methods' scores, and their tests against the control, on the problems that all runs share.

    A benchmark of None is the mean, in which each benchmark weighs alike.
    """

    def __init__(self, readings: Readings, most_k: int) -> None:
        self.readings, self.methods = readings, readings.by_method
        self.control, *self.others = self.methods
        seeds = [each for of_method in self.methods.values() for each in of_method]
        whole = {(each.run.name, step): each.run.validation(step) for each in seeds for step in each.steps}
        shared = on_shared_problems([each.counts for each in whole.values()])
        self.validations = {
            key: replace(each, counts=sorted(counts, key=lambda count: (count.source, count.problem)))
            for (key, each), counts in zip(whole.items(), shared, strict=True)
        }
        self.problems = next(iter(self.validations.values())).counts
        self.left_out = max(len(each.counts) - len(counts) for each, counts in zip(whole.values(), shared, strict=True))
        self.ks = sorted({1, min([most_k, *(count.samples for counts in shared for count in counts)])})
        self._pass_rates = {
            (*key, k): pass_rates(each.counts, k) for key, each in self.validations.items() for k in self.ks
        }
        self._benchmarks = np.array([benchmark_of(count.source) for count in self.problems], dtype=object)
        self.benchmarks: list[str] = sorted(set(self._benchmarks))
        self._weights = benchmark_weights(self.problems)
        self._results: dict[tuple[str, int, str | None], Result] = {}

    def validations_of(self, *methods: str) -> list[Validation]:
        """Returns the validations from which these methods' scores are read."""
        seeds = (each for method in methods for each in self.methods[method])
        return [self.validations[each.run.name, step] for each in seeds for step in each.steps]

    def is_at_equal_cost(self, method: str) -> bool:
        """Returns whether the method and the control are read at the same training cost."""
        return bool(self.readings.cheapest) and self._are_rivals(method)

    def spent(self, method: str) -> float | None:
        """Returns the mean cost at which the method's seeds are read, or None if one's is unknown."""
        known = [each.spent for each in self.methods[method] if each.spent is not None]
        return fmean(known) if len(known) == len(self.methods[method]) else None

    def problem_count(self, benchmark: str | None) -> int:
        return len(self._problem_weights(benchmark))

    def score(self, method: str, k: int, benchmark: str | None = None) -> tuple[float, float, float]:
        """Returns the mean pass@k over the method's seeds, and the bounds of its interval over problems."""
        return score_interval(self._pass_at_k_matrix(method, k, benchmark).mean(0), self._problem_weights(benchmark))

    def seed_scores(self, method: str, k: int) -> np.ndarray:
        """Returns the pass@k of each of the method's seeds, as a mean over the benchmarks."""
        return self._pass_at_k_matrix(method, k, None) @ self._weights

    def mark(self, benchmark: str | None, *methods: str) -> str:
        """Returns "*" if these methods have missing samples or verifier failures on the benchmark, else ""."""
        gaps = {name for each in self.validations_of(*methods) for name in each.benchmark_gaps}
        has_gaps = bool(gaps) if benchmark is None else benchmark in gaps
        return MARK if has_gaps else ""

    def result(self, method: str, k: int, benchmark: str | None = None) -> Result:
        """Returns the method's difference in pass@k from the control, with its verdict. It is computed once."""
        if (key := (method, k, benchmark)) not in self._results:
            self._results[key] = self._test_against_control(*key)
        return self._results[key]

    def _test_against_control(self, method: str, k: int, benchmark: str | None) -> Result:
        """Tests the method's pass@k against the control's: over seeds if it can, and otherwise over problems.

        Where validations are too far from the cost, a difference must hold at the earlier and at the later ones.
        """
        sides, weights = (self.control, method), self._problem_weights(benchmark)
        ends = [(0, 1) if any(each.is_coarse for each in self.methods[side]) else (None,) for side in sides]
        rates = [
            [self._pass_at_k_matrix(side, k, benchmark, end) for end in each]
            for side, each in zip(sides, ends, strict=True)
        ]
        cases, is_over_seeds = [], True
        for control, treated in product(*rates):
            test = over_seeds(control @ weights, treated @ weights)
            is_over_seeds &= test is not None
            cases.append(test or over_problems(treated.mean(0) - control.mean(0), weights))
        gain = self.score(method, k, benchmark)[0] - self.score(self.control, k, benchmark)[0]
        difference = most_conservative(gain, cases)
        if self.readings.obstacle and self._are_rivals(method):
            verdict = NO_CLAIM
        elif difference.is_clear:
            verdict = AHEAD if difference.low > 0 else BEHIND
        else:
            verdict = NO_CLAIM if len(cases) > 1 else UNCLEAR
        return Result(difference, is_over_seeds, verdict)

    def _are_rivals(self, method: str) -> bool:
        """Returns whether the method and the control should be compared at equal cost."""
        return {self.control, method} <= set(self.readings.rivals)

    def _problem_weights(self, benchmark: str | None) -> np.ndarray:
        """Returns the weights of the benchmark's problems, which sum to 1."""
        weights = self._weights if benchmark is None else self._weights[self._benchmarks == benchmark]
        return weights / weights.sum()

    def _pass_at_k_matrix(self, method: str, k: int, benchmark: str | None, end: int | None = None) -> np.ndarray:
        """Returns pass@k with a row for each seed and a column for each problem, interpolated to the compared cost.

        A coarse reading is moved to the given `end`: 0 for its earlier validation, and 1 for its later one.
        """
        rows = []
        for each in self.methods[method]:
            early, late = (self._pass_rates[each.run.name, step, k] for step in each.steps)
            rows.append(early + (late - early) * (end if each.is_coarse and end is not None else each.share))
        return np.array(rows)[:, slice(None) if benchmark is None else self._benchmarks == benchmark]


def format_points(difference: float) -> str:
    """Formats a difference of shares as signed percentage points, such as "+1.5"."""
    return f"{100 * difference:+z.1f}"


def format_interval(difference: Difference) -> str:
    """Formats the confidence interval of a difference in percentage points, such as "-0.5 to +3.0"."""
    return f"{format_points(difference.low)} to {format_points(difference.high)}"


def methods_table(comparison: Comparison) -> Table:
    """Returns a table with a row for each method: its cost, pass@1, pass@k, and tests against the control."""
    cost = comparison.readings.cost

    def row(method: str) -> Iterator[str]:
        spent = comparison.spent(method)
        yield from (method, str(len(comparison.methods[method])), BLANK if spent is None else cost.text(spent))
        for k in comparison.ks:
            yield _score_cell(comparison, method, k, None)
            if comparison.others:
                yield from [BLANK] * 3 if method == comparison.control else _test_cells(comparison, method, k, None)

    tests = _TEST_HEADER if comparison.others else []
    header = ["method", "seeds", cost.label, *(name for k in comparison.ks for name in (f"pass@{k}", *tests))]
    return Table("", header, [list(row(method)) for method in comparison.methods])


def benchmarks_table(comparison: Comparison, method: str, benchmarks: Sequence[str]) -> Table:
    """Returns a table that sets one method beside the control, in the mean and on each of these benchmarks."""
    sides = comparison.control, method
    names = comparison.benchmarks if len(comparison.benchmarks) == 1 else [None, *benchmarks]
    rows = [
        ["(mean)" if name is None else name, f"pass@{k}", f"{comparison.problem_count(name):,}"]
        + [_score_cell(comparison, side, k, name) for side in sides]
        + _test_cells(comparison, method, k, name)
        for name in names
        for k in comparison.ks
    ]
    when = f", at equal {comparison.readings.cost.label}" if comparison.is_at_equal_cost(method) else ""
    header = ["benchmark", "metric", "problems", *sides, *_TEST_HEADER]
    return Table(f"{method} against {comparison.control}{when}", header, rows, text_columns=2)


_TEST_HEADER = ["gain", "95% interval", "p"]


def _score_cell(comparison: Comparison, method: str, k: int, benchmark: str | None) -> str:
    """Formats the method's pass@k as a percentage, starred if samples are missing or the verifier failed."""
    return f"{comparison.score(method, k, benchmark)[0]:.1%}{comparison.mark(benchmark, method)}"


def _test_cells(comparison: Comparison, method: str, k: int, benchmark: str | None) -> list[str]:
    """Formats the method's gain over the control, its interval and its p-value as three cells."""
    difference = comparison.result(method, k, benchmark).difference
    gain = format_points(difference.mean) + comparison.mark(benchmark, comparison.control, method)
    return [gain, format_interval(difference), f"{difference.p:.3f}" if difference.p >= 0.001 else "<0.001"]
