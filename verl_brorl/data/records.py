"""What every reader yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Record = dict[str, Any]

# Far above a 100,000-token trace times a few dozen generations. A longer record is a broken file.
MAX_RECORD_CHARS = 64_000_000


@dataclass
class Records:
    """Rows, read lazily, each with its place in the words of a message: `line 7` or `row 7`."""

    rows: Iterator[tuple[str, Record]]
    # The size of the job and how much of it is done: in bytes, or in rows where `position` is None.
    total: int | None = None
    position: Callable[[], int] | None = None
    same_columns: bool = True  # false for JSON, where a column may first appear in the last row
    semicolons: bool = False  # spreadsheets separate with semicolons where the comma is the decimal mark
    notes: list[str] = field(default_factory=list)


def numbered(rows: Iterator[Record]) -> Iterator[tuple[str, Record]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
