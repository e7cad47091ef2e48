"""From a cell to the gold answer that the reward is given."""

import re
from typing import Any

from verl_brorl.data.cells import as_list
from verl_brorl.data.layout import is_blank
from verl_brorl.errors import UsageError
from verl_brorl.rewards import compute_score, extract_answer
from verl_brorl.rewards.golds import UnusableGold
from verl_brorl.rewards.golds import read_golds as read_alternatives

# One answer, or a list of alternatives.
Gold = str | list[str]

_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|VALUE!|REF!|DIV/0!|NUM!|NULL!)")
_ANSWER_MARK = re.compile(r"####|\\boxed|\banswer\s*:", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?\s?%?")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DATE = re.compile(rf"\d\d?-{_MONTH}(-\d\d)?|{_MONTH}-\d\d")
_SPREADSHEET_TEXT = re.compile(r'="([^"]*)"|\'([-+=.\d][^\']*)')


def read_golds(cell: Any) -> list[str]:
    """The cell's answers as typed: none if it is blank, several if it is a list."""
    texts = []
    for item in as_list(cell):
        if isinstance(item, list | dict | bytes):
            raise UsageError(
                f"a gold must be text, a number or a list of them, not {str(item)[:60]}. "
                "Name the right column with --gold-column; a dot leads into a nested field"
            )
        if not is_blank(item):
            text = str(item).strip()
            # ="025" and '025 are how people stop a spreadsheet from changing a number.
            guarded = _SPREADSHEET_TEXT.fullmatch(text)
            texts.append(guarded[1] or guarded[2] or "" if guarded else text)
    return texts


def fault(gold: Any) -> str | None:
    """Why no response can earn this gold, as far as is seen without parsing it; or None."""
    if isinstance(gold, str) and _SPREADSHEET_ERROR.fullmatch(gold):
        return "a spreadsheet's error code"
    # Excel turns the fraction 1/2 into 2-Jan or 1-Feb, by country, so it cannot be recovered.
    if isinstance(gold, str) and _SPREADSHEET_DATE.fullmatch(gold):
        return "a date, as spreadsheets make of fractions"
    try:
        read_alternatives(gold)
    except UnusableGold as error:
        return str(error)
    return None


def marked_answer(text: str) -> str | None:
    """The final answer of a worked solution, or None if `text` marks none, as a bare gold does not."""
    return extract_answer(text) if _ANSWER_MARK.search(text) else None


def shows_work(solution: str, final: str) -> bool:
    """Whether the text holds more than its marked answer."""
    return sum(map(str.isalnum, _ANSWER_MARK.sub("", solution))) > sum(map(str.isalnum, final))


def has_comma_number(gold: str) -> bool:
    return _COMMA_NUMBER.fullmatch(gold) is not None


def with_decimal_point(gold: str) -> str:
    return re.sub(r"[.\s]", "", gold).replace(",", ".") if has_comma_number(gold) else gold


def join_parts(parts: list[str]) -> str:
    """One gold that needs every part. The reward reads a list as alternatives, and would pay for any one part."""
    return ", ".join(_without_dollars(part) for part in parts)


def are_spellings(golds: list[str]) -> bool:
    """Whether these write one answer in different ways, such as 0.5 and 1/2. A repeat, as in 2, 2, is two parts."""
    return len(set(golds)) == len(golds) and all(
        compute_score("", f"\\boxed{{{_without_dollars(other)}}}", golds[0])["acc"] > 0 for other in golds[1:]
    )


def _without_dollars(part: str) -> str:
    inner = part.strip("$")
    return inner.strip() if part.startswith("$") and part.endswith("$") and "$" not in inner else part
