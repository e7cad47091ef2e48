"""What the commands show: users' text made printable, tables, and counts of what happened to rows."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

BLANK = "-"

EXAMPLES = 3


def printable(text: object) -> str:
    """Returns `text` on one line, with control characters such as ESC and newline written as escapes."""
    line = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
    encoding = sys.stdout.encoding or "utf-8"  # an ASCII locale must not turn a report into a crash
    return line.encode(encoding, errors="backslashreplace").decode(encoding)


def abridged(text: str, most: int) -> str:
    """Returns both ends of a text that is longer than `most`, since texts often share their first or last words."""
    return text if len(text) <= most else f"{text[: most // 2 + 5]} ... {text[10 - most // 2 :]}"


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns hold names, and the others figures."""

    title: str
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    text_columns: int = 1
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # what it comes to, said above it


def percent(share: float) -> str:
    """Formats a share as a percentage with two decimals."""
    return f"{share:.2%}"


def print_columns(rows: Sequence[Sequence[str]], text_columns: int = 0) -> None:
    """Prints the rows in aligned columns: the first `text_columns` to the left, and the figures to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row)))


def print_tables(tables: Sequence[Table]) -> None:
    """Prints each table with its title, findings and notes."""
    for table in tables:
        print(printable(table.title))
        for finding in table.findings:
            print(printable(finding))
        if table.rows:
            print_columns([table.header, *table.rows], table.text_columns)
        for note in table.notes:
            print(f"  * {printable(note)}")
        print()


class Tally:
    """Counts of rows by reason, each with a few examples."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}

    def add(self, reason: str, example: str = "", count: int = 1) -> None:
        """Counts `count` rows under this reason, and keeps the example if it is among the first few."""
        if count:
            self.counts[reason] += count
            examples = self._examples.setdefault(reason, [])
            if example and len(examples) < EXAMPLES:
                examples.append(example)

    @property
    def total(self) -> int:
        """Returns the count over all reasons."""
        return self.counts.total()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yields each count with its reason and examples, the largest first."""
        for reason, count in self.counts.most_common():
            examples = self._examples[reason]
            more = ", ..." if count > len(examples) else ""
            yield count, f"{reason} ({', '.join(examples)}{more})" if examples else reason
