"""Columns of a dataset's row by the names that settings and flags give them. `a.b` is the field `b` of column `a`."""

from collections.abc import Collection, Mapping
from typing import Any

from verl_brorl.errors import nearest

_ABSENT = object()


def cell(prompt: Mapping[str, Any], key: str | None, default: Any = None) -> Any:
    if key is None or key in prompt:
        return prompt.get(key or "", default)
    column, _, rest = key.partition(".")
    return cell(prompt[column], rest, default) if rest and isinstance(prompt.get(column), Mapping) else default


def has_column(prompt: Mapping[str, Any], key: str) -> bool:
    return cell(prompt, key, _ABSENT) is not _ABSENT


def column_names(row: Any) -> list[str]:
    """The row's columns, and the fields within them."""
    if not isinstance(row, Mapping):
        return []
    return [name for column in row for name in (str(column), *(f"{column}.{f}" for f in column_names(row[column])))]


def missing_column(setting: str, name: str, columns: Collection[str]) -> str:
    return (
        f"brorl.expert.{setting}={name} names no column of data.train_files. Did you mean {nearest(name, columns)}? "
        f"The data has {', '.join(list(columns)[:40])}. Name one of those, or add traces with `verl-brorl prepare`."
    )
