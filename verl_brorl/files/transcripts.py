"""A few right and wrong responses, for a person to read in a report."""

import json
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import pyarrow.parquet as pq

from verl_brorl.errors import UsageError
from verl_brorl.files.evaluations import PASS_RATES_FILE, RESPONSES_FILE
from verl_brorl.files.writing import write_atomically
from verl_brorl.text.terminal import abridged

TRANSCRIPTS_FILE = "brorl_transcripts.json"  # beside the run log
_EXAMPLES_PER_VERDICT = 2
_MAX_CHARS = 4000  # of a prompt, and of a response
_SEARCHED_RESPONSES = 4096  # of an evaluation

Candidate = TypeVar("Candidate")


class Example(NamedTuple):
    is_right: bool
    score: float | None
    prompt: str
    response: str

    @classmethod
    def truncated(cls, is_right: Any, score: float | None, prompt: Any, response: Any) -> Self:
        """Returns an example whose long texts have lost their middles."""
        texts = (abridged(str(text), _MAX_CHARS) for text in (prompt, response))
        return cls(bool(is_right), None if score is None else float(score), *texts)


def pick(
    candidates: Iterable[Candidate], verdict_and_prompt: Callable[[Candidate], tuple[bool, Hashable]]
) -> list[Candidate]:
    """Returns the first two right and two wrong candidates, each of another prompt.

    `verdict_and_prompt` returns whether a candidate is right, and a key for its prompt.
    """
    picked: dict[bool, dict[Hashable, Candidate]] = {True: {}, False: {}}
    for candidate in candidates:
        is_right, prompt = verdict_and_prompt(candidate)
        if len(picked[is_right]) < _EXAMPLES_PER_VERDICT:
            picked[is_right].setdefault(prompt, candidate)
    return [*picked[True].values(), *picked[False].values()]


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    """Replaces the example responses in a run's folder, which `report` shows."""
    write_atomically(folder / TRANSCRIPTS_FILE, json.dumps([each._asdict() for each in examples], indent=1).encode())


def read_examples(folder: Path) -> list[Example]:
    """Returns the example responses of a run's latest step or of an evaluation, or none if the folder has none."""
    for name, read in (TRANSCRIPTS_FILE, _read_run_examples), (RESPONSES_FILE, _read_evaluation_examples):
        if (folder / name).is_file():
            try:
                return read(folder)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise UsageError(f"{folder / name} is damaged ({error!r:.200}). Move it away") from error
    return []


def _read_run_examples(folder: Path) -> list[Example]:
    """Returns the examples that training wrote to brorl_transcripts.json."""
    stored = json.loads((folder / TRANSCRIPTS_FILE).read_bytes())
    return [Example.truncated(*(each[name] for name in Example._fields)) for each in stored]


def _read_evaluation_examples(folder: Path) -> list[Example]:
    """Returns a few right and wrong examples from among an evaluation's first responses."""
    with pq.ParquetFile(folder / RESPONSES_FILE) as file:
        batch = next(file.iter_batches(_SEARCHED_RESPONSES, columns=["correct", "score", "row", "response"]), None)
    rows = pick(batch.to_pylist() if batch else (), lambda row: (row["correct"], row["row"]))
    prompts = pq.read_table(folder / PASS_RATES_FILE, columns=["prompt"])["prompt"]
    return [
        Example.truncated(row["correct"], row.get("score"), prompts[row["row"]].as_py(), row["response"])
        for row in rows
    ]
