"""Convert a data set to verl's Parquet format, with expert traces in `target`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from verl_brorl.cli.terminal import printable, whole_number
from verl_brorl.errors import UsageError

if TYPE_CHECKING:
    from verl_brorl.data.prepare import Summary

_COLUMNS = {
    "prompt": "the problem, as text or chat messages",
    "gold": "the right answer, or a solution that ends in it",
    "trace": "the expert's response, or a list of generations",
    "thinking": "thinking to put before the response, inside <think> tags",
    "correct": "for each generation, whether it is right",
    "complete": "for each generation, whether it is finished",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a Parquet, JSON, JSON Lines or CSV file, a folder of them, or a hub name")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.parquet", help="the file to write")

    reading = parser.add_argument_group("reading")
    reading.add_argument("--encoding", help="of a text file (default: utf-8)")
    reading.add_argument("--subset", help="of a hub data set")
    reading.add_argument("--split", help="of a hub data set or a folder (default: the only one, or train)")

    columns = parser.add_argument_group(
        "columns", "Common names are recognised. A dot leads into a nested field, and '' means no column."
    )
    for part, meaning in _COLUMNS.items():
        columns.add_argument(f"--{part}-column", metavar="NAME", help=meaning)

    rows = parser.add_argument_group("rows")
    rows.add_argument("--data-source", metavar="NAME", help="default: the row's own, or the source's name")
    rows.add_argument(
        "--instruction",
        metavar="TEXT",
        help="appended to each prompt; '' for none (default: ask for the answer in a form that the reward reads, "
        "unless the prompt does or is in verl's format)",
    )
    rows.add_argument("--system", metavar="TEXT", help="the system message of each prompt; '' removes it")
    rows.add_argument("--experts", type=whole_number, metavar="N", help="traces to keep for a prompt (default: 1)")
    rows.add_argument("--no-verify", action="store_true", help="keep golds and traces that the math reward rejects")
    rows.add_argument(
        "--gold-list",
        choices=("parts", "alternatives"),
        help="what a list of golds means (default: alternatives in verl's format, required parts elsewhere)",
    )
    rows.add_argument("--gold-comma", choices=("decimal", "keep"), help="whether the gold 0,5 means 0.5")

    files = parser.add_argument_group("files")
    files.add_argument("--drop-duplicates", action="store_true", help="keep one row for each problem")
    files.add_argument("--val-size", type=_size, metavar="N", help="problems to split off, or a share such as 0.05")
    files.add_argument("--val-out", type=Path, metavar="FILE.parquet", help="default: --out, ending in _val.parquet")
    files.add_argument("--seed", type=whole_number, help="of the split (default: 0)")


def run(args: argparse.Namespace) -> int:
    from verl_brorl.data.convert import ConvertOptions
    from verl_brorl.data.prepare import Outputs, prepare
    from verl_brorl.data.read import ReadOptions

    out, validation = args.out.expanduser(), None
    if args.val_size is not None:
        validation = (args.val_out or out.parent / f"{out.stem}_val.parquet").expanduser()
    elif args.val_out is not None or args.seed is not None:
        raise UsageError("--val-out and --seed describe a validation set. Give its size with --val-size")
    converting = ConvertOptions(
        data_source=args.data_source,
        instruction=args.instruction,
        system=args.system,
        experts=args.experts,
        verify=not args.no_verify,
        gold_list=args.gold_list,
        gold_comma=args.gold_comma,
    )
    summary = prepare(
        args.source,
        Outputs(out, args.drop_duplicates, validation, args.val_size or 0, args.seed or 0),
        {part: name for part in _COLUMNS if (name := getattr(args, f"{part}_column")) is not None},
        ReadOptions(args.encoding, args.subset, args.split),
        converting,
    )
    for line in _describe(summary):
        print(printable(line))
    return 0


def _describe(summary: "Summary") -> list[str]:
    used = (f"{part} = {' or '.join(names)}" for part, names in summary.layout.used.items() if names)
    lines = [f"Read {summary.rows_read:,} rows. Columns: {', '.join(used)}"]
    if unused := summary.layout.unused():
        lines.append(f"Other columns, {'copied' if summary.copies_columns else 'left out'}: {', '.join(unused[:30])}")
    lines += [f"Note: {note}" for note in summary.notes]
    sections = {"Changed": summary.changed, "Dropped": summary.dropped, "Trace left out": summary.without_expert}
    for title, tally in sections.items():
        if tally.total:
            lines += [f"{title}:", *(f"{count:>9,}  {reason}" for count, reason in tally)]
    lines += [
        f"Wrote {file.rows:,} rows to {file.path}, {file.rows_with_expert:,} with an expert trace."
        for file in summary.files
    ]
    return lines


def _size(text: str) -> float:
    size = float(text) if text.replace(".", "", 1).isdecimal() else 0.0
    if size <= 0 or (size > 1 and not size.is_integer()):
        raise argparse.ArgumentTypeError(f"expected a count such as 500 or a share such as 0.05, not {text!r}")
    return size
