"""Printing users' text without letting it drive the terminal."""


def printable(text: object) -> str:
    """`text` on one line, with control characters such as ESC and newline written as escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
