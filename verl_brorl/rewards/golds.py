"""From a dataset's `ground_truth` to the answers that it accepts."""

import numbers
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from verl_brorl.rewards.extraction import extract_answer
from verl_brorl.rewards.judging import can_parse, read_quantity, without_name
from verl_brorl.rewards.literals import is_literal, is_opaque
from verl_brorl.rewards.notation import normalise
from verl_brorl.rewards.numerals import exact_value
from verl_brorl.rewards.verdicts import MAX_ANSWER_CHARS

_INTEGER = re.compile(r"-?[0-9]{1,100}")
_PLACEHOLDER = re.compile(r"(?:\\text\w*)?[\W_]*(?:proof|prove|n/a|nan|null|not ?found|todo|tbd|see \w+)[\W_]*", re.I)
_QUOTED = r"""(['"])((?:(?!\1).)+)\1"""
_LIST_AS_TEXT = re.compile(rf"\[(?:{_QUOTED}(?:, ?)?)+\]")


class UnusableGold(Exception):
    """No response can earn a reward. The message is a short reason."""


def read_golds(ground_truth: Any) -> list[str]:
    """The usable alternatives, as text; at least one."""
    golds, problem = [], UnusableGold("empty")
    for alternative in _alternatives(ground_truth):
        try:
            golds.append(_read(alternative))
        except UnusableGold as error:
            problem = error
    if not golds:
        raise problem
    return golds


def gold_problem(ground_truth: Any) -> str | None:
    """None if the gold can earn a reward, and otherwise a short reason."""
    try:
        golds = read_golds(ground_truth)
    except UnusableGold as error:
        return str(error)
    return None if any(_INTEGER.fullmatch(gold) or _is_understood(gold) for gold in golds) else "cannot be parsed"


def _alternatives(cell: Any) -> list[Any]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and len(cell) <= MAX_ANSWER_CHARS and _LIST_AS_TEXT.fullmatch(cell):
        return [text.replace("\\\\", "\\") for _, text in re.findall(_QUOTED, cell)]  # a list that went through CSV
    if isinstance(cell, Iterable) and not isinstance(cell, str | bytes | Mapping):
        return list(cell)
    return [cell]


def _read(gold: Any) -> str:
    if gold is None:
        raise UnusableGold("missing")
    if not isinstance(gold, str | numbers.Number):
        raise UnusableGold(f"a {type(gold).__name__}, not text or a number")
    text = str(gold).strip()
    if _INTEGER.fullmatch(text):
        return text
    if "\\boxed" in text or "####" in text:
        text = extract_answer(text) or ""
    if len(text) > MAX_ANSWER_CHARS:
        raise UnusableGold(f"longer than {MAX_ANSWER_CHARS} characters")
    if not text.strip("$ "):
        raise UnusableGold("empty")
    if _PLACEHOLDER.fullmatch(text) or not text.strip("?-._ "):
        raise UnusableGold("a placeholder")
    return text


@lru_cache(maxsize=16_384)
def _is_understood(gold: str) -> bool:
    if exact_value(gold) is not None:
        return True
    value = read_quantity(without_name(normalise(gold))).value
    return is_literal(value) or is_opaque(value) or can_parse(value)
