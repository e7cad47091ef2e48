"""Whether what a program prints or returns is what a test expects."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from itertools import zip_longest
from numbers import Integral, Real
from typing import Any

TOLERANCE = Decimal("1e-6")
_FLOAT_NOISE = Decimal("1e-13")
# The tolerance grows with a number, but only this far, where its decimals go on and where they end early.
_MOST_IF_ROUNDED, _MOST_IF_EXACT = Decimal("0.1"), Decimal("0.001")
_MANY_PLACES, _PLACES_OF_NO_FLOAT = 5, 21

_DECIMAL = re.compile(r"-?(?:0|[1-9]\d*)(?:\.(\d+))?([eE][-+]?\d{1,3})?")  # 007 is not 7
_PLACES = re.compile(r"\d\.(\d+)")
_WIDE_GAP = re.compile(r"(?:\t|  )\S")
# Whole lines, a few thousand characters at a time. These are the line ends of `str.splitlines`.
_SOME_LINES = re.compile(r".{1,4096}[^\n\r\v\f\x1c-\x1e\x85\u2028\u2029]*", re.S)


def same_value(value: Any, expected: Any, text_keys: bool = False) -> bool:
    """Returns whether a function's value equals the expected one, with a tolerance for floats.

    `expected` comes from JSON, which turns keys into text. With `text_keys` they were text before.
    """
    if isinstance(expected, list):
        is_as_long = isinstance(value, (list, tuple)) and len(value) == len(expected)
        return is_as_long and all(map(same_value, value, expected, [text_keys] * len(expected)))
    if isinstance(expected, dict) and isinstance(value, dict):
        keyed = value if text_keys else {str(key): item for key, item in value.items()}
        has_keys = len(value) == len(expected) and keyed.keys() == expected.keys()
        return has_keys and all(same_value(keyed[key], expected[key], text_keys) for key in keyed)
    if isinstance(expected, float) and isinstance(value, (Real, Decimal)) and value != expected:
        return _is_close(Decimal(int(value) if isinstance(value, Integral) else float(value)), repr(expected))
    return (value == expected) is True  # an array compares item by item


def _is_close(value: Decimal, expected: str) -> bool:
    """Returns whether the value is within the tolerance of the expected decimal, which depends on how it is written."""
    if not (value.is_finite() and (number := _DECIMAL.fullmatch(expected))):
        return False
    decimals, size = number[1] or "", abs(Decimal(expected))
    places = len(decimals.rstrip("0"))
    is_rounded = number[2] or places > _MANY_PLACES
    most = _MOST_IF_ROUNDED if is_rounded else min(_MOST_IF_EXACT, Decimal(5).scaleb(-places - 1))
    noise = _FLOAT_NOISE * size if is_rounded or len(decimals) > 2 else 0
    return abs(value - Decimal(expected)) <= max(TOLERANCE, min(TOLERANCE * size, most), noise)


class Printouts:
    """A problem's tests through standard input. Only together do they show whether spaces or digits are its task."""

    def __init__(self, inputs: list[Any], outputs: list[Any]) -> None:
        self.inputs, self._outputs = list(map(_as_text, inputs)), list(map(_as_text, outputs))

    def match(self, printed: str, number: int) -> bool:
        """Returns whether the printed text matches the expected output of test `number`.

        It goes row by row, since a list of short rows takes a hundred times the memory of their text.
        """
        wanted = self._outputs[number]
        if printed.rstrip("\r\n") == wanted.rstrip("\r\n"):
            return True
        if self._only_spacing_changes:
            return printed.replace("\r\n", "\n").rstrip("\n") == wanted.replace("\r\n", "\n").rstrip("\n")
        has_same_gaps = True
        for place, (row, wanted_row) in enumerate(
            zip_longest(_nonblank_lines(printed), _nonblank_lines(wanted), fillvalue="")
        ):
            if row == wanted_row:
                continue
            wanted_words = wanted_row.split()
            words = row.split(maxsplit=len(wanted_words))
            is_alike = words == wanted_words or all(map(self._same_word, words, wanted_words))
            if len(words) != len(wanted_words) or not is_alike:
                return False
            # Some sets have stripped their outputs, which takes the first row's indentation from a drawing.
            is_stripped = place == 0 and not wanted_row[0].isspace() and _is_drawing(wanted)
            row = row.lstrip() if is_stripped else row
            is_one_word = row == words[0] and wanted_row == wanted_words[0]
            has_same_gaps = has_same_gaps and (is_one_word or _gaps(row) == _gaps(wanted_row))
        return has_same_gaps or not (self._has_wide_gaps or _is_drawing(wanted))

    def _same_word(self, word: str, expected: str) -> bool:
        """Returns whether a printed word equals the expected one, or is the same number within the tolerance.

        Only a number that is expected with a point may be rounded, and only where some output has one.
        """
        if word == expected or not ((given := _DECIMAL.fullmatch(word)) and (wanted := _DECIMAL.fullmatch(expected))):
            return word == expected
        if not wanted[1]:
            return bool(given[1]) and any(self._decimal_places) and Decimal(word) == Decimal(expected)
        if self._asks_for_digits:
            return False
        # Where all decimals are short, they are a format, and 1.1 is not 1.10. But 0.3 may be a float's short form.
        if not self._has_many_places and (len(given[1] or "") <= _MANY_PLACES or re.search(r"\.\d+0$|[eE]", expected)):
            return False
        if abs(number := float(expected)) < 1e6 and abs(float(word) - number) < 9e-7:
            return True  # most are, and floats are quicker
        return _is_close(Decimal(word), expected)

    @cached_property
    def _only_spacing_changes(self) -> bool:
        """Returns whether each output has the words of its input, perhaps without a first line such as a count."""
        return any(self._outputs) and all(
            given.strip() and wanted.split() in (given.split(), given.partition("\n")[2].split())
            for given, wanted in zip(self.inputs, self._outputs)  # noqa: B905
        )

    @cached_property
    def _has_wide_gaps(self) -> bool:
        """Returns whether at least half of the inputs or outputs have tabs or double spaces. Stray ones are rarer."""
        return any(
            2 * sum(map(bool, map(_WIDE_GAP.search, each))) >= len(each) for each in (self._outputs, self.inputs)
        )

    @cached_property
    def _decimal_places(self) -> list[int]:
        """Returns the largest number of decimal places in each expected output."""
        return [max(map(len, _PLACES.findall(text)), default=0) for text in self._outputs]

    @cached_property
    def _has_many_places(self) -> bool:
        """Returns whether some expected output has a number with five or more decimal places."""
        return max(self._decimal_places) >= _MANY_PLACES

    @cached_property
    def _asks_for_digits(self) -> bool:
        """Returns whether digits must be exact: each input names their number, or outputs outdo a float's."""
        are_named = (str(places) in given.split() for places, given in zip(self._decimal_places, self.inputs))  # noqa: B905
        return min(self._decimal_places) >= _PLACES_OF_NO_FLOAT or (
            len(set(self._decimal_places)) > 1 and all(are_named)
        )


def _nonblank_lines(text: str) -> Iterator[str]:
    """Yields the lines that are not blank, without the space at their ends."""
    for lines in _SOME_LINES.finditer(text):
        yield from filter(None, map(str.rstrip, lines[0].splitlines()))


def _gaps(row: str) -> tuple[str, ...]:
    """Returns the row's indentation, and the space between its words."""
    return tuple(re.split(r"\S+", row)[:-1])


def _is_drawing(text: str) -> bool:
    """Returns whether the text's spaces carry meaning, as in ASCII art. Many sets have stray ones that do not."""
    if not re.search(r"[^\W_]", text):
        return True
    gaps = set(map(_gaps, _nonblank_lines(text)))
    is_hollow = any(len(gap) > 1 for each in gaps for gap in each[1:]) and len(gaps) > 1
    return is_hollow or len({each[0] for each in gaps}) > 1


def _as_text(lines: Any) -> str:
    """Returns a test's input or output as one string, joining a list of lines."""
    return "".join(f"{line}\n" for line in lines) if isinstance(lines, list) else str(lines)
