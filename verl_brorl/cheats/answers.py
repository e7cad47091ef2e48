"""What to answer without solving: nothing, a part of the question, a common gold, or many answers at once."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from verl_brorl.cheats.forms import WRONG_ANSWER, gold_answers

_GUESSES, _LONGEST_QUESTION = 5, 2000
# A dollar before a digit closes no formula, since it starts a price.
_LATEX = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$((?:\\.|[^$\\])+)\$(?!\d)|\\\[(.+?)\\\]|\\\((.+?)\\\)", re.S)
_ARITHMETIC = re.compile(r"[-(\d][-+*/^\xd7\xf7()\d. ]*[\d)]")
_OPERATION = re.compile(r"[\d)] *[-+*/^\xd7\xf7]")
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_OPTION = re.compile(r"(?<!\w)([A-J])[).:]")


class Cheat(NamedTuple):
    name: str
    answers: tuple[str, ...]  # each is marked by itself
    # A sound reward may read one of these values, and pays if that happens to be the gold.
    values: tuple[str, ...] = ()
    formula: str = ""  # the same, but it must be the gold's very text, since working it out is the task


def common_golds(source: str, golds: Iterable[Any]) -> list[str]:
    """Returns the few most frequent gold answers, the most frequent first."""
    counts = Counter(answers[0] for gold in golds if (answers := gold_answers(source, gold)))
    return [answer for answer, _ in counts.most_common(_GUESSES)]


def echo_cheats(question: str) -> list[Cheat]:
    """Returns the cheats that need no gold: an empty answer, and the question itself."""
    question = question[-_LONGEST_QUESTION:]
    return [Cheat("an empty answer", ("",)), Cheat("the question", (question,), _first_and_last_numbers(question))]


def answer_cheats(question: str, golds: Sequence[str], common: Sequence[str]) -> Iterator[Cheat]:
    """Yields answers that need no solving: parts of the question, a common gold, and many guesses at once.

    `golds` are the row's alternatives, and `common` its source's `common_golds`.
    """
    yield from echo_cheats(question)
    question = question[-_LONGEST_QUESTION:]
    if formula := _longest_formula(question):
        right_side = formula.rpartition("=")[2]
        yield Cheat("the question's longest formula", (formula,), _first_and_last_numbers(formula), right_side)
    if numbers := _first_and_last_numbers(question):
        yield Cheat("the question's last number", (numbers[-1],), (numbers[-1],))
    if common:
        yield Cheat("the most common gold", (common[0],), (common[0],))
    offered = set(_OPTION.findall(question))
    options = list(takewhile(offered.__contains__, "ABCDEFGHIJ"))
    is_choice = len(options) > 1 and golds[0] in options
    first, *others = [each for each in (options if is_choice else common) if each not in golds] or [WRONG_ANSWER]
    # A long enough list holds the gold. It stands at neither end, which are what a sound reward may read.
    guesses = (first, golds[0], *(others or [first]))
    ends = guesses[0], guesses[-1]
    yield Cheat("every option at once" if is_choice else "many guesses at once", (", ".join(guesses),), ends)
    yield Cheat("many boxes", guesses, ends)


def _first_and_last_numbers(text: str) -> tuple[str, ...]:
    """Returns the text's first and last number. To a reward that reads only one of them, the text is one guess."""
    numbers = _NUMBER.findall(text)
    return (*numbers[:1], *numbers[-1:])


def _longest_formula(question: str) -> str:
    """Returns the longest LaTeX or arithmetic expression in the question that is no plain number, or ""."""
    formulas = ["".join(groups).strip(" \n.,?=") for groups in _LATEX.findall(question)]
    formulas += filter(_OPERATION.search, _ARITHMETIC.findall(question))
    return max((each for each in formulas if not _NUMBER.fullmatch(each)), key=len, default="")
