"""The files of a run's record: its state in a checkpoint, and its problems' names. docs/metrics.md has the formats."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.files.writing import append_lines
from verl_brorl.record.successes import Success
from verl_brorl.record.table import PromptRecord

TABLE_FILE, SUCCESSES_FILE = "brorl_record.npy", "brorl_successes.parquet"  # in a checkpoint
NAMES_FILE = "brorl_prompts.jsonl"  # beside the run log
TRAIN, VAL = "train", "val"  # the partitions of a problem's name

_ARRAYS = {"token_ids": pa.int32(), "log_probs": pa.float32(), "mask": pa.bool_()}
_SCHEMA = pa.schema(
    {"problem": pa.string(), "text": pa.string(), "num_turns": pa.int32()}
    | {name: pa.list_(kind) for name, kind in _ARRAYS.items()}
)
_BATCH = 256  # responses


def save_record(checkpoint: Path, record: PromptRecord, successes: Mapping[str, Success]) -> None:
    """Writes the per-problem statistics and the kept right responses into a checkpoint's folder."""
    with (checkpoint / TABLE_FILE).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(record.rows))
        file.write(record.rows.view("u1").data)  # numpy's own writer does not say that the disk is full
    rows = (
        {name: getattr(success, name) for name in Success.__dataclass_fields__} | {"problem": problem}
        for problem, success in successes.items()
    )
    with pq.ParquetWriter(checkpoint / SUCCESSES_FILE, _SCHEMA, use_dictionary=False) as writer:
        while batch := list(islice(rows, _BATCH)):
            writer.write_table(pa.Table.from_pylist(batch, _SCHEMA))


def load_record(checkpoint: Path) -> PromptRecord:
    """Returns the per-problem statistics that a checkpoint holds. Raises ValueError if they are damaged."""
    rows = np.load(checkpoint / TABLE_FILE)
    if not (rows["visits"].all() and rows["samples"].all()):  # as when a crash has left zeros in the file
        raise ValueError(f"{TABLE_FILE} has problems that were never sampled")
    return PromptRecord.from_rows(rows)


def read_successes(checkpoint: Path) -> Iterator[tuple[str, Success]]:
    """Yields the right responses that a checkpoint has kept, each with its problem's id, the oldest first."""
    with pq.ParquetFile(checkpoint / SUCCESSES_FILE) as file:
        for batch in file.iter_batches(_BATCH):
            for index, row in enumerate(batch.select(["problem", "text", "num_turns"]).to_pylist()):
                cells = {name: batch[name][index] for name in _ARRAYS}
                row |= {name: np.array(cell.values) for name, cell in cells.items() if cell.is_valid}
                yield row.pop("problem"), Success(**row)


class ProblemName(NamedTuple):
    """What a person needs to find a problem in the data."""

    partition: str  # train or val
    problem: str
    source: str
    number: Any  # its extra_info.index, if it has one
    text: str  # without any system message


def append_names(folder: Path, names: Iterable[ProblemName]) -> None:
    """Appends each problem's id, source, index and text to the run's brorl_prompts.jsonl."""
    if lines := "".join(f"{json.dumps(name, default=str)}\n" for name in names):
        append_lines(folder / NAMES_FILE, lines.encode())


def read_names(folder: Path) -> Iterator[ProblemName]:
    """Yields the problems in a run's brorl_prompts.jsonl, skipping torn lines. One may come again after a resume."""
    if (folder / NAMES_FILE).exists():
        with (folder / NAMES_FILE).open("rb") as file:
            for line in file:
                try:
                    yield ProblemName(*json.loads(line)[: len(ProblemName._fields)])
                except (ValueError, TypeError, KeyError, RecursionError):
                    continue
