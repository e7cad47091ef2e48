"""Answers that are compared as text or as exact numbers. math-verify would read most of them as arithmetic."""

import re

from verl_brorl.rewards.math.notation import split_list
from verl_brorl.rewards.math.numerals import exact_value, tolerance, without_thousands

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|\[([A-J])\]|([A-Ja-j])\)?)")
_LABELLED = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-J]) ?\)[.:]?|([A-J])(?:\)|[.:] )) ?([^\s,;].*)")
_ANOTHER_LABEL = re.compile(r"\([A-J]\)|(?<![\w(])[A-J][).:]|(?:^|, )[A-J]\b|\b(?:not|wrong|incorrect)\b")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-]+[^\W\d_]+)*|[^\W\d_](?:[ '-]+[^\W\d_]{2,})+")
_NO_VOWEL = re.compile(r"[b-df-hj-np-tv-z]{2}|[b-df-hj-np-tv-xz]{3,4}|[w-z]{3,4}")
_CLOCK = re.compile(r"([01]?\d|2[0-4]) ?: ?([0-5]\d)")
_IN_BASE = re.compile(r"\(?(-?[\dA-F.]+)\)?_\{ ?(\w+) ?\}")
_OPAQUE = re.compile(r":.*:|\\[lc]?dots|\.\.\.|!!|['\"]|__|\d \d")


def is_words(text: str) -> bool:
    """`no` is a word and differs from `on`; `xy` is a product."""
    return bool(_WORDS.fullmatch(text)) and not _NO_VOWEL.fullmatch(text)


def is_literal(text: str) -> bool:
    """Whether a gold needs no parser."""
    patterns = (_CHOICE, _LABELLED, _CLOCK, _IN_BASE)
    return is_words(text) or any(p.fullmatch(text) for p in patterns) or exact_value(text) is not None


def is_opaque(text: str) -> bool:
    """Whether the parser would drop or misread a part: 1:2:3 as a quotient, `2 3` as 5, dots and primes as nothing."""
    return bool(_OPAQUE.search(text))


def same_text(gold: str, answer: str) -> bool:
    return _squeeze(gold) == _squeeze(answer)


def _squeeze(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def split_choice(text: str) -> tuple[str, str]:
    """The letter of a choice and what follows it: `(C) 12` is C and 12. Either may be empty."""
    if match := _CHOICE.fullmatch(text):
        return (match[1] or match[2] or match[3]).upper(), ""
    if (match := _LABELLED.fullmatch(text)) and not _ANOTHER_LABEL.search(match[3]):
        return match[1] or match[2], match[3]
    return "", text


def compare_literals(gold: str, answer: str) -> bool | None:
    """Whether two values are equal, or None if it takes algebra to tell."""
    if same_text(gold, answer):
        return True
    if (gold_value := exact_value(gold)) is not None and (value := exact_value(answer)) is not None:
        return gold_value == value or abs(gold_value - value) < tolerance(gold, answer)
    if is_words(gold) and is_words(answer):
        return _fold(gold) == _fold(answer)
    if (gold_time := _CLOCK.fullmatch(gold)) and (":" in answer or gold_time[2][0] == "0"):
        return same_text(gold.lstrip("0"), answer.lstrip("0"))
    if len(set(gold_parts := _sorted_parts(gold))) < len(gold_parts):  # as a set, 2, 2, 3 would equal 2, 3, 3
        return gold_parts == _sorted_parts(answer)
    gold_digits, digits = _IN_BASE.fullmatch(gold), _IN_BASE.fullmatch(answer)
    if gold_digits and digits:
        return gold_digits.groups() == digits.groups()
    if gold_digits or digits:  # the question names the base, so either side may leave it out
        return (gold_digits[1] if gold_digits else gold) == (digits[1] if digits else answer)
    if is_opaque(gold) or is_opaque(answer) or (is_words(answer) and gold_value is not None):
        return False
    return None


def _sorted_parts(text: str) -> list[str]:
    return sorted(map(_squeeze, split_list(without_thousands(text))))


def _fold(words: str) -> list[str]:
    folded = re.split(r"[ -]+", words.casefold())
    return folded[1:] if len(folded) > 1 and folded[0] in ("a", "an", "the") else folded
