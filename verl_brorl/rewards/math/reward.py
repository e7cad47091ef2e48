"""A response earns 1 if its final answer equals the gold, or one of a list of golds.

A pair is decided by its text where that is certain, and in a verifier process otherwise.
"""

import itertools
import os
import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from cachetools import LRUCache, cached

from verl_brorl.rewards.math.asked import ignores_request
from verl_brorl.rewards.math.extraction import DOUBT, extract_answer
from verl_brorl.rewards.math.literals import (
    compare_values,
    is_literal,
    is_quoted,
    same_strings,
    same_text,
    without_labels,
)
from verl_brorl.rewards.math.notation import MAX_ANSWER_CHARS, exact_value, is_single_value, normalise, split
from verl_brorl.rewards.math.pool import Limits, Verdict, VerifierPool, best_verdict
from verl_brorl.rewards.math.unworked import has_open_operation, repeats_question
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, read_golds, result

CACHE_SIZE = 16_384
_SENTENCE = re.compile(r"(?:The|There|It|Its|Her|His|Their|So|Thus|Therefore)\b.*? (?:is|are|equals):? (.+)")

_INTEGER = re.compile(r"-?[0-9]{1,100}")
_PLACEHOLDER = re.compile(r"(?:\\text\w*)?[\W_]*(?:proof|prove|n/a|nan|null|not ?found|todo|tbd|see \w+)[\W_]*", re.I)

ASK_FOR_BOX = "Please reason step by step, and put your final answer within \\boxed{}."
ASK_FOR_HASHES = 'Please reason step by step, and put your final answer on the last line, after "####".'
# Each form that the reward reads, around a placeholder or after a request. A number in a box is part of the problem.
_ALREADY_ASKS = re.compile(
    r"""\\boxed\{+\s*(?:\.\.\.|[A-Z]|\W?(?i:[a-z_ ]*(?:answer|result|letter))[\w ]*\W?)?\s*\}
      | (?i:\b(?:in|inside|within|using|use)\ (?:an?\ )?)[$`]?\\+boxed(?![{\w])
      | <answer>
      | ["'`]\#{4}\ ?[\w<>\[\]{} ]{0,30}["'`] | (?:after|with|by|format:?)\s+\#{4}(?!\#)
      | ["'`](?i:(?:final\ )?answer):[^\n"'`]{0,30}["'`]
      | (?i:answer):\ (?:\$|[<\[{])(?i:[a-z_ ]*(?:answer|letter|number))
    """,
    re.X,
)


def with_cache(ask: Callable[..., Verdict], size: int = CACHE_SIZE) -> Callable[..., Verdict]:
    """Wraps `ask` in an LRU cache. Callers of a pair that is being verified wait for that result."""
    return cached(LRUCache(size), condition=threading.Condition())(ask)


def _reset_pool() -> None:
    """Replaces this process's verifier pool and its cache with new ones."""
    global _ask
    _ask = with_cache(VerifierPool().ask)


_ask = with_cache(VerifierPool().ask)
os.register_at_fork(after_in_child=_reset_pool)  # a forked data loader must not talk to its parent's verifiers


def judge(gold: str, answer: str, limits: Limits) -> Verdict:
    """Returns the verdict on whether the answer equals the gold, by their text if possible and else by sympy."""
    if gold == answer:
        return Verdict.RIGHT
    if len(answer) > MAX_ANSWER_CHARS:
        return Verdict.OVER_LIMIT
    if is_quoted(gold):
        return Verdict.from_bool(same_strings(gold, answer))
    if exact_value(gold) is None or exact_value(answer) is None:
        gold, answer = normalise(gold), normalise(answer)
    if same_text(gold, answer):
        return Verdict.from_bool(bool(answer))
    sentence = _SENTENCE.fullmatch(answer)  # of "The area is 5", the value
    if sentence and not DOUBT.search(answer) and len(re.findall(" (?:is|are|equals):? ", answer)) == 1:
        answer = sentence[1]
    gold, answer = without_labels(gold, answer)
    if is_single_value(gold) and is_single_value(value := re.sub("^[a-z] ?= ?", "", answer)):
        equal = compare_values(gold, value, algebra=lambda *_: None)
        if equal is not None:
            return Verdict.from_bool(equal)
    return _ask("compare", (gold, answer), limits)


def misses_the_task(gold: str, answer: str, question: str, limits: Limits) -> bool:
    """Returns whether an answer that equals the gold leaves work undone, or is not what the question asks for."""
    if gold == answer or _INTEGER.fullmatch(answer) or is_quoted(gold):
        return False
    gold, answer = without_labels(normalise(gold), normalise(answer))
    if same_text(gold, answer):
        return False

    def is_equal(first: str, second: str) -> bool:
        return judge(first, second, limits) is Verdict.RIGHT

    if question and ignores_request(gold, answer, question, is_equal):
        return True
    equals_gold = partial(is_equal, gold)

    def stated_value(text: str) -> str:
        """Returns the last side of an equation such as `2 + 3 = 5` that equals the gold, or else the text."""
        sides = split(text, r"=|\\approx").parts
        return next(filter(equals_gold, reversed(sides)), text) if len(sides) > 1 else text

    form, stated = stated_value(gold), stated_value(answer)
    return has_open_operation(form, stated) or (
        bool(question) and repeats_question(form, stated, question, equals_gold)
    )


