"""The tables on each run by itself: what training cost, what it changed, and its scores as a paper gives them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from verl_brorl.analysis.costs import COMPUTE, TIME
from verl_brorl.analysis.runs import MARK, Run, Validation
from verl_brorl.analysis.scores import Pairing, Source, pair_first_and_last, pass_rates, source_label
from verl_brorl.files.records import TRAIN
from verl_brorl.text.terminal import BLANK, Table, percent

_ONE_END = "Some problems are solved only after or only before by chance, which is neither learning nor forgetting."


def training_table(runs: Sequence[Run]) -> Table:
    """Returns a table with a row for each run: its steps, its costs, its training accuracy and its last reward."""
    with_passes = any(run.history.steps and run.logs_compute for run in runs)
    skips = any(run.skipped for run in runs)
    passes = ["tokens in updates", "compute"] if with_passes else []
    accuracies = ["first accuracy", "last accuracy", *(["record's accuracy"] if skips else [])]
    header = ["run", "steps", "rollouts", "generated tokens", *passes, "time", *accuracies, "last reward"]
    rows = [
        [*_training_row(run, with_passes), *([_format_record_accuracy(run)] if skips else []), _format_last_reward(run)]
        for run in runs
    ]
    notes = defaultdict(list)
    for run in runs:
        for note in run.notes():
            notes[note].append(run.name)
    return Table("Training", header, rows, notes=[f"{', '.join(names)}: {note}." for note, names in notes.items()])


def _format_last_reward(run: Run) -> str:
    reward = run.history.steps[max(run.history.steps)].reward if run.history.steps else None
    return BLANK if reward is None else f"{reward:.4g}"


def _format_record_accuracy(run: Run) -> str:
    """Formats the accuracy over all visited training problems, in which each counts once."""
    return percent(run.statuses[TRAIN].last.accuracy) if TRAIN in run.statuses else BLANK


def _training_row(run: Run, with_passes: bool) -> list[str]:
    """Returns the cells for a run's name, steps, rollouts, tokens, time, and first and last accuracy."""
    steps = [figures for _, figures in sorted(run.history.steps.items())]
    accuracies = [percent(step.accuracy) for step in steps if step.accuracy is not None] or [BLANK]
    updated = sum((step.trained_tokens or {}).get("update", 0) for step in steps)
    passes = [f"{updated:,}", COMPUTE.text(sum(map(COMPUTE.of, steps)))] if run.logs_compute else [BLANK] * 2
    return [
        run.name,
        f"{max(run.history.steps, default=0):,}",
        f"{sum(step.rollouts for step in steps):,}",
        BLANK if run.dumps else f"{sum(step.generated_tokens for step in steps):,}",
        *(passes if with_passes else []),
        BLANK if run.dumps else TIME.text(sum(map(TIME.of, steps))),
        accuracies[0],
        accuracies[-1],
    ]


def validation_table(run: Run) -> Table:
    """Returns a table of each source's pass@1 and pass@k at the run's first and last validations. It must have one."""
    first, last = run.validated_steps[0], run.validated_steps[-1]
    when = f"at step {last:,}" if first == last else f"before (step {first:,}) and after (step {last:,})"
    pairings, shown = pair_first_and_last(run), [run.validation(step) for step in sorted({first, last})]
    sides = (shown[0] if first != last or not last else None, shown[-1] if last else None)
    unscored = sorted({source for each in shown for source in each.gaps} - pairings.keys())
    return Table(
        f"Validation of {run.name}, {when}",
        ["source", "problems", "pass@1 before", "after", "k", "pass@k before", "after", "only after", "only before"],
        [_validation_row(source, pairings.get(source, Pairing([], [])), sides) for source in (*pairings, *unscored)],
        notes=list(_validation_notes(pairings)),
    )


