"""Where a trace first gives its answer away. In doubt it errs early, which only makes a prefix shorter."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from verl_brorl.rewards import extract_answer
from verl_brorl.rewards.spec import read_golds
from verl_brorl.rewards.thinking import end_of_thinking

_LONGEST_ANSWER = 10_000  # characters. A longer gold is a program's tests
_EMPTY_THINKING = 32

_ANNOUNCEMENT = re.compile(
    r"\\boxed|\\fbox|<answer>|(?m:^####[ \t]*\S+[ \t]*$)|<\|channel\|>final|答案"
    r"|(?i:\b(?:answer|correct (?:option|choice))\W{0,3}(?:is\b|:|=|(?:should|must|would|will) be\b))"
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
# An exponent or an index is no number of its own. Other alphabets may have no spaces, so each letter is a word.
_WORD = re.compile(r"(\\[a-zA-Z]+)|([\^_])\{?(\w)|(\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+|\d+)(\.\d+)?|[a-zA-Z]+|[^\W_]")
_SHORT_FRACTION = re.compile(r"(?<=frac)\s*(\d)(?=\d)")
_SPELT = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_SYNONYMS = {name: str(number) for number, name in enumerate(_SPELT)} | {"π": "pi"}
_LAYOUT = re.compile(r"\\(?:[dtc]?frac|left|right|text\w*|math\w*|mbox|cdot|times|displaystyle|q?quad|circ)")


def answer_start_index(trace: str, gold: Any) -> int:
    """Returns the index of the character at which the trace first gives its answer away.

    That is the first mention of the gold or of the trace's own answer, or the first sign that an answer follows. A
    program gives itself away in the middle of its first block.
    """
    places = [len(trace)]
    if announced := _ANNOUNCEMENT.search(trace):
        places.append(announced.start())
    if code := _CODE.search(trace):
        places.append(sum(code.span()) // 2)
    if (closing := end_of_thinking(trace)) > _EMPTY_THINKING:
        places.append(closing)
    starts, words = zip(*_normalised_words(trace), (len(trace), ""), strict=True)
    line = f" {' '.join(words)}"
    for answer in _answer_candidates(trace, gold):
        wanted = " ".join(word for _, word in _normalised_words(_SHORT_FRACTION.sub(r" \1 ", answer)))
        if wanted and (found := line.find(f" {wanted} ")) >= 0:
            places.append(starts[line.count(" ", 0, found)])
        if literal := re.search(rf"(?<![\w^.]){re.escape(answer)}(?!\w|\.\d)", trace):
            places.append(literal.start())
    return min(places)


def tokens_before_answer(tokenizer: Any, token_ids: Sequence[int], gold: Any) -> int:
    """Returns how many of the trace's first tokens come before it gives its answer away."""
    limit = answer_start_index(tokenizer.decode(token_ids), gold)
    return bisect_right(range(1, len(token_ids) + 1), limit, key=lambda count: len(tokenizer.decode(token_ids[:count])))


def _answer_candidates(trace: str, gold: Any) -> set[str]:
    """Returns the texts that would give the answer away: the golds, and the trace's own final answers."""
    answers = [*read_golds(gold), *_TAGGED.findall(trace), extract_answer(trace) or ""]
    with suppress(TypeError, ValueError, KeyError, RecursionError):  # a puzzle's gold holds its answer
        answers += read_golds((json.loads(gold) if isinstance(gold, str) else gold)["entry"]["answer"])
    answers += [answer.rpartition("=")[2] for answer in answers]  # x = 5 is given away by 5
    return {answer.strip() for answer in answers if 0 < len(answer.strip()) <= _LONGEST_ANSWER}


def _normalised_words(text: str) -> Iterator[tuple[int, str]]:
    """Yields the start and the normal form of each word. `\\frac{1}{2}` and 1/2 agree, as do 1,000.0 and 1000."""
    for match in _WORD.finditer(text):
        command, mark, raised, whole, decimals = match.groups()
        if whole:
            digits = re.sub(r"\D", "", whole).lstrip("0") or "0"
            yield match.start(), digits + (decimals or "").rstrip("0").rstrip(".")
        elif mark:
            yield match.start(), mark + raised
        elif not (command and _LAYOUT.fullmatch(command)):
            word = match[0].lstrip("\\")
            yield match.start(), _SYNONYMS.get(word.lower(), word.lower() if len(word) > 1 else word)
