"""JSON and JSON Lines, a record at a time."""

import json
import re
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper
from typing import Any, Self, TextIO

from verl_brorl.data.source import MAX_RECORD_CHARS, Row
from verl_brorl.errors import UsageError
from verl_brorl.nesting import TooDeep

_READ_CHARS = 1 << 16
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


class TypedFloat(float):
    """A JSON number that prints as it was typed, so that the gold 0.10 or 3.14159265358979323846 keeps its digits."""

    typed: str

    def __new__(cls, typed: str) -> Self:
        number = super().__new__(cls, typed)
        number.typed = typed
        return number

    def __str__(self) -> str:
        return self.typed


# Not strict: a tab typed inside a string has only one meaning.
_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)


def json_rows(stream: BufferedReader, encoding: str, one_a_line: bool) -> Iterator[tuple[str, Row]]:
    """A list of objects, or objects one after another, whichever of .json and .jsonl the file is called."""
    is_list = stream.peek().decode(encoding, errors="ignore").lstrip().startswith("[")
    with TextIOWrapper(stream, encoding=encoding) as text:
        yield from _lines(text) if one_a_line and not is_list else _records(text, is_list)


def _lines(text: TextIO) -> Iterator[tuple[str, Row]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), 1):
        if len(line) == MAX_RECORD_CHARS:
            raise UsageError(f"line {number} is longer than the limit of {MAX_RECORD_CHARS:,} characters")
        # Files joined with `cat` have a byte-order mark in the middle.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = _DECODER.decode(line)
        except RecursionError as error:
            raise TooDeep(f"line {number}") from error
        except ValueError as error:
            raise UsageError(
                f"line {number} is not one JSON object ({getattr(error, 'msg', error)}): {line[:60]}. "
                "Correct or remove the line; if records span lines, name the file .json"
            ) from error
        yield f"line {number}", _as_row(record, f"line {number}")


def _records(text: TextIO, is_list: bool) -> Iterator[tuple[str, Row]]:
    """Not with ijson: it refuses NaN, takes quadratic memory on deep nesting, and crashes on very long integers."""
    unread, position, count = "", 0, 0
    while True:
        place, gap = f"row {count + 1}", _BETWEEN_RECORDS.match(unread, position)
        assert gap
        marks = "".join(gap[0].split()).replace("[]", "")
        try:
            record, position = _DECODER.raw_decode(unread, gap.end())
        except RecursionError as error:
            raise TooDeep(place) from error
        except ValueError as error:
            # The record may go on past what has been read. Doubling keeps the time linear in its length.
            unread, position, at_end = unread[position:], 0, gap.end() == len(unread)
            if more := text.read(min(max(_READ_CHARS, len(unread)), MAX_RECORD_CHARS - len(unread))):
                unread += more
                continue
            if len(unread) == MAX_RECORD_CHARS:
                raise _invalid(place, f"no valid record within {MAX_RECORD_CHARS:,} characters") from error
            if at_end and marks == ("]" if is_list and count else ""):
                return
            raise _invalid(place, "the file ends early" if at_end else getattr(error, "msg", error)) from error
        # Lists that were joined with `cat` have `][` between them.
        if marks not in (("",) if not is_list else (",", "][") if count else ("[",)):
            raise _invalid(place, "a comma or a bracket before it is missing or out of place")
        count += 1
        yield place, _as_row(record, place)


def _invalid(place: str, cause: object) -> UsageError:
    return UsageError(f"the JSON is invalid in {place} ({cause}). Correct it there")


def _as_row(record: Any, place: str) -> Row:
    if not isinstance(record, dict):
        raise UsageError(f'{place} is not an object. Write each record as {{"problem": ..., "answer": ...}}')
    return record
