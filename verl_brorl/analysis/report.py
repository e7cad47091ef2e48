"""From run logs to tables and a page of plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from verl_brorl.analysis import summaries
from verl_brorl.analysis.comparisons import comparison_table, seed_tables
from verl_brorl.analysis.page import Section, plot_sections, render_page
from verl_brorl.analysis.runs import EqualCost, Run, by_method, equal_cost, load_runs, usable_cost
from verl_brorl.analysis.summaries import training_table, validation_table
from verl_brorl.files.writing import check_output, write_whole
from verl_brorl.text.terminal import Table


def write_report(
    runs: Sequence[Path],
    out: Path,
    *,
    csv: Path | None = None,
    json: Path | None = None,
    groups: Mapping[str, Sequence[Path]] | None = None,
    cost: str = "compute",
) -> list[Table]:
    """Writes the page to `out`, and returns its tables. Each run or group after the first is compared with the first.

    `csv` and `json` name files for the table of benchmarks. `groups` holds further runs: by a method's name, its seeds.
    `cost` is "compute", "generated" or "time".
    """
    for path, suffixes in (out, (".html", ".htm")), (csv, (".csv",)), (json, (".json",)):
        if path:
            check_output(path, suffixes)
    loaded = load_runs(runs, groups or {})
    measure = usable_cost(loaded, cost)
    equal, scores = equal_cost(loaded, measure), summaries.final_scores(loaded)
    trained = [run for run in loaded if not run.history.evaluated]
    alone = [seeds[0] for seeds in by_method(loaded).values() if len(seeds) == 1]
    headline = seed_tables(loaded, equal) if groups else []
    tables = [
        *(seed_tables(loaded) if groups and equal else []),
        *summaries.final_tables(loaded, scores),
        *([training_table(trained)] if trained else []),
        *(validation_table(run) for run in trained if run.validated_steps),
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
    for path, render in (csv, summaries.as_csv), (json, summaries.as_json):
        if path:
            texts[path] = render([score for of_one_k in scores for score in of_one_k])
    for path, text in texts.items():
        write_whole(path, text.encode(errors="backslashreplace"))  # A folder's name need not be valid UTF-8.
    return headline + tables


def _tests_at_equal_cost(runs: Sequence[Run], equal: EqualCost) -> list[Table]:
    """Those that the tests at the last validations have not made already."""
    compared = [run for run in runs if run.name in equal.steps]
    early = {run.name for run in compared if equal.steps[run.name] != run.validated_steps[-1]}
    return [comparison_table(compared[0], run, equal) for run in compared[1:] if early & {compared[0].name, run.name}]
