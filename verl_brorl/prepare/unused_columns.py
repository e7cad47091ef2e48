"""Stops `prepare` where a column that it would leave out could change the question or the answer."""

import re
from collections import Counter
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.prepare import answers, images
from verl_brorl.prepare.answers import lacks_options
from verl_brorl.prepare.layout import (
    AMBIGUOUS_GOLDS,
)
from verl_brorl.text.cells import parse_cell

MEDIA_COLUMNS = ("images", "videos", "audios")
_PART_OF_QUESTION = re.compile(
    r"(?:\w+_)?(?:body|context|passage|story|table|paragraph|article|premise|hypothesis|background|scenario|stem)s?"
    r"|input|instruction|question|problem|history|tools|starter_code|(?:image|img|figure|diagram|picture)s?(?:_?\d+|_url|_path)?"
)
_OPTIONS = re.compile(r"(?:\w+_)?(?:choices|options|candidates|alternatives|endings|distractors)(?:_list)?")
_ANSWER = re.compile(
    r"(?!.*(?:type|pred|model|extract|is_))(?:\w+_)?(?:answer|ans|label|gold|truth|reference|result)s?"
)
_VERDICT_OR_TOPIC = re.compile(r"[01]|[A-Za-z _&-]{2,}")
_ROWS_TO_INSPECT = 1000
_FLAGS = {"question": "--context-column", "options": "--choices-column", "answer": "--gold-column"}
_FLAGS["media"] = "--keep-column"


class UnusedColumns:
    """Stops `prepare` for an unused column that could matter: at once by its name, or else by what most rows hold."""

    def __init__(self) -> None:
        self._rows = 0
        self._signs: Counter[tuple[str, str]] = Counter()  # by column and by what it may be
        self._contradicts: set[str] = set()
        self._odd_labels = 0

    def observe(self, cells: Record, prompt: str, gold: str, gold_column: str | None, has_trace: bool) -> None:
        """Refuses an unused column that is named like a part of the question or answer, and gathers signs on others.

        `cells` are left out and not blank. `gold_column` is None if the gold is from a trace, and '' if the user named
        it.
        """
        self._rows += 1
        self._odd_labels += gold_column == "label" and has_trace and bool(_VERDICT_OR_TOPIC.fullmatch(gold))
        for name, cell in cells.items():
            if name in MEDIA_COLUMNS[1:]:
                raise _left_out_error(name, "media")
            if _PART_OF_QUESTION.fullmatch(name) and images.holds_images(name, cell):
                raise UsageError(
                    f"the column {name} holds images too, which may be the same ones. Pass --ignore-column {name}, or "
                    "put all of a row's images in one list"
                )
            if _PART_OF_QUESTION.fullmatch(name) and " ".join(str(cell).split()) not in prompt:
                raise _left_out_error(name, "question")
            if _OPTIONS.fullmatch(name) and lacks_options(prompt, "B"):
                raise _left_out_error(name, "options")
            is_rival = (
                gold_column in AMBIGUOUS_GOLDS and name in AMBIGUOUS_GOLDS and _has_digit(cell) == _has_digit(gold)
            )
            if (is_rival or (gold_column is None and _ANSWER.fullmatch(name))) and not answers.states_gold(cell, gold):
                raise _left_out_error(name, "answer")
            if self._rows <= _ROWS_TO_INSPECT:
                self._count_signs(name, cell, prompt, gold, gold_column is None)

    def _count_signs(self, name: str, cell: Any, prompt: str, gold: str, gold_is_guessed: bool) -> None:
        """Counts the signs that an unused cell holds the options, a part of the question, or the answer."""
        text = str(cell)
        count = len(items) if isinstance(items := parse_cell(cell, refuse=False), list | dict) else 0
        has_options = not lacks_options(text, "B")
        if (lacks_options(prompt, gold) and (count > 1 or has_options)) or (
            count > 2 and gold in list("0123456789")[:count]
        ):
            self._signs[name, "options"] += 1
        is_story = isinstance(cell, str) and len(text.split()) > 3 and not answers.marked_answer(text)
        if is_story and _has_digit(text) and _has_digit(gold) and not _has_digit(prompt):
            self._signs[name, "question"] += 1
        if gold_is_guessed and len(text) < 100 and not isinstance(cell, list | dict):
            if answers.states_gold(cell, gold):
                self._signs[name, "answer"] += 1
            else:
                self._contradicts.add(name)

    def require_harmless(self) -> None:
        """Refuses an unused column that held options, question or answer in many rows, or an unclear `label`."""
        if self._odd_labels == self._rows > 0:
            raise UsageError(
                "the column label could hold the answers, verdicts on the responses, or topics. "
                "Pass --gold-column label, --correct-column label or --ignore-column label"
            )
        rows = min(self._rows, _ROWS_TO_INSPECT)
        for (name, kind), count in self._signs.items():
            # A model's responses may be right less than half of the time.
            may_be_answers = count >= rows / 4 and name in self._contradicts
            is_suspect = may_be_answers if kind == "answer" else count > rows * 3 / 4
            if is_suspect:
                raise _left_out_error(name, kind)


def _has_digit(cell: Any) -> bool:
    return bool(re.search(r"\d", str(cell)))


def _left_out_error(name: str, kind: str) -> UsageError:
    """Returns the error for a column that could matter but would be left out, with the flags that settle it."""
    what = "be part of the question" if kind in ("question", "media") else f"hold the {kind}"
    return UsageError(
        f"the column {name} could {what}, but would be left out. "
        f"Use it with {_FLAGS[kind]} {name}, or leave it out with --ignore-column {name}"
    )
