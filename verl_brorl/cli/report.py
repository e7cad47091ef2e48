"""Print how one or more runs fared, and write an HTML page of plots."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from verl_brorl.cli.columns import print_columns
from verl_brorl.cli.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's trainer.default_local_dir, or its brorl_run.jsonl; the others are compared with the first",
    )
    parser.add_argument("--out", type=Path, default="brorl_report.html", help="the page (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    print_report(args.runs, args.out)
    return 0


def print_report(runs: Sequence[Path], out: Path) -> None:
    """Writes the page, and prints its tables and its path."""
    from verl_brorl.analysis import write_report

    for table in write_report(runs, out):
        print(printable(table.title))
        if table.rows:
            print_columns([table.header, *table.rows], table.text_columns)
        for note in table.notes:
            print(f"  * {printable(note)}")
        print()
    print(f"Wrote {printable(out)}")
