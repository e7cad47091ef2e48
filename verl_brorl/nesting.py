"""The limit on how deeply the lists and objects of a user's file may nest."""

from typing import Any

from verl_brorl.errors import UsageError

# Chat messages with tool calls need about 8. Parquet stores a list as two levels, and its readers stop at 100.
MAX_NESTING = 32


class TooDeep(UsageError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place} nests lists and objects more than {MAX_NESTING} levels deep. Flatten or remove that value"
        )


def check_nesting(value: dict[str, Any] | list[Any], place: str) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, (dict, list, tuple))]):
            return
    raise TooDeep(place)
