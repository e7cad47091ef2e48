"""Reads what a finished evaluation has left in its folder. docs/evaluate.md gives the formats."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from verl_brorl.errors import UsageError
from verl_brorl.files import migrations
from verl_brorl.files.reading import ReadOptions, Record, open_records
from verl_brorl.files.records import VAL, ProblemName
from verl_brorl.run_log import read_history
from verl_brorl.text.identity import possible_ids, question_id
from verl_brorl.text.prompts import Message

VERSION = 1
SETTINGS_FILE, RESPONSES_FILE, PASS_RATES_FILE = "settings.json", "responses.parquet", "pass_rates.parquet"
_BATCH = 4096  # problems


def read_settings(folder: Path) -> dict[str, Any]:
    """Returns an evaluation folder's settings.json, and refuses a folder of another kind or of a newer release."""
    try:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        if settings["version"] <= VERSION:
            return settings
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder} is not a folder that `verl-brorl evaluate` wrote: {error}") from error
    raise UsageError(f"{folder} was written by a newer verl-brorl. Upgrade it")


def _read_rows(folder: Path, name: str) -> Iterator[Record]:
    """Yields the rows of the Parquet file `name` in an evaluation's folder, which must have finished."""
    read_settings(folder)
    if not (folder / name).exists():
        raise UsageError(f"the evaluation in {folder} has not finished. Run its command again")
    with open_records(str(folder / name), ReadOptions()) as records:
        yield from (row for _, row in records.rows)


def read_problem_names(folder: Path) -> Iterator[ProblemName]:
    """Yields the id, source, index and text of each evaluated problem, or nothing if the folder has only its log."""
    if not (folder / PASS_RATES_FILE).is_file():
        return
    try:
        with pq.ParquetFile(folder / PASS_RATES_FILE) as file:
            if "prompt" in file.schema_arrow.names:
                rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
                for row in map(migrations.upgrade_pass_rate_row, rows):
                    yield ProblemName(VAL, row["problem"], row["data_source"], row["index"], row["prompt"])
    except (KeyError, ValueError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> UsageError:
    """Returns the error to raise for an evaluation folder whose files cannot be read."""
    return UsageError(f"{folder} is damaged ({error!r:.200}). Run its evaluation again")


class Evaluated:
    """An evaluation's pass rates and right responses, by problem id."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_whole_ids = folder, True
        self._keys: list[str] = []
        self._samples, self._correct = Counter[str](), Counter[str]()  # copies of a problem pool their samples
        for row in map(migrations.upgrade_pass_rate_row, _read_rows(folder, PASS_RATES_FILE)):
            self._has_whole_ids = row["is_whole_id"]
            self._keys.append(key := row["problem"])
            self._samples[key] += row["samples"]
            self._correct[key] += row["correct"]
        if not self._has_whole_ids and self.counts():
            logged = read_history(folder).validations[0]
            migrations.require_distinct_questions(folder, _read_rows(folder, PASS_RATES_FILE), logged)

    def key(self, row: Record, prompts: Iterable[list[Message]]) -> str | None:
        """Returns the problem id of the first of the row's `prompts` that was evaluated, or None."""
        keys = (possible_ids(prompt, row) if self._has_whole_ids else [question_id(prompt, row)] for prompt in prompts)
        return next((key for key in chain.from_iterable(keys) if self._samples[key]), None)

    def pass_rate(self, key: str) -> float:
        return self._correct[key] / self._samples[key]

    def counts(self) -> dict[str, tuple[int, int]]:
        """Returns the numbers of samples and of right ones, for each problem id that has samples."""
        return {key: (samples, self._correct[key]) for key, samples in self._samples.items() if samples}

    def right_responses(self, most: int) -> Iterator[tuple[str, Record]]:
        """Yields up to `most` right responses for each problem, with its id. Truncated responses are left out."""
        taken = Counter[str]()
        for row in _read_rows(self._folder, RESPONSES_FILE):
            if row["correct"] and row["finish_reason"] == "stop" and taken[key := self._keys[row["row"]]] < most:
                taken[key] += 1
                yield key, row
