"""Tells an answer that has the gold's value, but leaves the work that was asked for to the verifier.

`2^{10}` is a fair answer to a counting problem, and no answer to "Compute 2^{10}". Only the question tells them apart.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from math import gcd

from verl_brorl.rewards.math.notation import DECIMAL, normalise, split, without_thousands

_MOST_FORMULAS, _LONGEST_QUESTION = 12, 20_000

# Operations that no finished answer holds, unless the gold does.
_OPERATIONS = [
    re.compile(pattern)
    for pattern in (
        r"\\int",
        r"\\lim",
        r"\\sum",
        r"\\prod",
        r"gcd|lcm",
        r"\\m(?:ax|in)",
        r"\\l(?:floor|ceil)",
        r"\{d\}\{d",
    )
]
_WORD = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2,}(?: ?\^\{\d\})?|\\unit\{\w\}(?:\^\{\d\})?")
_NUMBER = re.compile(
    rf"-? ?(?:{DECIMAL}(?: ?\\cdot ?10\^\{{-?\d+\}})?|\d*\.\d*\\(?:overline|bar)\{{\d+\}}"
    r"|\d* ?\\frac\{-?(?P<above>\d+)\}\{(?P<below>\d+)\}|(?P<left>\d+) ?/ ?(?P<right>\d+))"
)
_TOKEN = re.compile(rf"{DECIMAL}|\\(?!frac|cdot|div|begin|end)[A-Za-z]+|(?<![\\A-Za-z])[A-Za-z]+|[|!°]")
_MATH = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\\begin\{(?:al|eq)\w+\*?\}(.+?)\\end", re.S
)
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|sin\b|cos\b|tan\b|log\b|ln\b|pi\b)[^\W\d_]{2,}|[?\n]|[.:,](?!\S)")
_COUNTS = re.compile(r"how many|number of|\bways\b|probabilit|\bcount|\bchance|多少[种个]|概率", re.I)
_CLOSED_FORM = re.compile(r"\^|!|\\binom")
_CONVERTS = re.compile(
    r"convert|express|simplif|\bas an? |lowest terms|scientific notation|\bin (?:radians|degrees)", re.I
)


def has_open_operation(gold: str, answer: str) -> bool:
    """Returns whether the answer holds an integral, a limit, a sum or the like, and the gold none of that kind."""
    return any(operation.search(answer) and not operation.search(gold) for operation in _OPERATIONS)


def repeats_question(gold: str, answer: str, question: str, equals_gold: Callable[[str], bool]) -> bool:
    """Returns whether an answer that equals the gold is the question's own expression, or one made from it.

    Both are normalised. If the question holds a formula that equals the gold, then rewriting that formula is the task,
    and only the gold's form will do. If it has only words, arithmetic on its numbers is not an answer yet.
    """
    gold, answer = (without_thousands(_WORD.sub("", text)).strip(" $%") for text in (gold, answer))
    if _is_number(answer) or _count_tokens(answer) == _count_tokens(gold):
        # Converting a number changes nothing but its form.
        is_task = not _is_number(answer) or _CONVERTS.search(question)
        return bool(is_task and _compact(gold) != _compact(answer) in map(_compact, _find_formulas(question)))
    if any(map(equals_gold, _find_formulas(question))):
        return True
    if not _is_number(gold):
        return False
    is_fraction = not gold.lstrip("-").isdecimal() and _NUMBER.fullmatch(answer)
    if _COUNTS.search(question) and (is_fraction or _CLOSED_FORM.search(answer)):
        return False
    return not (_find_numbers(answer) - _find_numbers(gold) - {"0", "1", "2"}).isdisjoint(_find_numbers(question))


def _is_number(text: str) -> bool:
    """Returns whether the text is an integer, a decimal, or a fraction in lowest terms."""
    if not (match := _NUMBER.fullmatch(text.rstrip("° "))):
        return False
    above, below = match["above"] or match["left"], match["below"] or match["right"]
    return not above or (int(below) > 1 and gcd(int(above), int(below)) == 1)


def _count_tokens(text: str) -> Counter[str]:
    """Counts the expression's numbers and symbols, which stay the same when terms and factors change places."""
    found = _TOKEN.findall(text)
    return Counter(token for token in found if token != "1" or _is_number(text) or set(found) == {"1"})


def _find_numbers(text: str) -> set[str]:
    """Returns the numbers in the text, without thousands separators."""
    return set(re.findall(r"\d+(?:\.\d+)?", re.sub(r"(?<=\d)(?:,|\{,\}|,\\!)(?=\d{3})", "", text)))


def _compact(text: str) -> str:
    """Returns the text without spaces, percent signs and thousands separators."""
    return re.sub(r"[ %]", "", without_thousands(text))


@lru_cache(maxsize=1024)
def _find_formulas(question: str) -> list[str]:
    """Returns the question's longest formulas, inside and outside LaTeX's delimiters, and each side of an equation."""
    question = question[-_LONGEST_QUESTION:]
    pieces = ["".join(groups) for groups in _MATH.findall(question)] + _PROSE.split(_MATH.sub("\n", question))
    formulas = [normalise(piece.replace("&=", "=")) for piece in pieces if len(piece) < 500 and piece.strip()]
    found = {side for formula in formulas for side in (formula, *split(formula, "=").parts) if len(side) > 1}
    return sorted(found, key=lambda formula: (-len(formula), formula))[:_MOST_FORMULAS]
