"""What subcommands share at the terminal: the types of their arguments."""

import argparse
import json
from typing import Any


def whole_number(text: str) -> int:
    """An argparse type: 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive_number(text: str) -> int:
    if not whole_number(text):
        raise argparse.ArgumentTypeError("expected at least 1")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to 1, not {text!r}")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"name": false}'""") from error


def add_sandbox_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--sandbox-url", metavar="URL", help="a SandboxFusion service to run programs (default: bubblewrap, here)"
    )
