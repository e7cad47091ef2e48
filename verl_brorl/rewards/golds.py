"""From a cell to the answers that it lists, in any domain."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_QUOTED = r"""(['"])((?:(?!\1).)+)\1"""
_LIST_AS_TEXT = re.compile(rf"\[(?:{_QUOTED}(?:, ?)?)+\]")
_LONGEST_LIST_AS_TEXT = 2000  # keeps the pattern cheap


class UnusableGold(Exception):
    """No response can earn a reward. The message is a short reason."""


def read_golds(cell: Any) -> list[str]:
    """The cell's answers as typed: none if it is null, and several if it is a list."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and len(cell) <= _LONGEST_LIST_AS_TEXT and _LIST_AS_TEXT.fullmatch(cell):
        cell = [text.replace("\\\\", "\\") for _, text in re.findall(_QUOTED, cell)]  # a list that went through CSV
    is_list = isinstance(cell, Iterable) and not isinstance(cell, str | bytes | Mapping)
    return [_text(item) for item in (cell if is_list else [cell]) if item is not None]


def _text(item: Any) -> str:
    if isinstance(item, Iterable) and not isinstance(item, str):
        raise UnusableGold(f"a {type(item).__name__}, not text or a number")
    return str(item).strip()
