"""From a response to its final answer."""

import re
from itertools import pairwise

from verl_brorl.rewards.math.markers import HEDGE, Statement, statements

_END_TOKEN = re.compile(r"<[|\uff5c][^<>\n]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>|<pad>")
_MAX_GAP = 300
_CORRECTION = re.compile(
    r"\b(?:wait|no|actually|correct(?:ed|ion)|mistake|error|wrong|sorry|oops|rather|instead|mean|should be)\b", re.I
)
_CONCLUSION = re.compile(r"\b(?:so|thus|hence|therefore|giv(?:es|ing)|get|which|sum|total|final(?:ly)?)\b", re.I)
_SENTENCE_BREAK = re.compile(r"[.!?]\s|\n\s*\n")
_WORD = re.compile(r"(?<![\\A-Za-z])(?!(?i:answer|option|case|choice)\b)[A-Za-z]{2,}")
_NAME_BEFORE = re.compile(r"(?<![\w\\^])([A-Za-z](?:_\w)?) ?= ?\Z")
_SECOND_GUESS = re.compile(
    r"(?:[\s$,(.*]|\\[)\]]|\\text\{)*+(?i:or|maybe|perhaps|possibly)\b"
    r"(?:[\s$}]|\\[(\[]|maybe|perhaps|possibly|it is|it's|it (?:could|might) be)*+"
    r"(-?\d+(?:[./]\d+)?(?:\\?%)?(?![\w,]\w)|-?\\[dt]?frac\{\d+\}\{\d+\}|[A-E]\b)"
)
_FIRST_GUESS = re.compile(r"\beither (?:\$|\\\()?([^\s$]+?)(?:\$|\\\))?,? or (?:\$|\\\()?\Z", re.I)
_NEXT_IN_COLUMN = re.compile(r" *\r?\n(?:[-*] )?(-?\d+(?:[./]\d+)?) *\r?$", re.M)


def extract_answer(text: str) -> str | None:
    """The final answer as typed, or None if the response states none outside its thinking.

    Answers that are offered side by side come back as one list, "1, 2, 3". That matches a gold with those parts,
    and never a gold that is only one of them.
    """
    visible = text.rpartition("</think>")[2]
    if "<think>" in visible:
        return None
    visible = _END_TOKEN.sub("", visible)
    found = statements(visible)
    if not found or not found[-1].text:
        return None
    offered = [found[-1]]
    for later, earlier in pairwise(reversed(found)):
        if not (earlier.text and _side_by_side(visible[earlier.end : later.start])):
            break
        offered.insert(0, earlier)
    if len({statement.text for statement in offered}) == 1:
        parts = [found[-1].text]
    else:
        parts = [_with_name(visible, statement) for statement in offered]
    return ", ".join(dict.fromkeys(parts + _unmarked_guesses(visible, offered[0].start, offered[-1].end)))


def _unmarked_guesses(text: str, start: int, end: int) -> list[str]:
    """Values that are offered right beside the answer, though not in a box or under a label of their own."""
    guesses = (
        _FIRST_GUESS.search(text, max(0, start - _MAX_GAP), start),
        _SECOND_GUESS.match(text, end, end + _MAX_GAP),
        _NEXT_IN_COLUMN.match(text, end),
    )
    return [guess[1] for guess in guesses if guess]


def _side_by_side(gap: str) -> bool:
    """Whether the text between two answers leaves the first one standing."""
    gap = " ".join(gap.split()) if gap.isspace() else gap
    if len(gap) > _MAX_GAP:
        return False
    sentences = _SENTENCE_BREAK.split(gap)
    if HEDGE.search(sentences[-1]) and not _CORRECTION.search(sentences[-1]):
        return True
    if not _WORD.search(gap):
        return True
    return len(sentences) == 1 and not _CORRECTION.search(gap) and not _CONCLUSION.search(gap)


def _with_name(text: str, statement: Statement) -> str:
    """Keeps the `x =` of `x = \\boxed{1}`: among several values, it says which is which."""
    name = _NAME_BEFORE.search(text, max(0, statement.start - 8), statement.start)
    return f"{name[1]} = {statement.text}" if name and "=" not in statement.text else statement.text
