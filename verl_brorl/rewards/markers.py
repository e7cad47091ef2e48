"""Finds the places where a response states an answer. Every scan is linear in the response's length."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

# Only the last few statements can belong to the final answer.
MAX_STATEMENTS = 64

HEDGE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibl[ey]|possibility|alternative(?:ly)?|otherwise|guess|might|(?:could|may) "
    r"(?:also )?be)\b",
    re.I,
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*+(?:(?P<brace>\{)|(?P<bare>[^\s${}]{1,50}))?")
_BOX_OR_BRACE = re.compile(rf"(?P<box>{_BOX.pattern})|\\[\\{{}}]|[{{}}]")
_LABEL = re.compile(
    r"""(?:\bAnswer|\bANSWER|(?i:\b(?:final|correct)\ answer)|^[*_#\ ]{0,8}answer|(?<=_)Answer)
        [*_]{0,3}\ ?[:\uff1a]
      | ^[*_#\ ]{1,8}(?i:(?:final\ )?answer)[*_\ ]{0,4}\r?$
      | <answer>
      | (?P<hashes>(?<!\#)\#{4}(?!\#))
      | (?P<phrase>(?i:\b(?:the|my|our)\ (?:final\ |correct\ )?answer\ is\b):?)""",
    re.M | re.X,
)
_VALUE = re.compile(r"(?:[*_]{1,3}(?=\s|\Z))?\s*+(\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*)", re.S)
_SENTENCE_END = re.compile(r"(?<!\b[A-J])(?<!\bsq)\.[*_]{0,3}\s+(?=[A-Z])|</answer>")
_HEADING = re.compile(r"\d+[.):]\s+\W*[A-Za-z]|[*_\s]*[A-Za-z]{2,}\b(?!\()")
_SURE_LEAD = re.compile(r"(?:^|[\n.!,;:]|\b(?:so|thus|hence|therefore|and|then|actually))[\s*_]*\Z", re.I)
_SIGN_OFF = re.compile(r"[\s*_.!]*(?:I hope (?:it|this) is correct\W*)?", re.I)


class Statement(NamedTuple):
    start: int
    end: int
    text: str  # empty where the response broke off


def statements(text: str) -> list[Statement]:
    """The last stated answers, in order."""
    boxes = _boxes(text)
    labelled = [
        label for label in _labelled(text) if not any(box.start < label.end and label.start < box.end for box in boxes)
    ]
    return sorted(boxes + labelled)[-MAX_STATEMENTS:]


def _boxes(text: str) -> list[Statement]:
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


def _labelled(text: str) -> Iterator[Statement]:
    labels = list(deque(_LABEL.finditer(text), maxlen=MAX_STATEMENTS))
    for label, following in zip(labels, [*labels[1:], None], strict=False):
        value = _VALUE.match(text, label.end(), following.start() if following else len(text))
        assert value
        stated = _first_sentence(value[1])
        end = value.start(1) + len(stated)
        if label["hashes"] and (not stated or _HEADING.match(stated)):
            # A Markdown heading, unless a one-word answer is all that the response states.
            if len(labels) > 1 or " " in stated.strip() or text[end:].strip() or _BOX.search(text):
                continue
        elif label["phrase"] and not _concludes(text, label.start(), end) and not _BOX.search(text, 0, label.start()):
            continue
        elif label["phrase"] and _HEADING.match(stated) and not _concludes(text, label.start(), end):
            continue
        if stated.strip() or not following:
            yield Statement(label.start(), end, stated.strip())


def _first_sentence(line: str) -> str:
    """The answer without the remarks that follow it, unless they offer another."""
    stop = _SENTENCE_END.search(line)
    return line[: stop.start()] if stop and not HEDGE.search(line, stop.end()) else line


def _concludes(text: str, start: int, end: int) -> bool:
    """Whether "the answer is ..." is asserted, and is the last thing said: mid-way it is only a thought."""
    return bool(_SURE_LEAD.search(text[max(0, start - 40) : start]) and _SIGN_OFF.fullmatch(text, end))
