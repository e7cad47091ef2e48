"""JSON and JSON Lines, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Self, TextIO

from verl_brorl.data.records import MAX_RECORD_CHARS, Record
from verl_brorl.errors import UsageError
from verl_brorl.nesting import TooDeep

_READ_CHARS = 1 << 20
# Files that were joined with `cat` have a byte-order mark in the middle.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff,\[\]]*")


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


def json_rows(text: TextIO) -> Iterator[tuple[str, Record]]:
    """A list of objects, or objects one after another, whichever of .json and .jsonl the file is called.

    Not with ijson: it refuses NaN, takes quadratic memory on deep nesting, and crashes on very long integers.
    """
    unread, position, count, line, is_list = "", 0, 0, 1, False
    while True:
        gap = _BETWEEN_RECORDS.match(unread, position)
        assert gap
        is_list = is_list if count else "[" in gap[0]
        place = f"row {count + 1}" if is_list else "line " + str(line + gap[0].count("\n"))
        marks = "".join(gap[0].replace("\ufeff", "").split()).replace("[]", "")
        try:
            record, end = _DECODER.raw_decode(unread, gap.end())
        except RecursionError as error:
            raise TooDeep(place) from error
        except ValueError as error:
            # The record may go on past what has been read. Doubling keeps the time linear in its length.
            unread, position, at_end = unread[position:], 0, gap.end() == len(unread)
            if more := text.read(min(max(_READ_CHARS, len(unread)), MAX_RECORD_CHARS - len(unread))):
                unread += more
                continue
            if at_end and marks == ("]" if is_list and count else "") and len(unread) < MAX_RECORD_CHARS:
                return
            cause = "the file ends early" if at_end else getattr(error, "msg", error)
            limit = f"; a record has a limit of {MAX_RECORD_CHARS:,} characters" * (len(unread) == MAX_RECORD_CHARS)
            raise _invalid(place, f"{cause}{limit}") from error
        # Lists that were joined with `cat` have `][` between them.
        if marks not in (("",) if not is_list else (",", "][") if count else ("[",)):
            raise _invalid(place, "a comma or a bracket before it is missing or out of place")
        if not isinstance(record, dict):
            raise UsageError(f'{place} is not an object. Write each record as {{"problem": ..., "answer": ...}}')
        count, line, position = count + 1, line + unread.count("\n", position, end), end
        yield place, record


def _invalid(place: str, cause: object) -> UsageError:
    return UsageError(f"the JSON is invalid in {place} ({cause}). Correct it there")
