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
from verl_brorl.analysis.significance import Difference, over_problems, over_seeds, score_interval, weakest
from verl_brorl.text.terminal import BLANK, Table

AHEAD, BEHIND, UNCLEAR, NO_CLAIM = "ahead", "behind", "unclear", "no claim"


class Result(NamedTuple):
    difference: Difference
    is_over_seeds: bool
    verdict: str


class Comparison:
    """A benchmark of None is the mean, in which each benchmark weighs alike."""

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
        seeds = (each for method in methods for each in self.methods[method])
        return [self.validations[each.run.name, step] for each in seeds for step in each.steps]

    def is_at_equal_cost(self, method: str) -> bool:
        return bool(self.readings.cheapest) and self._are_rivals(method)

    def spent(self, method: str) -> float | None:
        known = [each.spent for each in self.methods[method] if each.spent is not None]
        return fmean(known) if len(known) == len(self.methods[method]) else None

    def count(self, benchmark: str | None) -> int:
        return len(self._weights_of(benchmark))

    def score(self, method: str, k: int, benchmark: str | None = None) -> tuple[float, float, float]:
        """Returns the mean over the method's seeds, and its interval over problems."""
        return score_interval(self._rates(method, k, benchmark).mean(0), self._weights_of(benchmark))

    def seed_scores(self, method: str, k: int) -> np.ndarray:
        return self._rates(method, k, None) @ self._weights

    def mark(self, benchmark: str | None, *methods: str) -> str:
        gaps = {name for each in self.validations_of(*methods) for name in each.benchmark_gaps}
        return MARK * bool(gaps if benchmark is None else benchmark in gaps)

    def result(self, method: str, k: int, benchmark: str | None = None) -> Result:
        if (key := (method, k, benchmark)) not in self._results:
            self._results[key] = self._test(*key)
        return self._results[key]

    def _test(self, method: str, k: int, benchmark: str | None) -> Result:
        """Where validations are too far from the cost, a difference must hold at the earlier and at the later ones."""
        sides, weights = (self.control, method), self._weights_of(benchmark)
        ends = [(0, 1) if any(each.is_coarse for each in self.methods[side]) else (None,) for side in sides]
        rates = [[self._rates(side, k, benchmark, end) for end in each] for side, each in zip(sides, ends, strict=True)]
        cases, is_over_seeds = [], True
        for control, treated in product(*rates):
            test = over_seeds(control @ weights, treated @ weights)
            is_over_seeds &= test is not None
            cases.append(test or over_problems(treated.mean(0) - control.mean(0), weights))
        difference = weakest(self.score(method, k, benchmark)[0] - self.score(self.control, k, benchmark)[0], cases)
        if self.readings.obstacle and self._are_rivals(method):
            verdict = NO_CLAIM
        elif difference.is_clear:
            verdict = AHEAD if difference.low > 0 else BEHIND
        else:
            verdict = NO_CLAIM if len(cases) > 1 else UNCLEAR
        return Result(difference, is_over_seeds, verdict)

    def _are_rivals(self, method: str) -> bool:
        return {self.control, method} <= set(self.readings.rivals)

    def _weights_of(self, benchmark: str | None) -> np.ndarray:
        weights = self._weights if benchmark is None else self._weights[self._benchmarks == benchmark]
        return weights / weights.sum()

    def _rates(self, method: str, k: int, benchmark: str | None, end: int | None = None) -> np.ndarray:
        """Returns a row for each seed, and a column for each problem. A coarse reading is moved to the given `end`."""
        rows = []
        for each in self.methods[method]:
            early, late = (self._pass_rates[each.run.name, step, k] for step in each.steps)
            rows.append(early + (late - early) * (end if each.is_coarse and end is not None else each.share))
        return np.array(rows)[:, slice(None) if benchmark is None else self._benchmarks == benchmark]


def points(difference: float) -> str:
    return f"{100 * difference:+z.1f}"


def interval(difference: Difference) -> str:
    return f"{points(difference.low)} to {points(difference.high)}"


def methods_table(comparison: Comparison) -> Table:
    """Has a row for each method, with its pass@1 and its pass@k."""
    cost = comparison.readings.cost

    def row(method: str) -> Iterator[str]:
        spent = comparison.spent(method)
        yield from (method, str(len(comparison.methods[method])), BLANK if spent is None else cost.text(spent))
        for k in comparison.ks:
            yield _score_cell(comparison, method, k, None)
            if comparison.others:
                yield from [BLANK] * 3 if method == comparison.control else _test_cells(comparison, method, k, None)

    tests = _TEST_HEADER * bool(comparison.others)
    header = ["method", "seeds", cost.label, *(name for k in comparison.ks for name in (f"pass@{k}", *tests))]
    return Table("", header, [list(row(method)) for method in comparison.methods])


def benchmarks_table(comparison: Comparison, method: str, benchmarks: Sequence[str]) -> Table:
    """Sets one method beside the control, in the mean and on each of these benchmarks."""
    sides = comparison.control, method
    names = comparison.benchmarks if len(comparison.benchmarks) == 1 else [None, *benchmarks]
    rows = [
        ["(mean)" if name is None else name, f"pass@{k}", f"{comparison.count(name):,}"]
        + [_score_cell(comparison, side, k, name) for side in sides]
        + _test_cells(comparison, method, k, name)
        for name in names
        for k in comparison.ks
    ]
    when = f", at equal {comparison.readings.cost.label}" * comparison.is_at_equal_cost(method)
    header = ["benchmark", "metric", "problems", *sides, *_TEST_HEADER]
    return Table(f"{method} against {comparison.control}{when}", header, rows, text_columns=2)


_TEST_HEADER = ["gain", "95% interval", "p"]


def _score_cell(comparison: Comparison, method: str, k: int, benchmark: str | None) -> str:
    return f"{comparison.score(method, k, benchmark)[0]:.1%}{comparison.mark(benchmark, method)}"


def _test_cells(comparison: Comparison, method: str, k: int, benchmark: str | None) -> list[str]:
    difference = comparison.result(method, k, benchmark).difference
    gain = points(difference.mean) + comparison.mark(benchmark, comparison.control, method)
    return [gain, interval(difference), f"{difference.p:.3f}" if difference.p >= 0.001 else "<0.001"]
