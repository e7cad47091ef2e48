"""Decides one pair of gold and answer: by text where that is certain, and by math-verify otherwise."""

import itertools
import os
import re
import threading
from collections.abc import Callable

from cachetools import LRUCache, cached

from verl_brorl.rewards.math.literals import compare_literals, same_text, split_choice
from verl_brorl.rewards.math.markers import HEDGE
from verl_brorl.rewards.math.notation import normalise, split_list
from verl_brorl.rewards.math.numerals import exact_value, without_thousands
from verl_brorl.rewards.math.pool import VerifierPool
from verl_brorl.rewards.math.units import Quantity, split_unit
from verl_brorl.rewards.math.verdicts import MAX_ANSWER_CHARS, Limits, Verdict, best

CACHE_SIZE = 16_384
_SENTENCE = re.compile(r"(?:(?:The|There|It|Its|Her|His|Their|So|Thus|Therefore)\b.*?) (?:is|are|equals):? (.+)")
_DOUBT = re.compile(rf"{HEDGE.pattern}|\b(?:not|if|unless)\b|\b(?:is|are)\b.*\b(?:is|are)\b", re.I)
_NAME = re.compile(r"(?:(?:m ?)?\\angle ?[A-Z]{1,3}|[A-Za-z]+(?: [a-z]{2,})*(?:_\w|_\{[^=]*\})?) ?= ?")


def remembering(ask: Callable[..., Verdict], size: int = CACHE_SIZE) -> Callable[..., Verdict]:
    """Because of the condition, callers of a pair that is being verified wait for that result."""
    return cached(LRUCache(size), condition=threading.Condition())(ask)


def _new_pool() -> None:
    global _ask
    _ask = remembering(VerifierPool().ask)


_ask = remembering(VerifierPool().ask)
os.register_at_fork(after_in_child=_new_pool)  # a forked data loader must not talk to its parent's verifiers


def judge(gold: str, answer: str, limits: Limits) -> Verdict:
    if gold == answer:
        return Verdict.RIGHT
    if len(answer) > MAX_ANSWER_CHARS:
        return Verdict.OVER_LIMIT
    if exact_value(gold) is None or exact_value(answer) is None:
        gold, answer = normalise(gold), _without_lead_in(answer)
    if same_text(gold, answer):
        return Verdict.of(bool(answer))
    if ("=" in gold) != ("=" in answer):
        gold, answer = without_name(gold), without_name(answer)
    (gold_letter, gold_rest), (letter, rest) = split_choice(gold), split_choice(answer)
    if gold_letter and letter:
        return Verdict.of(gold_letter == letter)
    return _judge_quantities(gold_rest or gold, rest or answer, limits)


def can_parse(value: str) -> bool:
    # Numbers hardly affect the grammar, so a data set's golds come down to a few shapes, which the cache holds.
    numbers = itertools.count(2)
    shape = re.sub(r"\d+", lambda _: str(next(numbers)), value)
    return any(_ask("parse", (text,), Limits()) is Verdict.RIGHT for text in (shape, value))


def _without_lead_in(answer: str) -> str:
    """The normalised answer; of "The area is 5", the value."""
    text = normalise(answer)
    sentence = _SENTENCE.fullmatch(text)
    return sentence[1] if sentence and not _DOUBT.search(answer) else text


def without_name(text: str) -> str:
    name = _NAME.match(text) if text.count("=") == 1 else None
    return text[name.end() :] if name and not _DOUBT.search(name[0]) else text


def _judge_quantities(gold_text: str, answer_text: str, limits: Limits) -> Verdict:
    gold = read_quantity(gold_text)
    answer = read_quantity(answer_text, letters_are_units=exact_value(gold.value) is not None)
    if gold.unit and answer.unit and not _units_agree(gold.unit, answer.unit):
        return Verdict.WRONG
    pairs = [(gold.value, answer.value)]
    if (gold.unit == "%") != (answer.unit == "%") and not (gold.unit and answer.unit):
        # "What percent?" has the gold 25, and "what chance?" the gold 0.25. Both are answered by 25%.
        pairs.append((_as_share(gold), _as_share(answer)))
    verdicts: list[Verdict] = []
    for pair in pairs:
        if Verdict.RIGHT not in verdicts:
            equal = compare_literals(*pair)
            verdicts.append(_ask("compare", pair, limits) if equal is None else Verdict.of(equal))
    return best(verdicts)


def read_quantity(text: str, *, letters_are_units: bool = False) -> Quantity:
    """A value or a list of values, with the unit that they share."""
    if text.endswith("%") and text.count("%") == 1 and len(split_list(without_thousands(text[:-1]))) == 1:
        return Quantity(text[:-1].strip(), "%")
    whole = split_unit(text, letters_are_units=letters_are_units)
    parts = [split_unit(part) for part in split_list(text)]
    if whole.unit and len(parts) > 1 and all(part.unit == whole.unit for part in parts):
        return Quantity(", ".join(part.value for part in parts), whole.unit)
    return whole


def _units_agree(first: str, second: str) -> bool:
    """One may say more than the other, as "cups of flour" does, but not as "cm^2" or "km/h" do."""
    short, long = sorted((first.split(), second.split()), key=len)
    return long[: len(short)] == short and all(word.isalpha() for word in long[len(short) :])


def _as_share(quantity: Quantity) -> str:
    if quantity.unit != "%":
        return quantity.value
    name, equals, value = quantity.value.rpartition("=")
    return rf"{name}{equals}\frac{{{value.strip()}}}{{100}}"
