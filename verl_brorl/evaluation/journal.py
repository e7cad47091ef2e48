"""An evaluation's folder while it runs: its settings, and a line for each sample that is drawn or scored again."""

import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.evaluation.results import SETTINGS_FILE, VERSION, read_settings
from verl_brorl.evaluation.samples import Sample
from verl_brorl.output_files import write_whole

JOURNAL_FILE = "journal.jsonl"

Entry = dict[str, Any]
Settings = dict[str, Any]


class Journal:
    """Of several lines for one sample, the last counts. A verdict counts if its `scorer` is today's."""

    def __init__(self, file: IO[bytes], shape: tuple[int, int], scorer: str) -> None:
        self._file, self.scorer = file, scorer
        self._starts = np.zeros(shape, dtype=np.int64)  # of each sample's line, counted from 1
        self.scored = np.zeros(shape, dtype=bool)
        self.served_by: str | None = None
        for start, entry in _entries(file):
            self._note(start, entry)

    def _note(self, start: int, entry: Entry) -> None:
        self._starts[entry["row"], entry["sample"]] = start + 1
        self.scored[entry["row"], entry["sample"]] = entry.get("scorer") == self.scorer
        self.served_by = entry["served_by"] or self.served_by

    @property
    def is_drawn(self) -> bool:
        return bool(self._starts.all())

    def add(self, entry: Entry) -> None:
        self._note(self._file.seek(0, 2), entry)
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def sample(self, row: int, number: int) -> Sample | None:
        if not (start := int(self._starts[row, number])):
            return None
        self._file.seek(start - 1)
        return Sample.model_validate(json.loads(self._file.readline()))

    def __iter__(self) -> Iterator[Entry]:
        """The samples that have a verdict."""
        for start, entry in _entries(self._file):
            place = entry["row"], entry["sample"]
            if self.scored[place] and self._starts[place] == start + 1:
                yield entry


def _entries(file: IO[bytes]) -> Iterator[tuple[int, Entry]]:
    """A line that is torn, or that holds no answer of the model's, is passed over, so its sample is drawn again."""
    start = file.seek(0)
    for line in file:
        with suppress(ValueError):
            entry = json.loads(line)
            sample = Sample.model_validate(entry)
            yield start, entry | dict(sample)
        start += len(line)


@contextmanager
def open_journal(
    folder: Path, settings: Settings, shape: tuple[int, int], scorer: str, resumed: Callable[[Settings], Settings]
) -> Iterator[Journal]:
    """Settings bind a folder from its first sample on, so a command that was mistyped can be corrected.

    `resumed` takes the folder's settings, and gives those to go on with, or refuses.
    """
    settings, path = {"version": VERSION} | settings, folder / JOURNAL_FILE
    if not path.exists() and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} holds something other than an evaluation's journal. Choose another --out")
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another `evaluate` is writing to {folder}. Wait for it, or choose another --out"
            ) from None
        if size := file.tell():
            earlier = read_settings(folder)
            if not any("score" in entry for _, entry in _entries(file)):  # the reward may have been the mistake
                earlier["reward_kwargs"] = settings["reward_kwargs"]
            settings |= resumed(earlier)
            file.seek(size - 1)
            file.write(b"" if file.read(1) == b"\n" else b"\n")
            file.flush()
        write_whole(folder / SETTINGS_FILE, json.dumps(settings, indent=2).encode())
        yield Journal(file, shape, scorer)
