"""From run logs and dumps to a verdict, tables and a page of plots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from verl_brorl.analysis import exports, plots, seeds, summaries, verdicts
from verl_brorl.analysis.cautions import cautions, join_first_few
from verl_brorl.analysis.comparisons import Comparison, benchmarks_table
from verl_brorl.analysis.costs import Cost
from verl_brorl.analysis.equal_cost import Reading, Readings, read_at_equal_cost
from verl_brorl.analysis.figures import MAX_PANELS, Figures
from verl_brorl.analysis.loading import load_runs, usable_cost
from verl_brorl.analysis.page import Section, render_page
from verl_brorl.analysis.problems import Problem, example_problems, is_problems_file, write_problems
from verl_brorl.analysis.progress import Progress, progress_of
from verl_brorl.analysis.runs import Run, by_method
from verl_brorl.analysis.scores import on_shared_problems
from verl_brorl.analysis.status_tables import MEANING, status_fields, status_tables
from verl_brorl.errors import UsageError
from verl_brorl.files.visits import WHY_NO_VISITS
from verl_brorl.files.writing import atomic_output, check_output, write_atomically
from verl_brorl.text.terminal import Table

_BANDS = "A band is one run's 95% interval over problems, or the range of a method's seeds."
_BENCHMARKS = (
    f"pass@k is the chance that k samples hold a right answer. The {MAX_PANELS} largest benchmarks are plotted."
)
_TRAINING = (
    "Accuracy, the shares of groups and the reward's parts describe each step's first rounds, before any filter. The "
    f"mean reward and entropy leave out the groups that a filter drops. Up to {MAX_PANELS} parts are plotted."
)
_TRANSCRIPTS = "These come from each run's latest step, or from its evaluation. A long text has lost its middle."


def write_report(
    runs: Sequence[Path],
    out: Path,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    groups: Mapping[str, Sequence[Path]] | None = None,
    cost: str = "compute",
    prompts: Path | None = None,
    pdf: Path | None = None,
    right_at: float | None = None,
) -> list[Table]:
    """Writes the page to `out`, and returns its tables. The first has the verdict as its title, and all cautions.

    Each run or group after the first is compared with the first. `groups` holds, by a method's name, its seeds. `cost`
    is "compute", "generated", "rollouts" or "time". `csv` and `json` name files for the scores and the comparison,
    `prompts` a CSV or Parquet file for every problem, and `pdf` one for the figures. A dumped rollout is right from a
    score of `right_at`, which is 1 by default.
    """
    outputs = (out, (".html", ".htm")), (csv, (".csv",)), (json, (".json",)), (pdf, (".pdf",))
    for path, suffixes in (*outputs, (prompts, (".csv", ".parquet"))):
        if path:
            check_output(path, suffixes)
    loaded = load_runs(runs, groups or {}, right_at)
    if prompts:
        _check_prompts_file(prompts, csv, loaded)
    measure, methods = usable_cost(loaded, cost), list(by_method(loaded))
    copies = {
        copy: original for each in by_method(loaded).values() for copy, original in seeds.find_copies(each).items()
    }
    independent = [run for run in loaded if run.name not in copies]
    comparison = compare(independent, measure) if len(loaded) > 1 else _compare_ends(loaded[0], measure)
    scores = summaries.final_scores(loaded, comparison.ks if comparison else [])
    progress = {run.name: each for run in loaded if (each := progress_of(run))}
    shown = {run.name: example_problems(run) if json or len(loaded) == 1 or not run.group else [] for run in loaded}
    if len(loaded) > 1:
        verdict = verdicts.verdict_on_methods(comparison, loaded)
    else:
        verdict = verdicts.verdict_on_run(
            loaded[0], comparison, progress.get(loaded[0].name), scores, shown[loaded[0].name]
        )
    verdict = replace(verdict, notes=cautions(loaded, comparison, copies, measure, cost) + verdict.notes)

    figures, compared = Figures(independent, measure, comparison), comparison if len(loaded) > 1 else None
    opening = Section(f"Report on {', '.join(methods)}", _BANDS if scores else "", [verdict], figures.headline())
    folded = _detail_sections(loaded, figures, compared, scores, measure, progress, shown)
    contents = {out: render_page(methods, opening, folded)}
    if csv:
        contents[csv] = exports.as_csv(scores, compared)
    if json:
        further: dict[str, dict] = {run.name: {"problems": status_fields(run, shown[run.name])} for run in loaded}
        for name, each in progress.items():
            further[name] |= {"progress": each.findings, "advice": each.advice}
        further[loaded[0].name] |= {"verdict": [verdict.title, *verdict.findings], "notes": verdict.notes}
        contents[json] = exports.as_json(scores, compared, further)
    if pdf:
        if not (drawn := [panels for section in (opening, *folded) for panels in section.figures]):
            raise UsageError("--pdf has nothing to write, as no log has a step or a validation")
        write_atomically(pdf, plots.as_pdf(drawn, methods))
    if prompts:
        with atomic_output(prompts) as draft:
            write_problems(loaded, draft)
    for path, text in contents.items():
        write_atomically(path, text.encode(errors="backslashreplace"))  # A folder's name need not be valid UTF-8.
    return [table for section in (opening, *folded) for table in section.tables]


def _check_prompts_file(path: Path, csv: Path | None, runs: Sequence[Run]) -> None:
    """Refuses a --prompts file that would replace other data, or that would be empty."""
    if csv and path.resolve() == csv.resolve():
        raise UsageError(f"--prompts and --csv both name {path}: give them different files")
    if path.suffix.lower() == ".parquet" and path.exists() and not is_problems_file(path):
        raise UsageError(f"{path} holds other data, which --prompts would replace: name another file, or remove it")
    if not any(run.statuses for run in runs):
        raise UsageError(f"--prompts has nothing to write, as no log has a validation or a visit. {WHY_NO_VISITS}")


def compare(runs: Sequence[Run], cost: Cost) -> Comparison | None:
    """Compares the runs' methods at equal cost, or returns None if they cannot be compared.

    It leaves out a run that has no validation after its training, or none of the control's problems.
    """
    scored = [run for run in runs if run.validated_steps]
    scored = [run for run in scored if not run.history.steps or run.validated_steps[-1] > run.first_step]
    ends = [run.validation(run.validated_steps[-1]).counts for run in scored]
    scored = [run for run, counts in zip(scored, ends, strict=True) if on_shared_problems([ends[0], counts])[0]]
    if len(methods := by_method(scored)) < min(2, len(by_method(runs))):
        return None
    comparison = Comparison(read_at_equal_cost(methods, cost), summaries.fewest_samples(runs))
    return comparison if comparison.problems else None


def _compare_ends(run: Run, cost: Cost) -> Comparison | None:
    """Compares the run's last validation with its first. If they share no problem, the result holds only the last."""
    first, last = run.validated_steps[:1], run.validated_steps[-1:]
    for steps in sorted({*first, *last}), last:
        readings = {f"step {step:,}" if steps[1:] else run.name: [Reading.at_step(run, step, cost)] for step in steps}
        if steps and (comparison := Comparison(Readings(readings, cost), summaries.fewest_samples([run]))).problems:
            return comparison
    return None


