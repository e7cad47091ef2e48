"""Which column of a source plays which part."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.text.cells import is_blank

VERL_GOLD = "reward_model.ground_truth"

# The first name that a row has wins. A dot leads into a nested field.
KNOWN_COLUMNS = {
    "prompt": (
        *("prompt", "problem", "question.stem", "question", "query", "messages"),
        *("conversations", "conversation", "instruction", "input"),
    ),
    "system": ("system", "system_prompt"),
    "gold": (
        *(VERL_GOLD, "ground_truth", "gtruth_answer", "gold_answer", "gold", "gt"),
        *("final_answer", "expected_answer", "correct_answer", "answer", "answers"),
        *("answerkey", "answer_key", "golden", "label"),
    ),
    "trace": (
        *("target", "generations", "generation", "responses", "response", "completions", "completion"),
        *("message_content", "generated_solution", "trace", "messages", "solution", "solutions"),
        *("extra_info.solution", "extra_info.answer", "conversations", "conversation", "output"),
    ),
    "thinking": ("message_thinking", "thinking", "reasoning_content", "reasoning"),
    "correct": ("correctness_math_verify", "is_correct", "correct", "score"),
    "complete": ("is_reasoning_complete", "is_complete"),
}
# These parts take every column of a row that matches.
WRONG_OPTION = re.compile(r"(?:incorrect|wrong)_answer_?\d|distractor_?\d")
UNIT = re.compile("(?:answer_)?units?")
TESTS_COLUMN = re.compile(r"(?:(?:public|private|hidden|generated|unit)_?)?test(?:s|_?cases|_code|_list)?")
GATHERED_COLUMNS = {
    "context": re.compile(f"body|context|passage|story|table_title|table|{UNIT.pattern}"),
    "choices": re.compile(
        rf"(?:question\.)?choices|options|(?:option|choice|answer)_?[a-j]|(?:option|choice)_?\d|{WRONG_OPTION.pattern}"
    ),
}
# Names that data sets also give to other things, such as a model's answer.
AMBIGUOUS_GOLDS = ("final_answer", "answer", "answers", "answerkey", "answer_key", "golden", "label")

_GOLDS_OF_CHOICES: tuple[str, ...] = ("correct", "answer_index", "target")
_FLAGS = ("correct", "complete")
LOG_PROBS_COLUMN = "target_log_probs"


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Returns a column's name normalised, so that `Final Answer`, `final-answer` and `FINAL_ANSWER` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def flatten(row: Record, clashes: dict[str, str], prefix: str = "") -> Record:
    """Returns the row's cells by normalised name, with each nested field added under a dotted name such as `a.b`.

    `clashes` receives the keys that several names with different values share, each with one of those names.
    """
    cells: Record = {}
    for name, value in row.items():
        key = prefix + column_key(name)
        if key in cells and not is_blank(cells[key]):
            if not is_blank(value) and value != cells[key]:
                clashes[key] = prefix + name
            continue
        cells[key] = value
        if isinstance(value, dict):
            cells.update(flatten(value, clashes, f"{key}."))
    return cells


class Layout:
    """Finds which columns hold each part of a problem, such as `prompt` or `gold`, and remembers those seen and used.

    It looks at every row, since JSON rows may differ.
    """

    def __init__(self, chosen: Mapping[str, str], ignored: Iterable[str] = (), kept: Iterable[str] = ()) -> None:
        """`chosen` maps a part to the column that the user named for it, or to '' for none. Commas separate several."""
        self.chosen = {
            part: tuple(map(column_key, filter(None, name.split(",") if part in GATHERED_COLUMNS else [name])))
            for part, name in chosen.items()
        }
        self._ignored, self.kept = set(map(column_key, ignored)), {column_key(name): name for name in kept}
        if both := self._ignored & self.kept.keys():
            raise UsageError(f"{min(both)} is given to both --keep-column and --ignore-column. Choose one")
        self._taken = self._ignored.union(*self.chosen.values())
        self.seen: dict[str, None] = {}
        self._last_names: tuple[str, ...] = ()
        self._last_columns: dict[str, list[str]] = {}
        self._cached_match = lru_cache(maxsize=16)(self._match_columns)
        self.used: dict[str, dict[str, None]] = {part: {} for part in (*KNOWN_COLUMNS, *GATHERED_COLUMNS, "images")}

    def columns(self, cells: Record) -> dict[str, list[str]]:
        """Returns the columns that play each part in this flattened row, and counts them as seen and used."""
        names = tuple(cells)
        if names != self._last_names:
            self._last_names, self._last_columns = names, self._match_columns(names)
            self.seen.update(dict.fromkeys(names))
            for part, found in self._last_columns.items():
                self.used[part].update(dict.fromkeys(found))
        return self._last_columns

    def peek(self, cells: Record) -> dict[str, list[str]]:
        """Returns the columns that play each part in this flattened row, without counting them as seen or used."""
        return self._cached_match(tuple(cells))

    def is_free(self, name: str) -> bool:
        """Returns whether no flag has chosen the column for a part, or ignored it."""
        return name not in self._taken

    def require_distinct(self, clashes: Mapping[str, str], cells: Record) -> None:
        """Refuses two columns whose names differ only in case or spacing.

        The keys within a column may be anything, such as words, so they matter only if they are used.
        """
        used = {*self.kept, *(name for names in self._match_columns(tuple(cells)).values() for name in names)}
        for key, name in clashes.items():
            if key in used or not ("." in key or key in self._ignored):
                raise UsageError(f"two columns are named {name!r}, apart from case and spacing. Rename one")

    def free_columns(self, cells: Record) -> list[str]:
        """Returns the row's top-level columns that play no part, and that no flag has named."""
        taken = self._taken.union(self.kept, *self.columns(cells).values())
        return [name for name in cells if name not in taken and "." not in name]

    def unused_cells(self, cells: Record) -> Record:
        """Returns the row's cells that have a value but play no part, unless a flag has passed them over."""
        settled = {name.partition(".")[0] for names in self.columns(cells).values() for name in names} | self._ignored
        settled.update(self.kept)
        rivals = [pattern for part, pattern in GATHERED_COLUMNS.items() if self.chosen.get(part) == ()]
        settled.update(KNOWN_COLUMNS["prompt"] if "prompt" in self.chosen else ())
        names = (name for name in cells if "." not in name and name not in settled and not is_blank(cells[name]))
        return {name: cells[name] for name in names if not any(pattern.fullmatch(name) for pattern in rivals)}

    def rate_header(self, names: list[str]) -> int:
        """Returns how many parts, such as the prompt, the gold or tests, these column names would supply."""
        keys = tuple(map(column_key, names))
        return len(self._match_columns(keys)) + any(map(TESTS_COLUMN.fullmatch, keys))

    def unused(self) -> list[str]:
        """Returns the top-level columns seen so far that played no part and were not kept."""
        used = {name.partition(".")[0] for name in chain(self.kept, *self.used.values())}
        return [name for name in self.seen if "." not in name and name not in used and name != "data_source"]

    def require_prompt_and_gold(self) -> None:
        """Refuses a source in which no column gave a prompt, or none gave a gold or a trace."""
        self.require_chosen(("prompt", "gold"))
        if not self.used["prompt"]:
            raise UsageError(f"found no prompt column among: {self._list_seen_columns()}. Name it with --prompt-column")
        if not (self.used["gold"] or self.used["trace"]):
            raise UsageError(
                f"found no column of gold answers among: {self._list_seen_columns()}. Name it with --gold-column"
            )

    def require_chosen(self, parts: Iterable[str] = (*KNOWN_COLUMNS, *GATHERED_COLUMNS)) -> None:
        """Refuses a flag such as --gold-column that names a column which no row has had."""
        for part in parts:
            for name in set(self.chosen.get(part, ())) - self.used[part].keys():
                raise UsageError(f"--{part}-column: there is no column {name!r} among: {self._list_seen_columns()}")

    def _match_columns(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Returns the column names that play each part, by the user's flags or else by the known names."""
        free = [name for name in names if name not in self._taken]
        found = {part: [name for name in known if name in free][:1] for part, known in KNOWN_COLUMNS.items()}
        found |= {part: sorted(filter(known.fullmatch, free)) for part, known in GATHERED_COLUMNS.items()}
        found["context"].sort(key=lambda name: name != "table_title")
        found["choices"] = found["choices"] or [name for name in "abcdefghij" if {*"abc", name} <= set(free)]
        if found["prompt"] == ["instruction"] and "input" in free:
            found["context"].append("input")
        found |= {part: [name for name in chosen if name in names] for part, chosen in self.chosen.items()}
        if found["choices"] and not found["gold"] and "gold" not in self.chosen:
            found["gold"] = [name for name in _GOLDS_OF_CHOICES if name in free][:1]
            found |= {part: [] for part in ("correct", "trace") if found[part] == found["gold"]}
        if found["trace"] == ["solution"]:  # flags describe a model's generations, not the reference solution
            found |= {part: [] for part in _FLAGS if part not in self.chosen}
        return {part: columns for part, columns in found.items() if columns}

    def _list_seen_columns(self) -> str:
        """Returns the first column names seen, joined for an error message."""
        return ", ".join(name[:40] for name in list(self.seen)[:30])
