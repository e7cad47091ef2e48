"""The table of a paper's results: models as rows, benchmarks as columns, and the mean over benchmarks."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields
from statistics import fmean

from verl_brorl.analysis.runs import EqualCost, Run
from verl_brorl.analysis.scores import Counts, pass_rates
from verl_brorl.analysis.table import BLANK, Table, percent
from verl_brorl.analysis.validations import MARK, Validation, benchmark_of, cautions, sampled_differently
from verl_brorl.run_log import Gaps, ProblemCount


@dataclass(frozen=True)
class Score:
    validation: Validation
    k: int
    benchmarks: dict[str, float]
    mean: float | None  # over the benchmarks that every row has
    mean_has_gaps: bool

    def of(self, benchmark: str | None) -> float | None:
        """None is the mean."""
        return self.mean if benchmark is None else self.benchmarks.get(benchmark)

    def mark(self, benchmark: str | None) -> str:
        return MARK * (self.mean_has_gaps if benchmark is None else benchmark in self.validation.benchmark_gaps)


def by_benchmark(counts: Counts) -> dict[str, list[ProblemCount]]:
    groups = defaultdict(list)
    for count in counts:
        groups[benchmark_of(count.source)].append(count)
    return groups


def scores_of(validations: Sequence[Validation], k: int) -> list[Score]:
    figures = [
        {name: float(pass_rates(counts, k).mean()) for name, counts in sorted(by_benchmark(each.counts).items())}
        for each in validations
    ]
    shared = set.intersection(*map(set, figures))
    return [
        Score(
            validation,
            k,
            row,
            fmean(row[each] for each in sorted(shared)) if shared else None,
            any(name in shared or name not in row for name in validation.benchmark_gaps),
        )
        for validation, row in zip(validations, figures, strict=True)
    ]


def benchmark_names(scores: Sequence[Score]) -> list[str]:
    """Those too of which every sample is missing."""
    return sorted({name for score in scores for name in (*score.benchmarks, *score.validation.benchmark_gaps)})


def final_scores(runs: Sequence[Run]) -> list[list[Score]]:
    """For k = 1 and for the largest k that every problem allows: each run at step 0 and at its last validation."""
    validations = []
    for run in runs:
        steps = sorted({*run.validated_steps, *(step for step, gaps in run.history.gaps.items() if gaps)})
        validations += [run.validation(step) for step in steps if step in (0, steps[-1])]
    fewest = min((count.samples for each in validations for count in each.counts), default=1)
    return [scores_of(validations, k) for k in sorted({1, fewest})] if validations else []


def benchmark_table(scores: Sequence[Score], equal: EqualCost | None = None) -> Table:
    names, validations = benchmark_names(scores), [score.validation for score in scores]
    rows = [
        [each.run, BLANK if each.step is None else f"{each.step:,}"]
        + ([equal.cost.text(equal.spent[each.run])] if equal else [])
        + [
            (BLANK if (value := score.of(name)) is None else percent(value)) + score.mark(name)
            for name in (*names, None)
        ]
        for score, each in zip(scores, validations, strict=True)
    ]
    partial = [name for name in names if any(name not in score.benchmarks for score in scores)]
    notes = [f"The mean leaves out what some rows lack: {', '.join(partial)}."] if partial else []
    title, spent = ("At equal cost", [equal.cost.label]) if equal else ("Benchmarks", [])
    notes += cautions(validations) + (equal.notes if equal else [])
    return Table(f"{title}: pass@{scores[0].k}", ["model", "step", *spent, *names, "mean"], rows, notes=notes)


def final_tables(runs: Sequence[Run], scores: Sequence[Sequence[Score]]) -> list[Table]:
    tables = [benchmark_table(of_one_k) for of_one_k in scores]
    if tables and (old := [run.name for run in runs if run.history.validations.keys() - run.history.gaps.keys()]):
        tables[0].notes.append(f"Missing samples and the verifier's faults are not logged in {', '.join(old)}.")
    return tables


def equal_cost_table(runs: Sequence[Run], equal: EqualCost) -> Table:
    validations = [run.validation(equal.steps[run.name]) for run in runs if run.name in equal.steps]
    return benchmark_table(scores_of(validations, 1), equal)


def as_json(scores: Sequence[Score]) -> str:
    rows = [
        {"model": (each := score.validation).run, "step": each.step, "k": score.k}
        | {"benchmarks": score.benchmarks, "mean": score.mean, "sampling": each.sampling}
        | {"gaps": {name: asdict(gaps) for name, gaps in each.benchmark_gaps.items()}}
        for score in scores
    ]
    return json.dumps(rows, indent=2) + "\n"


def as_csv(scores: Sequence[Score]) -> str:
    """Scores stay numbers, so what marks them has columns of its own, where there is any."""
    names, validations, text = benchmark_names(scores), [score.validation for score in scores], io.StringIO()
    marked = sorted({name for each in validations for name in each.benchmark_gaps})
    differ = sampled_differently(validations)
    header = ["model", "step", "k", *names, "mean", *(f"{name} {gap.name}" for name in marked for gap in fields(Gaps))]
    rows = [
        [_inert(each.run), each.step, score.k, *map(score.of, (*names, None))]
        + [count for name in marked for count in astuple(each.benchmark_gaps.get(name, Gaps()))]
        + [each.settings] * differ
        for score, each in zip(scores, validations, strict=True)
    ]
    csv.writer(text).writerows([[*map(_inert, header), *["sampling"] * differ], *rows])
    return text.getvalue()


def _inert(name: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{name}" if name.lstrip()[:1] in ("=", "+", "-", "@") else name