def _detail_sections(
    runs: Sequence[Run],
    figures: Figures,
    comparison: Comparison | None,
    scores: Sequence[summaries.Score],
    cost: Cost,
    progress: Mapping[str, Progress],
    shown: Mapping[str, Sequence[Problem]],
) -> list[Section]:
    """Builds the page's collapsed sections: benchmarks, training, statuses, transcripts, and one for each run."""
    tables = []
    if comparison:
        tables += [benchmarks_table(comparison, each, comparison.benchmarks) for each in comparison.others]
    if scores:
        tables.append(summaries.benchmark_table(scores))
    trained = [run for run in runs if not run.history.evaluated]
    training = [summaries.training_table(trained)] if trained else []
    transcripts = {run.name: found for run in runs if (found := run.transcripts())}
    sections = [
        Section("Benchmarks", _BENCHMARKS, tables, figures.benchmarks()),
        Section("Training and reward", f"{_TRAINING} {cost.meaning}", training, figures.training()),
        Section(
            "Learning and forgetting",
            f"Each status's share of the problems visited so far. {MEANING}",
            [],
            figures.statuses(),
        ),
        Section("Transcripts", _TRANSCRIPTS, transcripts=transcripts),
    ]
    for run in runs:
        own = [progress[run.name].table(run.name)] if run.name in progress else []
        own += [summaries.validation_table(run)] if run.validated_steps and not run.history.evaluated else []
        sections.append(Section(f"Run {run.name}", tables=own + status_tables(run, shown[run.name])))
    return _merge_repeated_notes(
        [section for section in sections if section.tables or section.panels or section.transcripts]
    )


def _merge_repeated_notes(sections: Sequence[Section]) -> list[Section]:
    """Moves a note that several tables have to the page's end, with their titles."""
    titles = defaultdict(list)
    for table in (table for section in sections for table in section.tables):
        for note in table.notes:
            titles[note].append(table.title)
    shared = {note: names for note, names in titles.items() if len(names) > 1}
    sections = [
        replace(
            section, tables=[replace(each, notes=[n for n in each.notes if n not in shared]) for each in section.tables]
        )
        for section in sections
    ]
    if not shared:
        return sections
    notes = [f"{note} ({join_first_few(names, '; ')})" for note, names in shared.items()]
    return [*sections, Section("Notes", tables=[Table("Notes on several tables", notes=notes)])]
