"""What subcommands share at the terminal: safe printing of users' text, and an argument type."""

import argparse
import sys


def printable(text: object) -> str:
    """`text` on one line, with control characters such as ESC and newline written as escapes."""
    line = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
    encoding = sys.stdout.encoding or "utf-8"  # an ASCII locale must not turn a report into a crash
    return line.encode(encoding, errors="backslashreplace").decode(encoding)


def whole_number(text: str) -> int:
    """An argparse type: 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)
