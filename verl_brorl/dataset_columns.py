"""Columns of a dataset's row by the names that settings and flags give them. `a.b` is the field `b` of column `a`."""

from collections.abc import Mapping
from typing import Any

_ABSENT = object()


def cell(prompt: Mapping[str, Any], key: str | None, default: Any = None) -> Any:
    if key is None or key in prompt:
        return prompt.get(key or "", default)
    column, _, rest = key.partition(".")
    return cell(prompt[column], rest, default) if rest and isinstance(prompt.get(column), Mapping) else default


def has_column(prompt: Mapping[str, Any], key: str) -> bool:
    return cell(prompt, key, _ABSENT) is not _ABSENT
