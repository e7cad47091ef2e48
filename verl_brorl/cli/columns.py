"""Printing a table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from verl_brorl.printing import printable

if TYPE_CHECKING:
    from verl_brorl.analysis.table import Table


def print_columns(rows: Sequence[Sequence[str]], text_columns: int = 0) -> None:
    """The first `text_columns` columns are aligned left, and the figures after them right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(f"{cell:{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row)))


def print_tables(tables: Sequence["Table"]) -> None:
    for table in tables:
        print(printable(table.title))
        for finding in table.findings:
            print(printable(finding))
        if table.rows:
            print_columns([table.header, *table.rows], table.text_columns)
        for note in table.notes:
            print(f"  * {printable(note)}")
        print()
