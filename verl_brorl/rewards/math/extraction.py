"""From a response to its final answer. Every scan for one is linear in the response's length."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from verl_brorl.rewards.math.notation import MAX_ANSWER_CHARS
from verl_brorl.rewards.math.units import SCALE_WORD
from verl_brorl.rewards.thinking import after_thinking

# Only the last few statements can belong to the final answer.
MAX_STATEMENTS = 64

HEDGE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibl[ey]|possibility|alternative(?:ly)?|otherwise|guess|might|(?:could|may) "
    r"(?:also )?be)\b",
    re.I,
)
CORRECTION = re.compile(
    r"\b(?:wait|no|hmm|actually|correct(?:ed|ion)|mistake|error|wrong|sorry|oops|rather|instead|mean|should be)\b", re.I
)
DOUBT = re.compile(rf"{HEDGE.pattern}|\b(?:not|if|unless)\b", re.I)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*+(?:(?P<brace>\{)|(?P<bare>[^\s${}]{1,50}))?")
_BOX_OR_BRACE = re.compile(rf"(?P<box>{_BOX.pattern})|\\[\\{{}}]|[{{}}]")
_LABEL = re.compile(
    r"""(?:\bAnswer|\bANSWER|(?i:\b(?:final|correct)\ answer)|^[*_#\ ]{0,8}answer|(?<=_)Answer)
        [*_]{0,3}\ ?[:\uff1a]
      | ^[*_#\ ]{1,8}(?i:(?:final\ )?answer)[*_\ ]{0,4}\r?$
      | <answer>
      | (?P<chinese>答案[*_]{0,3}\ ?(?:[:\uff1a]|[是为][:\uff1a]?))
      | (?P<hashes>(?<!\#)\#{4}(?!\#))
      | (?P<phrase>(?i:\b(?:the|my|our)\ (?:final\ |correct\ )?answer\ is\b):?)""",
    re.M | re.X,
)
_KEYWORD = re.compile("nswer|NSWER|####|答案(?=[*_ :\uff1a是为])")
_VALUE = re.compile(r"(?:[*_]{1,3}(?=\s|\Z))?\s*+(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*)", re.S)
_SENTENCE_END = re.compile(r"(?<!\b[A-J])(?<!\bsq)\.[*_]{0,3}\s+(?=[A-Z])|</answer>")
_WORDY = re.compile(r"[*_\s]*[A-Za-z]{2,}\b(?!\()")
_HEADING = re.compile(rf"\d+[.):]\s+\W*[A-Za-z]|{_WORDY.pattern}")
_MATH_ENDS = r"\$\$|\\\]|\\end\{[a-z*]+\}|\\text(?:bf)?\{"
_SURE_LEAD = re.compile(rf"(?:^|[\n.!,;:]|{_MATH_ENDS}|\b(?:so|thus|hence|therefore|and|then|actually))[\s*_]*\Z", re.I)
_REFERS_BACK = re.compile(r"(?:see|as (?:shown|boxed)) above\W*\Z", re.I)
_QUALIFIER = re.compile(rf"{HEDGE.pattern}|\b(?:not|but|wrong|than|least|most|negative|minus|{SCALE_WORD})s?\b", re.I)
_VALUE_IN_SENTENCE = re.compile(r"[A-Za-z,*' ]*+(?:\\\(|\\?\$)?([^\s$*]+?)(?:\\\)|\$)?\**(?: [a-z]{2,}){2}")
_ASIDE = re.compile(r" \([a-z]{2,}(?: [a-z]+){2,}\)\.?\Z")
_REMARK = re.compile(r"[\s*_.!]*+(?:[^\d\\?]{1,300}[.!][\s*_]*)?(?:Would you like [a-z ]{1,80}\?\s*)?")
_UNSETTLED = re.compile(rf"{HEDGE.pattern}|{CORRECTION.pattern}|\b(?:but|however|check|verify|let(?! me know))\b", re.I)
_CLOSING_MATH = re.compile(r"\A\}|\.?\}\s*(?:\\\]|\$\$?)?\.?\Z")
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,} [a-z]{2,}\b")
_LEADS_ON = re.compile(r"(?:\b(?:is|are|equals)|\b(?i:so|thus|hence|therefore),?|[a-z]{2}:)[*_:\s]*\Z")

_MATH_START = r"(?:[\s$*]|\\[(\[]|\\text(?:bf)?\{|\})*+\Z"
_DENIES = re.compile(rf"(?:(?:\bnot|n't|\bnever|\bcannot)(?: be| equal(?: to)?)?|\\neq?|≠|不是){_MATH_START}")
_IS_WRONG = re.compile(
    r"""(?:[\s$*.,!…—-]|\\[)\]]|\b(?:wait|no|hmm|actually|oops|sorry|but|however|hold\ on)\b)*+
        (?: (?:(?:that|this|it|which)(?:\ answer|\ result)?\ ?)?(?:is|['\u2019]s|was|must\ be)
              \ (?:wrong|incorrect|a\ mistake|not\ (?:right|correct|the\ answer))
          | (?:that|this|it)\ (?:isn['\u2019]t|can['\u2019]t\ be|cannot\ be)\ (?:right|correct)
          | (?:scratch|ignore|disregard)\ that | I\ (?:made\ (?:a\ mistake|an\ error)|take\ that\ back|retract) )\b""",
    re.I | re.X,
)
_SIGN_BEFORE = re.compile(r"(?:(?:[=$(\[]|\bis) ?- ?|(?<!\S)-)\Z")
_OPERATOR_BEFORE = re.compile(r"(?:[\d})] ?[-+/]|\^\{?|\\cdot|\\times|\\div|\\(?:[dt]?frac(?:\{[^{}]*\})?|sqrt)\{) ?\Z")
_OPERATOR_AFTER = re.compile(r" ?(?:(?:[-+/]|\\cdot|\\times|\\div) ?(?:\d|\\(?!boxed|text))|\^(?!\{?\\circ|\{?\\text))")
_END_TOKEN = re.compile(r"<[|\uff5c][^<>\n]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>|<pad>")
_MAX_GAP = 300
_BUILDS_ON = re.compile(
    r"\b(?:so|thus|hence|therefore|giv(?:es|ing)|get|which|sum|total|final(?:ly)?|but|however|yet|then|becomes"
    r"|obtain|yields|doubl(?:ed|ing)|halv(?:ed|ing)|squar(?:ed|ing))\b",
    re.I,
)
_BESIDE = re.compile(r"\b(?:and|while|whereas|also|respectively|for|when)\b|, the\b")
_CONDITION = re.compile(r"\W*(?:text\W+)?(?:if|when)\b")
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


class Statement(NamedTuple):
    start: int
    end: int
    text: str  # empty where the response broke off


def find_statements(text: str) -> list[Statement]:
    """Returns the last answers that the text states in a box or after a label, in order."""
    boxes = _read_boxes_in_context(text, _find_boxes(text))
    labelled = [label for label in _find_labelled_answers(text, boxes) if not _is_redundant_label(label, boxes)]
    return sorted(boxes + labelled)[-MAX_STATEMENTS:]


def _read_boxes_in_context(text: str, boxes: list[Statement]) -> list[Statement]:
    """Returns the boxes as the text around them qualifies them.

    A box takes the sign before it. One that is denied states nothing, and one within a formula has no value.
    """
    meant: list[Statement] = []
    for box in boxes:
        before = text[max(0, box.start - 40) : box.start]
        if _DENIES.search(before) or _IS_WRONG.match(text, box.end):
            meant = [each._replace(text="") if each.text == box.text else each for each in meant]
        elif _SIGN_BEFORE.search(before):
            meant.append(box._replace(text=box.text and f"-({box.text})"))
        elif _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, box.end):
            meant.append(box._replace(text=""))
        else:
            meant.append(box)
    return meant


def _is_redundant_label(label: Statement, boxes: list[Statement]) -> bool:
    """Returns whether a labelled answer only holds a box, leads up to one, or refers back to one."""
    if any(box.start < label.end and label.start < box.end for box in boxes):
        return True
    if boxes and label.start < boxes[-1].start:
        is_plain_prose = _PROSE.search(label.text) and not HEDGE.search(label.text)
        if is_plain_prose or _LEADS_ON.search(label.text[-20:]):
            return True
    if not boxes or label.start < boxes[-1].start or len(label.text) > MAX_ANSWER_CHARS:
        return False
    value = _VALUE_IN_SENTENCE.match(label.text)
    repeats = value and value[1] == boxes[-1].text and not _QUALIFIER.search(label.text)
    return bool(repeats or _REFERS_BACK.match(label.text))


def _find_boxes(text: str) -> list[Statement]:
    """Returns the last boxed answers in the text. A box that is never closed has empty text."""
    first = _BOX.search(text)
    if not first:
        return []
    spans: deque[tuple[int, int, int, int]] = deque(maxlen=MAX_STATEMENTS)
    opened: list[re.Match[str]] = []
    last = first
    for token in _BOX_OR_BRACE.finditer(text, first.start()):
        last = token if token["box"] else last
        if token["brace"] or token[0] == "{":
            opened.append(token)
        elif token["bare"]:
            spans.append((*token.span(), *token.span("bare")))
        elif token[0] == "}" and opened and (opener := opened.pop())["box"]:
            while spans and spans[-1][0] > opener.start():  # of nested boxes, the outer one counts
                spans.pop()
            spans.append((opener.start(), token.end(), opener.end(), token.start()))
    boxes = [Statement(start, end, text[left:right].strip()) for start, end, left, right in spans]
    if not boxes or boxes[-1].end <= last.start():
        boxes.append(Statement(last.start(), len(text), ""))
    return boxes


def _find_labels(text: str) -> Iterator[re.Match[str]]:
    """Yields the match of each label such as `Answer:` or `####`.

    Trying the whole pattern only near a keyword is many times faster than trying it everywhere.
    """
    position = 0
    for keyword in _KEYWORD.finditer(text):
        label = _LABEL.search(text, max(position, keyword.start() - 20), keyword.end() + 12)
        if label and label.start() <= keyword.start():
            position = label.end()
            yield label


def _find_labelled_answers(text: str, boxes: list[Statement]) -> Iterator[Statement]:
    """Yields the answer that follows each label such as `Answer:`, `####` or `<answer>`."""
    labels = list(deque(_find_labels(text), maxlen=MAX_STATEMENTS))
    for label, following in zip(labels, [*labels[1:], None], strict=False):
        value = _VALUE.match(text, label.end(), following.start() if following else len(text))
        assert value
        stated = _first_sentence(value[1])
        end = value.start(1) + len(stated)
        if label["chinese"] and boxes:
            continue  # it may as well open a remark, which only English is searched for
        if label[0] == "<answer>" and (closing := text.find("</answer>", end)) < 0:
            stated = ""
        elif label[0] == "<answer>":  # its lines are the parts of one answer
            further = text[value.end(1) : min(closing, following.start() if following else closing)].rstrip()
            stated = ", ".join(line.strip(" ,") for line in [stated, *further.splitlines()] if line.strip())
            end = value.end(1) + len(further) if further else end
        elif label["hashes"] and (not stated or _HEADING.match(value[1])):
            # A Markdown heading, unless one word on the last line is all that the response states.
            if boxes or len(labels) > 1 or " " in value[1].strip() or text[end:].strip():
                continue
        elif label["phrase"] and not _is_final_assertion(text, label.start(), end, stated, boxes):
            continue
        if text.endswith((r"\text{", r"\textbf{"), 0, label.start()) and stated.count("}") > stated.count("{"):
            stated = _CLOSING_MATH.sub("", stated.rstrip(), count=1)
        if stated.strip() or not following:
            yield Statement(label.start(), end, _without_aside(stated.strip()))


def _first_sentence(line: str) -> str:
    """Returns the line's first sentence, or the whole line if the rest puts that sentence in doubt."""
    stop = _SENTENCE_END.search(line)
    return line[: stop.start()] if stop and not _UNSETTLED.search(line, stop.end()) else line


def _without_aside(stated: str) -> str:
    """Returns the answer without a closing remark in parentheses, unless that remark qualifies it."""
    aside = _ASIDE.search(stated)
    return stated[: aside.start()] if aside and not _QUALIFIER.search(aside[0]) else stated


def _is_final_assertion(text: str, start: int, end: int, stated: str, boxes: list[Statement]) -> bool:
    """Returns whether "the answer is ..." replaces an earlier box, or ends the response but for a remark."""
    if not _SURE_LEAD.search(text[max(0, start - 40) : start]):
        return False
    if boxes:
        return boxes[0].start < start and bool(stated) and not _WORDY.match(stated)
    return bool(_REMARK.fullmatch(text, end)) and not _UNSETTLED.search(text, end)


def extract_answer(text: str) -> str | None:
    """Returns the final answer as typed, or None if the response states none outside its thinking.

    Answers that are offered side by side come back as one list, "1, 2, 3". That matches a gold with those parts,
    and never a gold that is only one of them.
    """
    visible = _END_TOKEN.sub("", after_thinking(text))
    found = find_statements(visible)
    if not found or not found[-1].text:
        return None
    offered = [found[-1]]
    for later, earlier in pairwise(reversed(found)):
        if not (earlier.text and _are_offered_together(visible, earlier, later)):
            break
        offered.insert(0, earlier)
    if len({statement.text for statement in offered}) == 1:
        parts = [found[-1].text]
    else:
        parts = [_with_variable_name(visible, statement) for statement in offered]
    guesses = [guess for guess in _unmarked_guesses(visible, offered[0].start, offered[-1].end) if guess not in parts]
    word = re.search(r"\b(?:or|and)\b", visible[offered[0].end : offered[-1].start])
    # Between conditions the word matters.
    join = f" {word[0]} " if word and re.search(r"[=<>]|\\[lgn]e", "".join(parts)) else ", "
    return join.join(parts + guesses)


def _unmarked_guesses(text: str, start: int, end: int) -> list[str]:
    """Returns the values that are offered right beside the answer, with no box or label of their own."""
    guesses = (
        _FIRST_GUESS.search(text, max(0, start - _MAX_GAP), start),
        _SECOND_GUESS.match(text, end, end + _MAX_GAP),
        _NEXT_IN_COLUMN.match(text, end),
    )
    return [guess[1] for guess in guesses if guess]


def _are_offered_together(text: str, earlier: Statement, later: Statement) -> bool:
    """Returns whether the text between two answers leaves the first standing, neither withdrawn nor built on."""
    gap = text[earlier.end : later.start]
    gap = " ".join(gap.split()) if gap.isspace() else gap
    if len(gap) > _MAX_GAP:
        return False
    sentences, words = _SENTENCE_BREAK.split(gap), len(_WORD.findall(gap))
    if HEDGE.search(sentences[-1]) and not CORRECTION.search(sentences[-1]):
        return True
    if text[earlier.start] == "\\" != text[later.start]:  # an `Answer:` line outranks the boxed steps before it
        return False
    if words and (
        len(sentences) > 1 or CORRECTION.search(gap) or (_BUILDS_ON.search(gap) and not _CONDITION.match(gap))
    ):
        return False
    return words < 3 or bool(_BESIDE.search(gap) or _CONDITION.match(gap))


def _with_variable_name(text: str, statement: Statement) -> str:
    """Returns the statement's text with the `x =` before its box, which tells several values apart."""
    name = _NAME_BEFORE.search(text, max(0, statement.start - 8), statement.start)
    return f"{name[1]} = {statement.text}" if name and "=" not in statement.text else statement.text