def _validation_row(source: Source, pairing: Pairing, sides: Sequence[Validation | None]) -> list[str]:
    """Returns a source's cells: its scores before and after, and how many problems only one of the two solved."""
    marks = [side.mark(source) if side else "" for side in sides]

    def scores(k: int) -> list[str]:
        marked = zip((pairing.before, pairing.after), marks, strict=True)
        return [(percent(pass_rates(counts, k).mean()) if counts else BLANK) + mark for counts, mark in marked]

    k = pairing.ks[-1] if pairing.samples else 1
    changes = [BLANK] * 2
    if pairing.paired:
        changes = [_format_problem_count(n) + max(marks) for n in pairing.only_after_and_before()]
    problems = len(pairing.after or pairing.before)
    return [source_label(source), f"{problems:,}", *scores(1), f"{k:,}", *scores(k), *changes]


def _format_problem_count(count: float) -> str:
    """Formats a count of problems, which has a fraction only when it is an expected value."""
    return f"{count:,.1f}".removesuffix(".0")


def _validation_notes(pairings: dict[Source, Pairing]) -> Iterator[str]:
    """Yields the caveats of a validation table, such as unshared problems or uneven numbers of samples."""
    for source, pairing in pairings.items():
        if source is not None and pairing.unpaired:
            yield f"{source}: {pairing.unpaired:,} problem(s) left out, as only one of the two validations has them."
        if len(samples := pairing.samples) > 1:
            expected = "; the last two columns are expected counts at that k" if pairing.paired else ""
            spread = f"{samples[0]:,} to {samples[-1]:,} samples a problem"
            yield f"{source_label(source)}: {spread}, so k stops at {samples[0]:,}{expected}."
    if any(pairing.paired for pairing in pairings.values()):
        yield _ONE_END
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
        """Returns the benchmark's pass@k, or for None the mean over benchmarks."""
        return self.mean if benchmark is None else self.benchmarks.get(benchmark)

    def mark(self, benchmark: str | None) -> str:
        """Returns "*" if the score rests on missing samples or verifier failures, else ""."""
        has_gaps = self.mean_has_gaps if benchmark is None else benchmark in self.validation.benchmark_gaps
        return MARK if has_gaps else ""


def scores_of(validations: Sequence[Validation], k: int) -> list[Score]:
    """Returns each validation's pass@k on each benchmark, and its mean over the benchmarks that all have."""
    figures = [
        {name: float(pass_rates(counts, k).mean()) for name, counts in sorted(each.by_benchmark.items())}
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
    """Returns the sorted names of all benchmarks, even those of which every sample is missing."""
    return sorted({name for score in scores for name in (*score.benchmarks, *score.validation.benchmark_gaps)})


def _final_validations(runs: Sequence[Run]) -> list[Validation]:
    """Returns each run's validation at step 0, if it has one, and its last."""
    validations = []
    for run in runs:
        steps = run.attempted_validation_steps
        validations += [run.validation(step) for step in steps if step in (0, steps[-1])]
    return validations


def fewest_samples(runs: Sequence[Run]) -> int:
    """Returns the largest k that every problem allows, in each run at step 0 and at its last validation."""
    return min((count.samples for each in _final_validations(runs) for count in each.counts), default=1)


def final_scores(runs: Sequence[Run], ks: Sequence[int]) -> list[Score]:
    """Scores each run's validations at step 0 and at its end, for k = 1, for the largest k, and for `ks`."""
    validations = _final_validations(runs)
    if not validations:
        return []
    return [score for k in sorted({1, *ks, fewest_samples(runs)}) for score in scores_of(validations, k)]


def benchmark_table(scores: Sequence[Score]) -> Table:
    """Returns a table with a row for each validation and k, and a column for each benchmark and their mean."""
    names = benchmark_names(scores)
    rows = [
        [(each := score.validation).run, f"pass@{score.k}", BLANK if each.step is None else f"{each.step:,}"]
        + [
            (BLANK if (value := score.of(name)) is None else percent(value)) + score.mark(name)
            for name in (*names, None)
        ]
        for score in scores
    ]
    partial = [name for name in names if any(name not in score.benchmarks for score in scores)]
    notes = [f"The mean leaves out what some rows lack: {', '.join(partial)}."] if partial else []
    header = ["model", "metric", "step", *names, "mean"]
    return Table("Scores at the start and at the last validation", header, rows, text_columns=2, notes=notes)
