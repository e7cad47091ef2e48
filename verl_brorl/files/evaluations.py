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
from verl_brorl.text.identity import fingerprint, possible_ids, question_id
from verl_brorl.text.prompts import Message

VERSION = 1
SETTINGS_FILE, RESPONSES_FILE, PASS_RATES_FILE = "settings.json", "responses.parquet", "pass_rates.parquet"
_BATCH = 4096  # problems


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        if settings["version"] <= VERSION:
            return settings
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder} is not a folder that `verl-brorl evaluate` wrote: {error}") from error
    raise UsageError(f"{folder} was written by a newer verl-brorl. Upgrade it")


def _rows(folder: Path, name: str) -> Iterator[Record]:
    read_settings(folder)
    if not (folder / name).exists():
        raise UsageError(f"the evaluation in {folder} has not finished. Run its command again")
    with open_records(str(folder / name), ReadOptions()) as records:
        yield from (row for _, row in records.rows)


def read_problem_names(folder: Path) -> Iterator[ProblemName]:
    """Yields none if the folder has only its log."""
    if not (folder / PASS_RATES_FILE).is_file():
        return
    try:
        with pq.ParquetFile(folder / PASS_RATES_FILE) as file:
            if "prompt" in file.schema_arrow.names:
                rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
                for row in map(migrations.pass_rate_row, rows):
                    yield ProblemName(VAL, row["problem"], row["data_source"], row["index"], row["prompt"])
    except (KeyError, ValueError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"{folder} is damaged ({error!r:.200}). Run its evaluation again")


class Evaluated:
    """Finds a row's problem among those of a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._has_identities = folder, True
        self._keys: list[str] = []
        self._samples, self._correct = Counter[str](), Counter[str]()  # copies of a problem pool their samples
        texts = set()
        for row in map(migrations.pass_rate_row, _rows(folder, PASS_RATES_FILE)):
            self._has_identities = row["is_whole_id"]
            self._keys.append(key := row["problem"])
            self._samples[key] += row["samples"]
            self._correct[key] += row["correct"]
            if row["samples"] and not self._has_identities:
                texts.add((row["data_source"], fingerprint(row["prompt"])))
        # Such a folder's log tells prompts apart by the system message too.
        if texts and len(texts) < len(read_history(folder).validations[0]):
            raise UsageError(
                f"{folder} does not tell apart problems that differ in their system message. "
                "Run its `evaluate` command again, which adds that and draws no sample twice"
            )

    def key(self, row: Record, prompts: Iterable[list[Message]]) -> str | None:
        """Of the first of the row's `prompts` that has samples."""
        keys = (possible_ids(prompt, row) if self._has_identities else [question_id(prompt, row)] for prompt in prompts)
        return next((key for key in chain.from_iterable(keys) if self._samples[key]), None)

    def pass_rate(self, key: str) -> float:
        return self._correct[key] / self._samples[key]

    def counts(self) -> dict[str, tuple[int, int]]:
        """The samples, and the right ones, of each key that has any."""
        return {key: (samples, self._correct[key]) for key, samples in self._samples.items() if samples}

    def right_responses(self, most: int) -> Iterator[tuple[str, Record]]:
        """Those that ended by themselves, up to `most` for each key."""
        taken = Counter[str]()
        for row in _rows(self._folder, RESPONSES_FILE):
            if row["correct"] and row["finish_reason"] == "stop" and taken[key := self._keys[row["row"]]] < most:
                taken[key] += 1
                yield key, row
