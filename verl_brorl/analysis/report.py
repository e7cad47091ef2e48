"""From run logs to tables and a page of plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from verl_brorl.analysis import summaries
from verl_brorl.analysis.comparisons import comparison_table, seed_tables
from verl_brorl.analysis.page import Section, plot_sections, render_page
from verl_brorl.analysis.problems import examples, holds_problems, write_problems
from verl_brorl.analysis.progress import progress_table
from verl_brorl.analysis.runs import EqualCost, Run, by_method, equal_cost, load_runs, usable_cost
from verl_brorl.analysis.status_tables import status_fields, status_tables
from verl_brorl.analysis.summaries import training_table, validation_table
from verl_brorl.errors import UsageError
from verl_brorl.files.visits import WHY_NO_VISITS
from verl_brorl.files.writing import check_output, draft_of, write_whole
from verl_brorl.text.terminal import Table


def write_report(
    runs: Sequence[Path],
    out: Path,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    groups: Mapping[str, Sequence[Path]] | None = None,
    cost: str = "compute",
    prompts: Path | None = None,
) -> list[Table]:
    """Writes the page to `out`, and returns its tables. Each run or group after the first is compared with the first.

    `csv` and `json` name files for the table of benchmarks. `groups` holds further runs: by a method's name, its seeds.
    `cost` is "compute", "generated" or "time". `prompts` names a CSV or Parquet file for every problem.
    """
    outputs = (out, (".html", ".htm")), (csv, (".csv",)), (json, (".json",)), (prompts, (".csv", ".parquet"))
    for path, suffixes in outputs:
        if path:
            check_output(path, suffixes)
    loaded = load_runs(runs, groups or {})
    if prompts:
        _check_prompts_file(prompts, csv, loaded)
    measure = usable_cost(loaded, cost)
    equal, scores = equal_cost(loaded, measure), summaries.final_scores(loaded)
    trained = [run for run in loaded if not run.history.evaluated]
    alone = [seeds[0] for seeds in by_method(loaded).values() if len(seeds) == 1]
    shown = {run.name: examples(run) if json or not run.group else [] for run in loaded}
    progress = {run.name: progress_table(run) for run in trained if run.history.steps}
    headline = seed_tables(loaded, equal) if groups else []
    tables = [
        *(seed_tables(loaded) if groups and equal else []),
        *summaries.final_tables(loaded, scores),
        *([training_table(trained)] if trained else []),
        *(validation_table(run) for run in trained if run.validated_steps),
        *(table for run in loaded for table in status_tables(run, shown[run.name])),
        *progress.values(),
        *(comparison_table(alone[0], run) for run in alone[1:]),
        *([summaries.equal_cost_table(loaded, equal), *_tests_at_equal_cost(alone, equal)] if equal else []),
    ]
    sections = plot_sections(loaded, measure)
    # With groups, the page opens with the answer and the curves behind it.
    early = [section for section in sections if groups and section.is_headline]
    parts: list[Table | Section] = [
        *headline,
        *early,
        *tables,
        *(section for section in sections if section not in early),
    ]
    texts = {out: render_page(list(by_method(loaded)), parts)}
    all_scores = [score for of_one_k in scores for score in of_one_k]
    if csv:
        texts[csv] = summaries.as_csv(all_scores)
    if json:
        further: dict[str, dict] = {run.name: {"problems": status_fields(run, shown[run.name])} for run in loaded}
        for name, table in progress.items():
            further[name] |= {"progress": table.findings, "advice": table.notes}
        texts[json] = summaries.as_json(all_scores, further)
    if prompts:
        with draft_of(prompts) as draft:
            write_problems(loaded, draft)
    for path, text in texts.items():
        write_whole(path, text.encode(errors="backslashreplace"))  # A folder's name need not be valid UTF-8.
    return headline + tables


def _check_prompts_file(path: Path, csv: Path | None, runs: Sequence[Run]) -> None:
    if csv and path.resolve() == csv.resolve():
        raise UsageError(f"--prompts and --csv both name {path}: give them different files")
    if path.suffix.lower() == ".parquet" and path.exists() and not holds_problems(path):
        raise UsageError(f"{path} holds other data, which --prompts would replace: name another file, or remove it")
    if not any(run.statuses for run in runs):
        raise UsageError(f"--prompts has nothing to write, as no log has a validation or a visit. {WHY_NO_VISITS}")


def _tests_at_equal_cost(runs: Sequence[Run], equal: EqualCost) -> list[Table]:
    """Those that the tests at the last validations have not made already."""
    compared = [run for run in runs if run.name in equal.steps]
    early = {run.name for run in compared if equal.steps[run.name] != run.validated_steps[-1]}
    return [comparison_table(compared[0], run, equal) for run in compared[1:] if early & {compared[0].name, run.name}]
