"""Tells an answer that matches the gold, but not in the order, the unit or the kind that the question asks for."""

import re
from collections.abc import Callable

from verl_brorl.rewards.math.notation import CONNECTIVE, enclosed, split
from verl_brorl.rewards.math.units import split_unit

_LONGEST_QUESTION = 2_000  # its end, where the request is
_REQUEST = r"\b(?:find|what|how|give|list|enter|write|compute|determine|arrange|sort|rank|express)\b[^.?\n]{0,200}?"
_ASKS_FOR_ORDER = re.compile(
    rf"{_REQUEST}(?:\b(?:(?:in|de)creasing|(?:a|de)scending|this|that) order|\brespectively"
    r"|\bfrom (?:least|smallest|lowest|greatest|largest|highest) to\b)",
    re.I,
)
_ASKS_FOR_POINT = re.compile(rf"{_REQUEST}\b(?:ordered pair|coordinates)\b", re.I)
_ASKS_FOR_INTERVAL = re.compile(rf"{_REQUEST}\binterval\b", re.I)
_ASKED_UNIT = re.compile(r"\bhow many (?:more )?([a-z]+)|\bin ([a-z]+)[,.?)]", re.I)
# Each has the short names of units that measure the same thing.
_DIMENSIONS = [
    set(names.split())
    for names in ("mm cm m km in ft yd mi", "mg g kg lb oz ton", "s min h day week month yr", "dollar cent", "ml L")
]


def ignores_request(gold: str, answer: str, question: str, is_equal: Callable[[str, str], bool]) -> bool:
    """Returns whether a normalised answer that matches the gold does so only in a way that the question rules out."""
    question = question[-_LONGEST_QUESTION:]
    if enclosed(gold)[0] == "()":
        wants_point, wants_interval = _ASKS_FOR_POINT.search(question), _ASKS_FOR_INTERVAL.search(question)
        if re.search(r"[<>]", answer):
            return bool(wants_point and not wants_interval)
        return bool(wants_interval and not wants_point and split(answer, ",").joins)
    golds, answers = split(gold, CONNECTIVE, thousands=True).parts, split(answer, CONNECTIVE, thousands=True).parts
    if len(golds) == len(answers) > 1:
        return (
            "=" not in gold + answer
            and bool(_ASKS_FOR_ORDER.search(question))
            and not all(map(is_equal, golds, answers))
        )
    return not split_unit(gold).unit and _is_another_unit(split_unit(answer).unit, question)


def _is_another_unit(unit: str, question: str) -> bool:
    """Returns whether the question asks for a different unit of the same dimension, such as minutes for hours."""
    alike = next((names for names in _DIMENSIONS if unit in names), set())
    asked = {split_unit(f"1 {''.join(words)}").unit for words in _ASKED_UNIT.findall(question)} if alike else set()
    return bool(asked & alike) and unit not in asked
