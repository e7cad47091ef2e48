"""CSV as spreadsheets save it. Every cell stays text, so that the gold `025` is not read as 25."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TextIO

from verl_brorl.data.records import MAX_RECORD_CHARS, Record, Records
from verl_brorl.errors import UsageError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50


def csv_records(text: TextIO, rate_header: Callable[[list[str]], int]) -> Records:
    """The header is the line, and the separator the one, in which `rate_header` finds the most wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    head = list(islice(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), HEADER_WITHIN_LINES))
    start, separator = _find_header(head, rate_header)
    records = Records(_rows(chain(head[start:], text), separator, start), semicolons=separator == ";")
    if title := [line.strip() for line in head[:start] if line.strip(SEPARATORS + '" \r\n')]:
        records.notes.append(f"skipped {len(title)} line(s) above the header, starting with: {title[0][:60]}")
    return records


def _find_header(head: list[str], rate_header: Callable[[list[str]], int]) -> tuple[int, str]:
    def rating(candidate: tuple[int, str]) -> tuple[int, bool]:
        number, separator = candidate
        names = [name for name in next(csv.reader([head[number]], delimiter=separator), []) if name.strip()]
        return rate_header([name.strip().strip('"') for name in names]), len(names) > 1

    candidates = [(number, separator) for number in range(len(head)) for separator in SEPARATORS]
    return max(candidates, key=rating, default=(0, ","))


def _rows(lines: Iterator[str], separator: str, lines_above: int) -> Iterator[tuple[str, Record]]:
    # Strict, because otherwise one unclosed quote would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = lines_above + 1
    try:
        names = next(reader, [])
        header, width = _checked_header(names), 0
        line = lines_above + reader.line_num + 1
        for cells in reader:
            # A separator may end every row, but one in a single row has shifted its cells.
            width = width or (max(len(cells), len(names)) if any(cells) else 0)
            if any(cell.strip() for cell in cells[len(header) :]) or (len(cells) > width and any(cells)):
                raise UsageError(
                    f"line {line} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put double quotes around a cell that contains {separator!r}"
                )
            if [cell.strip() for cell in cells[: len(header)]] != header:  # joined files repeat their header
                cells += [""] * (len(header) - len(cells))
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"the row at line {line} is not valid CSV ({error}). Close its quotes, and double any quote inside a cell"
        ) from error


def _checked_header(cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    names = [name.casefold() for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"the header has two columns named {repeated[0]!r}. Rename one")
    return header
