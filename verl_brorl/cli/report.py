"""Print how runs fared, what they learnt and forgot, and what to try next, and write an HTML page of plots."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import print_tables, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="a run's trainer.default_local_dir, or a folder of `evaluate`; the others are compared with the first",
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
        choices=("compute", "generated", "time"),
        default="compute",
        help="what runs are compared at: generated and trained tokens (the default), generated ones, or time",
    )
    parser.add_argument("--out", type=Path, default="brorl_report.html", help="the page (default: %(default)s)")
    parser.add_argument("--csv", type=Path, metavar="FILE.csv", help="also write the table of benchmarks here")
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
    groups = {name: list(map(Path, seeds)) for name, *seeds in args.group}
    if len(groups) < len(args.group):
        raise UsageError("two groups have the same name: give all of a method's seeds after one --group")
    print_report(args.runs, args.out, args.csv, args.json, groups, args.cost, args.prompts)
    return 0


def print_report(
    runs: Sequence[Path],
    out: Path,
    csv: Path | None = None,
    json: Path | None = None,
    groups: Mapping[str, Sequence[Path]] | None = None,
    cost: str = "compute",
    prompts: Path | None = None,
) -> None:
    """Writes the page, and prints its tables and its path."""
    from verl_brorl.analysis import write_report

    print_tables(write_report(runs, out, csv=csv, json=json, groups=groups, cost=cost, prompts=prompts))
    print(f"Wrote {printable(', '.join(str(path) for path in (out, csv, json, prompts) if path))}")
