"""Convert a data set to verl's Parquet format, with expert traces in `target`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from verl_brorl.cli.options import (
    add_right_at_argument,
    add_sandbox_argument,
    add_template_arguments,
    json_object,
    model_options,
    share,
    whole_number,
)
from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import printable

if TYPE_CHECKING:
    from verl_brorl.prepare.pipeline import Summary
    from verl_brorl.prepare.refine import Refinements

_COLUMNS = {
    "prompt": "the problem, as text or chat messages",
    "context": "a story or table to put before the prompt; commas separate several columns",
    "choices": "the options of a multiple-choice question; commas separate several columns",
    "system": "the system message",
    "gold": "the right answer, or a solution that ends in it",
    "trace": "the expert's response, or a list of generations",
    "thinking": "thinking to put before the response, inside <think> tags",
    "correct": "for each generation, whether it is right",
    "complete": "for each generation, whether it is finished",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: verl-brorl prepare problems.csv --out train.parquet --val-size 100"
    parser.add_argument(
        "source",
        nargs="+",
        help="a Parquet, JSON, JSON Lines or CSV file, a folder of them, a hub name, or reasoning_gym:TASK,...",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.parquet", help="the file to write")

    reading = parser.add_argument_group("reading")
    reading.add_argument("--encoding", help="a text file's encoding (default: utf-8)")
    reading.add_argument("--subset", help="which subset of a hub data set to read")
    reading.add_argument(
        "--split", help="which split of a hub data set or a folder to read (default: the only one, or train)"
    )

    columns = parser.add_argument_group(
        "columns", "Common names are recognised. A dot leads into a nested field, and '' means no column."
    )
    for part, meaning in _COLUMNS.items():
        columns.add_argument(f"--{part}-column", metavar="NAME", help=meaning)
    columns.add_argument(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column that plays no part in the question or the answer; may be repeated",
    )
    columns.add_argument(
        "--keep-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column to copy into extra_info, where your reward can read it; may be repeated",
    )

    rows = parser.add_argument_group("rows")
    rows.add_argument(
        "--data-source",
        metavar="NAME",
        help="the name under which scores are reported (default: the row's own, or the source's name)",
    )
    rows.add_argument(
        "--instruction",
        metavar="TEXT",
        help="appended to each prompt; '' for none (default: ask for the answer in a form that the reward reads, "
        "unless the prompt does or is in verl's format)",
    )
    rows.add_argument("--system", metavar="TEXT", help="the system message of each prompt; '' removes it")
    rows.add_argument("--experts", type=whole_number, metavar="N", help="traces to keep for a prompt (default: 1)")
    rows.add_argument(
        "--no-verify", action="store_true", help="keep right answers (golds) and traces that our reward rejects"
    )
    rows.add_argument(
        "--keep-partial",
        action="store_true",
        help="also keep traces that stop before a final answer, for brorl.expert.use=prefix",
    )
    rows.add_argument(
        "--gold-list",
        choices=("parts", "alternatives"),
        help="what a list of golds means (default: alternatives in verl's format, required parts elsewhere)",
    )
    rows.add_argument("--gold-comma", choices=("decimal", "keep"), help="whether the gold 0,5 means 0.5")
    rows.add_argument(
        "--choice-gold", choices=("from-0", "from-1", "text"), help="how a gold that is no letter names its option"
    )
    add_sandbox_argument(rows)

    results = parser.add_argument_group("with the results of `evaluate` or of training")
    results.add_argument(
        "--pass-rates",
        type=Path,
        metavar="FOLDER",
        help="keep prompts by their share of right samples in this evaluation, or at their latest visits in this run "
        "or in these dumps of stock verl",
    )
    add_right_at_argument(results)
    results.add_argument(
        "--min-pass-rate", type=share, metavar="SHARE", help="drop prompts below this pass rate (default: 0)"
    )
    results.add_argument(
        "--max-pass-rate", type=share, metavar="SHARE", help="drop prompts above this pass rate (default: 1)"
    )
    results.add_argument(
        "--traces-from",
        type=Path,
        metavar="FOLDER",
        help="take as traces this evaluation's right responses, or this run's or checkpoint's kept successes",
    )
    results.add_argument("--model", help="the student, whose tokens the traces' log-probabilities must fit")
    add_template_arguments(results)

    gym = parser.add_argument_group("Reasoning Gym")
    gym.add_argument("--size", type=whole_number, metavar="N", help="how many puzzles of each task to write")
    gym.add_argument(
        "--task-config", type=json_object, metavar="JSON", help="""by task: '{"countdown": {"max_numbers": 4}}'"""
    )
    gym.add_argument("--keep-lax-tasks", action="store_true", help="allow tasks whose scorer pays wrong answers")

    files = parser.add_argument_group("files")
    files.add_argument(
        "--for",
        dest="trainer",
        choices=("rl", "sft"),
        default="rl",
        help="write for RL (the default), or for verl's supervised trainer",
    )
    files.add_argument("--ability", metavar="NAME", help="keep only rows of this domain, such as code")
    files.add_argument("--drop-duplicates", action="store_true", help="keep one row for each problem")
    files.add_argument(
        "--val-size",
        type=_count_or_share,
        metavar="N",
        help="how many problems to move to a validation file, or a share such as 0.05",
    )
    files.add_argument(
        "--val-out",
        type=Path,
        metavar="FILE.parquet",
        help="the validation file (default: --out, ending in _val.parquet)",
    )
    files.add_argument(
        "--seed",
        type=whole_number,
        help="the seed of the validation split, of puzzles, and of shuffled options (default: 0)",
    )


def run(args: argparse.Namespace) -> int:
    """Converts the sources as the flags say, and prints what was read, changed, dropped and written."""
    from verl_brorl.files.reading import ReadOptions
    from verl_brorl.prepare.gym_rows import GymOptions
    from verl_brorl.prepare.options import ConvertOptions
    from verl_brorl.prepare.pipeline import Outputs, prepare

    out, validation = args.out.expanduser(), None
    if args.val_size is not None:
        validation = (args.val_out or out.parent / f"{out.stem}_val.parquet").expanduser()
    elif args.val_out is not None:
        raise UsageError("--val-out describes a validation set. Give its size with --val-size")
    converting = ConvertOptions(
        data_source=args.data_source,
        instruction=args.instruction,
        system=args.system,
        experts=args.experts,
        verify=not args.no_verify,
        keep_partial=args.keep_partial,
        gold_list=args.gold_list,
        gold_comma=args.gold_comma,
        choice_gold=args.choice_gold,
        seed=args.seed or 0,
        sandbox_url=args.sandbox_url,
        kept_columns=tuple(args.keep_column),
    )
    summary = prepare(
        args.source,
        Outputs(out, args.drop_duplicates, validation, args.val_size or 0, args.seed),
        {part: name for part in _COLUMNS if (name := getattr(args, f"{part}_column")) is not None},
        ReadOptions(args.encoding, args.subset, args.split),
        converting,
        args.ignore_column,
        GymOptions(args.size, args.seed or 0, args.task_config or {}, args.keep_lax_tasks),
        _refinements(args),
    )
    for line in _summary_lines(summary):
        print(printable(line))
    return 0


def _refinements(args: argparse.Namespace) -> "Refinements":
    """Returns the options that filter rows and add traces from an evaluation or a run."""
    from verl_brorl.prepare.refine import Refinements

    bounds = {name: value for name in ("min_pass_rate", "max_pass_rate") if (value := getattr(args, name)) is not None}
    if bool(bounds) != bool(args.pass_rates):
        raise UsageError("--pass-rates needs --min-pass-rate or --max-pass-rate, and they need it")
    if args.model and not args.traces_from:
        raise UsageError("--model applies only to --traces-from. Leave it out")
    return Refinements(
        ability=args.ability,
        pass_rates=args.pass_rates and args.pass_rates.expanduser(),
        right_at=args.right_at,
        traces_from=args.traces_from and args.traces_from.expanduser(),
        experts=1 if args.experts is None else args.experts,
        student=model_options(args),
        for_sft=args.trainer == "sft",
        **bounds,
    )


def _summary_lines(summary: "Summary") -> list[str]:
    """Returns the lines that say what `prepare` read, changed, dropped and wrote."""
    lines = []
    for source in summary.sources:
        used = (f"{part} = {' / '.join(names)}" for part, names in source.layout.used.items() if names)
        lines.append(f"Read {source.rows:,} rows of {source.name}. Columns: {', '.join(used)}")
        if unused := source.layout.unused():
            lines.append(
                f"Other columns, {'copied' if source.copies_columns else 'left out'}: {', '.join(unused[:30])}"
            )
        lines += [f"Note: {note}" for note in source.notes]
    sections = {"Changed": summary.changed, "Dropped": summary.dropped, "Trace left out": summary.without_expert}
    for title, tally in sections.items():
        if tally.total:
            lines += [f"{title}:", *(f"{count:>9,}  {reason}" for count, reason in tally)]
    lines += [f"Warning: {count:,} {reason}." for count, reason in summary.warnings]
    lines += [
        f"Wrote {file.rows:,} rows to {file.path}, {file.rows_with_expert:,} with an expert trace."
        for file in summary.files
    ]
    return lines


def _count_or_share(text: str) -> float:
    """Parses an argument as a positive whole count, or as a share below 1."""
    size = float(text) if text.replace(".", "", 1).isdecimal() else 0.0
    if size <= 0 or (size > 1 and not size.is_integer()):
        raise argparse.ArgumentTypeError(f"expected a count such as 500 or a share such as 0.05, not {text!r}")
    return size
