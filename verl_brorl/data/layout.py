"""Which column of a source plays which part."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from verl_brorl.data.records import Record
from verl_brorl.errors import UsageError

VERL_GOLD = "reward_model.ground_truth"

# The first name that a row has wins. A dot leads into a nested field.
KNOWN_COLUMNS = {
    "prompt": ("prompt", "problem", "question", "query", "messages"),
    "gold": (
        *(VERL_GOLD, "ground_truth", "gtruth_answer", "gold_answer", "gold", "gt"),
        *("final_answer", "expected_answer", "correct_answer", "answer", "answers"),
    ),
    "trace": (
        *("target", "generations", "generation", "responses", "response", "completions", "completion"),
        *("message_content", "generated_solution", "trace", "messages", "solution", "solutions"),
        *("extra_info.solution", "extra_info.answer"),
    ),
    "thinking": ("message_thinking", "thinking", "reasoning_content", "reasoning"),
    "correct": ("correctness_math_verify", "is_correct", "correct", "score"),
    "complete": ("is_reasoning_complete", "is_complete"),
}


_FLAGS = ("correct", "complete")


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """`Final Answer`, `final-answer` and `FINAL_ANSWER` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def flatten(row: Record, prefix: str = "") -> Record:
    cells: Record = {}
    for name, value in row.items():
        key = prefix + column_key(name)
        if key in cells and not is_blank(cells[key]):
            if not is_blank(value):
                raise UsageError(f"two columns are named {name!r}, apart from case and spacing. Rename one")
            continue
        cells[key] = value
        if isinstance(value, dict):
            cells.update(flatten(value, f"{key}."))
    return cells


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value  # NaN is pandas's empty cell


class Layout:
    """Finds each part's column row by row, since JSON rows may differ, and remembers what it saw and used."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` maps a part to the column that the user named for it, or to '' for none."""
        self._chosen = {part: column_key(name) for part, name in chosen.items()}
        taken = set(self._chosen.values())
        self._candidates = {
            part: (self._chosen[part],) if part in chosen else tuple(name for name in names if name not in taken)
            for part, names in KNOWN_COLUMNS.items()
        }
        self._seen: dict[str, None] = {}
        self._last_names: tuple[str, ...] = ()
        self._last_columns: dict[str, str] = {}
        self.used: dict[str, dict[str, None]] = {part: {} for part in KNOWN_COLUMNS}

    def columns(self, cells: Record) -> dict[str, str]:
        """The column for each part that this flattened row has."""
        names = tuple(cells)
        if names != self._last_names:
            self._last_names, self._last_columns = names, self._match(names)
            self._seen.update(dict.fromkeys(names))
            for part, name in self._last_columns.items():
                self.used[part][name] = None
        return self._last_columns

    def rate_header(self, names: list[str]) -> int:
        return len(self._match(map(column_key, names)))

    def unused(self) -> list[str]:
        used = {name.partition(".")[0] for names in self.used.values() for name in names}
        return [name for name in self._seen if "." not in name and name not in used and name != "data_source"]

    def require_prompt_and_gold(self) -> None:
        self.require_chosen(("prompt", "gold"))
        if not self.used["prompt"]:
            raise UsageError(f"found no prompt column among: {self._listing()}. Name it with --prompt-column")
        if not (self.used["gold"] or self.used["trace"]):
            raise UsageError(f"found no column of gold answers among: {self._listing()}. Name it with --gold-column")

    def require_chosen(self, parts: Iterable[str] = tuple(KNOWN_COLUMNS)) -> None:
        for part in parts:
            if self._chosen.get(part) and not self.used[part]:
                raise UsageError(f"--{part}-column: there is no column {self._chosen[part]!r} among: {self._listing()}")

    def _match(self, names: Iterable[str]) -> dict[str, str]:
        present = set(names)
        found = {part: [name for name in wanted if name in present] for part, wanted in self._candidates.items()}
        columns = {part: matches[0] for part, matches in found.items() if matches}
        if columns.get("trace") == "solution":  # flags describe a model's generations, not the reference solution
            columns = {part: name for part, name in columns.items() if part not in _FLAGS or part in self._chosen}
        return columns

    def _listing(self) -> str:
        return ", ".join(name[:40] for name in list(self._seen)[:30])
