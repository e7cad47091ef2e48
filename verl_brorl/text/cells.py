"""The cells of a user's row: found by name, limited in depth, and read where a list was saved as text.

The name `a.b` is the field `b` of the column `a`.
"""

import ast
import io
import json
import re
import tokenize
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from verl_brorl.errors import UsageError, nearest

_ABSENT = object()

# Chat messages with tool calls need about 8. Parquet stores a list as two levels, and its readers stop at 100.
MAX_NESTING = 32

# `[1, 2]` and `[x, y]` are intervals, so only a list of quoted texts, objects or truth values counts.
_JSON_LIST = re.compile(r'\s*\[\s*("|\{\s*"|true\b|false\b)')
_PYTHON_LIST = re.compile(r"\s*\[\s*(\{?'.*['\"]\}?|(True|False)\b.*)\s*\]\s*\Z", re.DOTALL)


def cell(prompt: Mapping[str, Any], key: str | None, default: Any = None) -> Any:
    """Returns the row's value under a column's name, which may be dotted as in `extra_info.index`, or `default`."""
    if key is None or key in prompt:
        return prompt.get(key or "", default)
    column, _, rest = key.partition(".")
    return cell(prompt[column], rest, default) if rest and isinstance(prompt.get(column), Mapping) else default


def has_column(prompt: Mapping[str, Any], key: str) -> bool:
    """Says whether the row has this column, whose name may be dotted."""
    return cell(prompt, key, _ABSENT) is not _ABSENT


def column_names(row: Any) -> list[str]:
    """Returns the names of the row's columns, and the dotted names of the fields within them."""
    if not isinstance(row, Mapping):
        return []
    return [name for column in row for name in (str(column), *(f"{column}.{f}" for f in column_names(row[column])))]


def missing_column_message(setting: str, name: str, columns: Collection[str]) -> str:
    """Returns the error message for an expert setting that names no column of the data, with the nearest name."""
    return (
        f"brorl.expert.{setting}={name} names no column of data.train_files. Did you mean {nearest(name, columns)}? "
        f"The data has {', '.join(list(columns)[:40])}. Name one of those, or add traces with `verl-brorl prepare`."
    )


class TooDeep(UsageError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} nests lists and objects more than {MAX_NESTING} levels deep. Flatten or remove that value"
        )


def check_nesting(value: dict[str, Any] | list[Any], place: str) -> None:
    """Raises TooDeep if lists and dicts are nested more than MAX_NESTING levels deep."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, (dict, list, tuple))]):
            return
    raise TooDeep(place)


def parse_cell(cell: Any, any_json: bool = False, refuse: bool = True) -> Any:
    """Parses a cell that holds a list saved as JSON or Python text, and returns any other cell unchanged.

    With `any_json`, it also parses a list of numbers or an object. With `refuse`, a Python list that cannot be read
    raises a UsageError.
    """
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{") if any_json else "[")):
        return cell
    is_python = _PYTHON_LIST.match(cell) or (any_json and cell.lstrip().startswith("{'"))
    if not (is_python or any_json or _JSON_LIST.match(cell)):
        return cell
    try:
        items = _parse_python_literal(cell) if is_python else _parse_json_or_python(cell)
    except (RecursionError, MemoryError) as error:
        raise TooDeep("a cell") from error
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        if is_python and refuse:
            raise UsageError(
                f"a cell holds a Python list saved as text, which cannot be read safely: {cell[:40]}. "
                "Save the data as Parquet or JSON Lines, or write the list as JSON"
            ) from error
        return cell
    check_nesting(items, "a cell")
    return items


def _parse_json_or_python(text: str) -> Any:
    """Parses the text as JSON, with floats kept as text, or failing that as a Python literal."""
    try:
        return json.loads(text, parse_float=str)
    except ValueError:  # a Python list starts with a double quote if its first item has an apostrophe
        return _parse_python_literal(text)


def _parse_python_literal(text: str) -> Any:
    """Parses a list as pandas writes it. It refuses numpy's, which has no commas, so Python would join its items."""
    tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
        raise ValueError("no commas")
    return ast.literal_eval(text.strip())


def as_list(cell: Any) -> list[Any]:
    """Returns the cell as a list: parsed if it was saved as text, empty for None, or else around its one value."""
    cell = parse_cell(cell)
    if cell is None:
        return []
    return cell if isinstance(cell, list) else [cell]


def is_blank(value: Any) -> bool:
    """Says whether the value is None, NaN, an empty list or text of white space alone."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value  # NaN is pandas's empty cell
