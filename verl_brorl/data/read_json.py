"""JSON and JSON Lines, a record at a time."""

import json
from collections.abc import Iterator
from decimal import Decimal
from io import BufferedReader, TextIOWrapper
from types import SimpleNamespace
from typing import Any, Self, TextIO

import ijson

from verl_brorl.data.source import MAX_RECORD_CHARS, Row
from verl_brorl.errors import UsageError
from verl_brorl.nesting import MAX_NESTING, TooDeep

# ijson's faster back end, in C, crashes the process on an integer of more than 4,300 digits.
_IJSON = ijson.get_backend("python")
_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class TypedFloat(float):
    """A JSON number that prints as it was typed, so that the gold 0.10 or 3.14159265358979323846 keeps its digits."""

    typed: str

    def __new__(cls, typed: str) -> Self:
        number = super().__new__(cls, typed)
        number.typed = typed
        return number

    def __str__(self) -> str:
        return self.typed


def json_rows(stream: BufferedReader, encoding: str, one_a_line: bool) -> Iterator[tuple[str, Row]]:
    """A list of objects, or objects one after another, whichever of .json and .jsonl the file is called."""
    is_list = stream.peek().decode(encoding, errors="ignore").lstrip().startswith("[")
    with TextIOWrapper(stream, encoding=encoding) as text:
        yield from _lines(text) if one_a_line and not is_list else _records(text, is_list)


def _lines(text: TextIO) -> Iterator[tuple[str, Row]]:
    # Not strict: a tab typed inside a string has only one meaning.
    decode = json.JSONDecoder(parse_float=TypedFloat, strict=False).decode
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), 1):
        if len(line) == MAX_RECORD_CHARS:
            raise UsageError(f"line {number} is longer than the limit of {MAX_RECORD_CHARS:,} characters")
        # Files joined with `cat` have a byte-order mark in the middle.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = decode(line)
        except RecursionError as error:
            raise TooDeep(f"line {number}") from error
        except ValueError as error:
            raise UsageError(
                f"line {number} is not one JSON object ({getattr(error, 'msg', error)}): {line[:60]}. "
                "Correct or remove the line; if records span lines, name the file .json"
            ) from error
        yield f"line {number}", _as_row(record, f"line {number}")


def _records(text: TextIO, is_list: bool) -> Iterator[tuple[str, Row]]:
    utf8 = SimpleNamespace(read=lambda size: text.read(size).encode())
    number = 0

    def events() -> Iterator[tuple[str, Any]]:
        """The depth is checked before ijson names each value's path, which costs the square of the depth."""
        depth = -is_list
        for event, value in _IJSON.basic_parse(utf8, multiple_values=True):
            if (depth := depth + _DEPTH_CHANGE.get(event, 0)) > MAX_NESTING:
                raise TooDeep(f"row {number + 1}")
            yield event, value

    try:
        for number, record in enumerate(_IJSON.items(_IJSON.parse(events()), "item" if is_list else ""), 1):
            yield f"row {number}", _as_row(_with_floats(record), f"row {number}")
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise UsageError(f"the JSON is invalid in row {number + 1} ({error!s:.100}). Correct it there") from error


def _with_floats(value: Any) -> Any:
    """ijson reads a fraction as a Decimal, which keeps its digits but is not what Parquet should store."""
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if isinstance(value, Decimal):
        return TypedFloat(format(value, "f" if -30 < value.adjusted() < 16 else "e"))
    return value


def _as_row(record: Any, place: str) -> Row:
    if not isinstance(record, dict):
        raise UsageError(f'{place} is not an object. Write each record as {{"problem": ..., "answer": ...}}')
    return record
