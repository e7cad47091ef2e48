"""From run logs to tables and a page of plots."""

from collections.abc import Sequence
from pathlib import Path

from verl_brorl.analysis.comparison import comparison_table
from verl_brorl.analysis.page import render_page
from verl_brorl.analysis.runs import load_runs
from verl_brorl.analysis.sections import plot_sections
from verl_brorl.analysis.summary import training_table, validation_table
from verl_brorl.analysis.table import Table
from verl_brorl.output_files import check_output, write_whole


def write_report(runs: Sequence[Path], out: Path) -> list[Table]:
    """Writes the page to `out`, and returns its tables. Each run after the first is compared with the first."""
    check_output(out, (".html", ".htm"))
    loaded = load_runs(runs)
    tables = [
        training_table(loaded),
        *(validation_table(run) for run in loaded if run.validated_steps),
        *(comparison_table(loaded[0], run) for run in loaded[1:]),
    ]
    page = render_page([run.name for run in loaded], tables, plot_sections(loaded))
    write_whole(out, page.encode(errors="backslashreplace"))  # A folder's name need not be valid UTF-8.
    return tables
