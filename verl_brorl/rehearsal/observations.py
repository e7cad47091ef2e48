"""What the processes of the miniature run have seen. They append it to a file, which the rehearsal reads afterwards."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

FOLDER_VARIABLE = "BRORL_REHEARSAL_FOLDER"
Observation = TypeVar("Observation", "DataSet", "RewardTrial", "ExpertPlaces", "Failure")


@dataclass
class DataSet:
    key: str  # data.train_files or data.val_files
    rows: int
    sources: int
    sampled: int  # the rows whose prompts were rendered
    too_long: int  # of those
    with_trace: int  # of those
    fitting_traces: int  # of those: rows with a trace that a rollout would have room for


@dataclass
class RewardTrial:
    """What the user's reward gave on one row."""

    source: str
    wrong: float | None  # the score of a wrong answer. None if the agent loop scores its own rollouts
    wrong_counts_as_right: bool = False
    trace: float | None = None  # the best score of the row's traces, if it has any
    gold: float | None = None  # the best score of the gold in the usual forms, if it can be written out


@dataclass
class ExpertPlaces:
    """Of one job. In the async modes, its group may end after the last step."""

    counts: dict[str, int]  # by what became of them


@dataclass
class Failure:
    cause: str


def record(observation: DataSet | RewardTrial | ExpertPlaces | Failure) -> None:
    with _file(Path(os.environ[FOLDER_VARIABLE]), type(observation)).open("a") as file:
        file.write(json.dumps(asdict(observation)) + "\n")


def read(folder: Path, kind: type[Observation]) -> list[Observation]:
    file = _file(folder, kind)
    return [kind(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []


def _file(folder: Path, kind: type) -> Path:
    return folder / f"{kind.__name__}.jsonl"
