"""Run BroRL's token-level simulator, which shows what more rollouts do to one softmax."""

import argparse
import json
import sys
from dataclasses import fields
from pathlib import Path

from verl_brorl.text.terminal import print_columns, printable

_COLUMNS = {
    "rollouts": ("N", ","),
    "initial_correct_mass": ("mass at start", ".3f"),
    "correct_mass": ("at end", ".3f"),
    "improved_share": ("improved", ".0%"),
    "worst_drop": ("worst drop", ".1e"),
    "sampled_correct": ("sampled correct", ".1e"),
    "sampled_wrong": ("sampled wrong", ".1e"),
    "unsampled_coupling": ("coupling", ".1e"),
    "negative_balance_share": ("steps with sum < 0", ".1%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    parser.add_argument(
        "--rollouts", type=int, nargs="+", default=[4, 8, 16, 512, 51_200], metavar="N", help="draws a step"
    )
    parser.add_argument("--vocabulary", type=int, default=128_000, help="tokens")
    parser.add_argument("--correct", type=int, default=10_000, help="how many of the tokens are correct")
    parser.add_argument("--steps", type=int, default=1000, help="AdamW steps for each N")
    parser.add_argument("--lr", type=float, default=1e-3, help="AdamW's learning rate")
    parser.add_argument("--weight-decay", type=float, default=0.01, help="AdamW's weight decay")
    parser.add_argument("--seed", type=int, default=0, help="seed of the draws")
    parser.add_argument("--out", type=Path, default="brorl_simulation.png", help="the plot: .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each N, not a table")


def run(args: argparse.Namespace) -> int:
    """Runs the simulator, prints a table or JSON, and writes the plot."""
    from tqdm import tqdm

    from verl_brorl.analysis.simulator import SUFFIXES, SimulationOptions, simulate, write_plot
    from verl_brorl.files.writing import check_output

    settings = SimulationOptions(**{field.name: getattr(args, field.name) for field in fields(SimulationOptions)})
    check_output(args.out, SUFFIXES)
    with tqdm(total=settings.steps * len(settings.rollouts), unit="step", leave=False, disable=None) as progress:
        simulations = simulate(settings, progress.update)
    summaries = [simulation.summary() for simulation in simulations]
    if args.json:
        print(json.dumps(summaries, indent=2))
    else:
        rows = [[format(summary[key], spec) for key, (_, spec) in _COLUMNS.items()] for summary in summaries]
        print_columns([[title for title, _ in _COLUMNS.values()], *rows])
    write_plot(simulations, args.out)
    print(f"Wrote {printable(args.out)}", file=sys.stderr)
    return 0
