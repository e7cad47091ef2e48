"""Users' text at the terminal."""

import sys


def printable(text: object) -> str:
    """`text` on one line, with control characters such as ESC and newline written as escapes."""
    line = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
    encoding = sys.stdout.encoding or "utf-8"  # an ASCII locale must not turn a report into a crash
    return line.encode(encoding, errors="backslashreplace").decode(encoding)
