"""The `verl-brorl` command: argument parsing and printing only.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. It imports what it needs inside
`run`, so that `--help` loads neither torch nor verl.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import printable

__all__ = ["main"]

SUBCOMMANDS = ("demo", "prepare", "check", "evaluate", "report", "simulate")
_TRAINING = """\
To train, add a method to your own command:

  python -m verl.trainer.main_ppo <your whole command> +method=NAME

  adaptive   more rollouts only for the prompts that fail. Start here
  brorl      512 rollouts for every prompt
  rl_plus    an expert's trace among each prompt's rollouts

+recipe=plugin gives your own method the plugin's trainer and metrics. +recipe=NAME also sets all other
hyper-parameters, for a run from nothing. Without a GPU, set VERL_PLATFORM=cpu and add +recipe=cpu."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns its exit status. A user's mistake is printed in place of a traceback."""
    parser = argparse.ArgumentParser(
        prog="verl-brorl",
        description="Prepare data for RL with verl, evaluate models, and report on runs.",
        epilog=_TRAINING,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name in SUBCOMMANDS:
        module = import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (UsageError, OSError) as error:
        # The message may quote a user's file.
        print(f"verl-brorl {args.subcommand}:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
