"""Say whether a method paid, or why a run has stalled and what to try, and write an HTML page with the details."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verl_brorl.cli.options import add_right_at_argument
from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import print_tables, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="a run's trainer.default_local_dir, a folder of `evaluate`, or a stock run's trainer.rollout_data_dir, "
        "which its trainer.validation_data_dir may follow; the others are compared with the first",
    )
    parser.add_argument(
        "--group",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME", "RUN"),
        help="a method's name and its seeds, which are pooled; repeat it for each method",
    )
    parser.add_argument(
        "--cost",
        choices=("compute", "generated", "rollouts", "time"),
        default="compute",
        help="what runs are compared at: generated and trained tokens (the default), generated ones, rollouts or time",
    )
    add_right_at_argument(parser)
    parser.add_argument("--details", action="store_true", help="also print the tables that the page folds away")
    parser.add_argument("--out", type=Path, default="brorl_report.html", help="the page (default: %(default)s)")
    parser.add_argument("--csv", type=Path, metavar="FILE.csv", help="also write the scores and the comparison here")
    parser.add_argument("--pdf", type=Path, metavar="FILE.pdf", help="also write the figures here, one on each page")
    parser.add_argument(
        "--json", type=Path, metavar="FILE.json", help="the same as JSON, with the problems' statuses and the advice"
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="also write every problem, with its status, history and text, to this .csv or .parquet file",
    )


def run(args: argparse.Namespace) -> int:
    """Writes the report on the runs and groups that the flags name, and prints its verdict."""
    groups = {name: list(map(Path, seeds)) for name, *seeds in args.group}
    if len(groups) < len(args.group):
        raise UsageError("two groups have the same name: give all of a method's seeds after one --group")
    files = {name: getattr(args, name) for name in ("csv", "json", "prompts", "pdf")}
    print_report(args.runs, args.out, args.details, groups=groups, cost=args.cost, right_at=args.right_at, **files)
    return 0


def print_report(runs: Sequence[Path], out: Path, details: bool = False, **options: Any) -> None:
    """Writes the page, and prints its verdict and the paths. The options are those of `write_report`."""
    from verl_brorl.analysis import write_report

    tables = write_report(runs, out, **options)
    print_tables(tables if details else tables[:1])
    written = ", ".join(str(path) for path in (out, *options.values()) if isinstance(path, Path))
    print(f"Wrote {printable(written)}")