def can_parse(gold: str) -> bool:
    """Returns whether a verifier process can parse the normalised gold."""
    # Numbers hardly affect the grammar, so a data set's golds come down to a few shapes, which the cache holds.
    numbers = itertools.count(2)
    shape = re.sub(r"\d+", lambda _: str(next(numbers)), gold)
    return any(_ask("parse", (text,), Limits()) is Verdict.RIGHT for text in (shape, gold))


class UnusableGold(Exception):
    """No response can earn a reward. The message is a short reason."""


def usable_golds(ground_truth: Any) -> list[str]:
    """Returns the gold's usable alternatives as bare answers. Raises `UnusableGold` if there is none."""
    golds, problem = [], UnusableGold("missing" if ground_truth is None else "empty")
    if isinstance(ground_truth, dict | bytes):
        raise UnusableGold(f"a {type(ground_truth).__name__}, not text or a number")
    for text in _alternatives(ground_truth):
        try:
            golds.append(_bare_answer(text))
        except UnusableGold as error:
            problem = error
    if not golds:
        raise problem
    return golds


def _alternatives(ground_truth: Any) -> list[str]:
    """Returns the answers that the gold allows.

    The text of a list is an answer itself. Only one of numbers or LaTeX also stands for its items.
    """
    items = read_golds(ground_truth)
    if not isinstance(ground_truth, str) or items == [ground_truth.strip()]:
        return items
    are_spellings = re.search(r"[$\\]", ground_truth) or len(items) == 1 or None not in map(exact_value, items)
    return [*(items if are_spellings else ()), ground_truth]


def gold_problem(ground_truth: Any, parse: bool = True) -> str | None:
    """Returns None if the gold can earn a reward, and otherwise a short reason.

    Without `parse` it is quick, and sees less.
    """
    try:
        golds = usable_golds(ground_truth)
    except UnusableGold as error:
        return str(error)
    return None if not parse or any(_INTEGER.fullmatch(g) or _is_comparable(g) for g in golds) else "cannot be parsed"


def _bare_answer(text: str) -> str:
    """Returns a gold without its box or `####`. Raises `UnusableGold` if it is empty, too long or a placeholder."""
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
def _is_comparable(gold: str) -> bool:
    """Returns whether the gold is a number, a literal or an expression that the verifier can parse."""
    return exact_value(gold) is not None or is_quoted(gold) or is_literal(text := normalise(gold)) or can_parse(text)


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    """Compares the response's final answer with the gold, and returns the reward's result."""
    question = extra_info.get("question") if isinstance(extra_info, Mapping) else None
    limits = Limits(options.timeout_s, options.memory_mb)
    verdict = _judge_against_golds(
        extract_answer(response), ground_truth, question if isinstance(question, str) else "", limits
    )
    right = float(verdict is Verdict.RIGHT)
    return result(right, right, timed_out=verdict is Verdict.OVER_LIMIT, failed=verdict is Verdict.ERROR)


def _judge_against_golds(answer: str | None, ground_truth: Any, question: str, limits: Limits) -> Verdict:
    """Returns the best verdict on the answer over the gold's alternatives, or ERROR if the gold is unusable."""
    try:
        golds = usable_golds(ground_truth)
    except UnusableGold:
        return Verdict.ERROR  # one bad row must not stop a run, nor pass for a hard problem
    verdicts: list[Verdict] = []
    for gold in golds:
        if answer is not None and Verdict.RIGHT not in verdicts:
            verdict = judge(gold, answer, limits)
            misses = verdict is Verdict.RIGHT and misses_the_task(gold, answer, question, limits)
            verdicts.append(Verdict.WRONG if misses else verdict)
    return best_verdict(verdicts)


def _instruction(prompt: str, worked_solution: str) -> str:
    """Returns the sentence that asks for a final answer, or "" if the prompt already asks for a form.

    It asks for the form that the worked solution uses, so that an expert's trace obeys the prompt.
    """
    if _ALREADY_ASKS.search(prompt):
        return ""
    last_line = worked_solution.rstrip().rpartition("\n")[2]
    return ASK_FOR_HASHES if "####" in last_line and "\\boxed" not in last_line else ASK_FOR_BOX


MATH = RewardSpec(
    "math",
    ("*",),
    _score,
    gold_problem,
    _instruction,
    instructions=(ASK_FOR_BOX, ASK_FOR_HASHES),
    reads_question=True,
    gold_is_final_answer=True,
)
