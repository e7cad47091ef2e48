"""The tables on each run by itself: what training cost, what it changed, and its scores as a paper gives them."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from statistics import fmean
from typing import Any

from verl_brorl.analysis.runs import (
    COMPUTE,
    MARK,
    TIME,
    EqualCost,
    Run,
    Validation,
    benchmark_of,
    cautions,
    sampled_differently,
)
from verl_brorl.analysis.scores import Counts, Pairing, Source, first_and_last, label, pass_rates
from verl_brorl.analysis.statuses import TRAIN
from verl_brorl.run_log import Gaps, ProblemCount
from verl_brorl.text.terminal import BLANK, Table, percent

ONE_END = "Some problems are solved only after or only before by chance, which is neither learning nor forgetting."


def training_table(runs: Sequence[Run]) -> Table:
    passes = ["tokens in updates", "compute"] * any(run.history.steps and run.logs_compute for run in runs)
    skips = any(run.skipped for run in runs)
    accuracies = ["first accuracy", "last accuracy", *["record's accuracy"] * skips]
    return Table(
        "Training",
        ["run", "steps", "rollouts", "generated tokens", *passes, "time", *accuracies],
        [_training_row(run, bool(passes)) + [_records_accuracy(run)] * skips for run in runs],
        notes=[f"{run.name}: {note}." for run in runs for note in run.notes()],
    )


def _records_accuracy(run: Run) -> str:
    return percent(run.statuses[TRAIN].last.accuracy) if TRAIN in run.statuses else BLANK


def _training_row(run: Run, with_passes: bool) -> list[str]:
    steps = [figures for _, figures in sorted(run.history.steps.items())]
    accuracies = [percent(step.accuracy) for step in steps if step.accuracy is not None] or [BLANK]
    updated = sum((step.trained_tokens or {}).get("update", 0) for step in steps)
    passes = [f"{updated:,}", COMPUTE.text(sum(map(COMPUTE.of, steps)))] if run.logs_compute else [BLANK] * 2
    return [
        run.name,
        f"{max(run.history.steps, default=0):,}",
        f"{sum(step.rollouts for step in steps):,}",
        f"{sum(step.generated_tokens for step in steps):,}",
        *passes * with_passes,
        TIME.text(sum(map(TIME.of, steps))),
        accuracies[0],
        accuracies[-1],
    ]


def validation_table(run: Run) -> Table:
    """For a run with at least one validation."""
    first, last = run.validated_steps[0], run.validated_steps[-1]
    when = f"at step {last:,}" if first == last else f"before (step {first:,}) and after (step {last:,})"
    pairings, shown = first_and_last(run), [run.validation(step) for step in sorted({first, last})]
    sides = (shown[0] if first != last or not last else None, shown[-1] if last else None)
    unscored = sorted({source for each in shown for source in each.gaps} - pairings.keys())
    return Table(
        f"Validation of {run.name}, {when}",
        ["source", "problems", "pass@1 before", "after", "k", "pass@k before", "after", "only after", "only before"],
        [_validation_row(source, pairings.get(source, Pairing([], [])), sides) for source in (*pairings, *unscored)],
        notes=[*cautions(shown), *_validation_notes(pairings)],
    )


def _validation_row(source: Source, pairing: Pairing, sides: Sequence[Validation | None]) -> list[str]:
    marks = [side.mark(source) if side else "" for side in sides]

    def scores(k: int) -> list[str]:
        marked = zip((pairing.before, pairing.after), marks, strict=True)
        return [(percent(pass_rates(counts, k).mean()) if counts else BLANK) + mark for counts, mark in marked]

    k = pairing.ks[-1] if pairing.samples else 1
    changes = (
        [problem_count(n) + max(marks) for n in pairing.only_after_and_before()] if pairing.paired else [BLANK] * 2
    )
    return [label(source), f"{len(pairing.after or pairing.before):,}", *scores(1), f"{k:,}", *scores(k), *changes]


def problem_count(count: float) -> str:
    """A count of problems, which has a fraction only when it is an expected value."""
    return f"{count:,.1f}".removesuffix(".0")


def _validation_notes(pairings: dict[Source, Pairing]) -> Iterator[str]:
    for source, pairing in pairings.items():
        if source is not None and pairing.unpaired:
            yield f"{source}: {pairing.unpaired:,} problem(s) left out, as only one of the two validations has them."
        if len(samples := pairing.samples) > 1:
            expected = "; the last two columns are expected counts at that k" if pairing.paired else ""
            spread = f"{samples[0]:,} to {samples[-1]:,} samples a problem"
            yield f"{label(source)}: {spread}, so k stops at {samples[0]:,}{expected}."
    if any(pairing.paired for pairing in pairings.values()):
        yield ONE_END
    if all(pairing.ks == [1] for pairing in pairings.values()):
        yield (
            "One sample a problem gives only pass@1. For pass@k, set n, do_sample=true and a temperature "
            "in actor_rollout_ref.rollout.val_kwargs."
        )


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


def as_json(scores: Sequence[Score], further: Mapping[str, dict[str, Any]]) -> str:
    """`further` has, by a run's name, more fields for its last row. A run with no score gets a row for them."""
    rows: list[dict[str, Any]] = [
        {"model": (each := score.validation).run, "step": each.step, "k": score.k}
        | {"benchmarks": score.benchmarks, "mean": score.mean, "sampling": each.sampling}
        | {"gaps": {name: asdict(gaps) for name, gaps in each.benchmark_gaps.items()}}
        for score in scores
    ]
    last = {row["model"]: row for row in rows}
    for name, more in further.items():
        if name in last:
            last[name] |= more
        else:
            no_score: dict = {"step": None, "k": 1, "benchmarks": {}, "mean": None, "sampling": [], "gaps": {}}
            rows.append({"model": name} | no_score | more)
    return json.dumps(rows, indent=2) + "\n"


def as_csv(scores: Sequence[Score]) -> str:
    """Scores stay numbers, so what marks them has columns of its own, where there is any."""
    names, validations, text = benchmark_names(scores), [score.validation for score in scores], io.StringIO()
    marked = sorted({name for each in validations for name in each.benchmark_gaps})
    differ = sampled_differently(validations)
    header = ["model", "step", "k", *names, "mean", *(f"{name} {gap.name}" for name in marked for gap in fields(Gaps))]
    rows = [
        [inert(each.run), each.step, score.k, *map(score.of, (*names, None))]
        + [count for name in marked for count in astuple(each.benchmark_gaps.get(name, Gaps()))]
        + [each.settings] * differ
        for score, each in zip(scores, validations, strict=True)
    ]
    csv.writer(text).writerows([[*map(inert, header), *["sampling"] * differ], *rows])
    return text.getvalue()


def inert(name: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{name}" if name.lstrip()[:1] in ("=", "+", "-", "@") else name
