"""Lists that were saved as text, as happens in CSV."""

import json
import re
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.nesting import TooDeep, check_nesting

# `[1, 2]` and `[x, y]` are intervals, so only a list of quoted texts, objects or truth values counts.
_JSON_LIST = re.compile(r'\s*\[\s*("|\{\s*"|true\b|false\b)')
_PYTHON_LIST = re.compile(r"\s*\[\s*(\{?'.*'\}?|(True|False)\b.*)\s*\]\s*\Z", re.DOTALL)


def decoded(cell: Any) -> Any:
    if not (isinstance(cell, str) and cell.lstrip().startswith("[")):
        return cell
    if _JSON_LIST.match(cell):
        try:
            items = json.loads(cell, parse_float=str)
        except RecursionError as error:
            raise TooDeep("a cell") from error
        except ValueError:
            return cell
        check_nesting(items, "a cell")
        return items
    if _PYTHON_LIST.match(cell):
        raise UsageError(
            f"a cell holds a Python list saved as text: {cell[:40]}. Save the data as Parquet or JSON Lines, "
            "or write the list as JSON"
        )
    return cell


def as_list(cell: Any) -> list[Any]:
    cell = decoded(cell)
    return cell if isinstance(cell, list) else [] if cell is None else [cell]
