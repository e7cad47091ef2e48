"""What the processes of the miniature run have seen, and why it failed. The rehearsal reads their file afterwards."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from verl_brorl.cheats.trial import Attempt
from verl_brorl.config.preflight import error_of
from verl_brorl.errors import UsageError

FOLDER_VARIABLE = "BRORL_REHEARSAL_FOLDER"
Observation = TypeVar("Observation", "DataSet", "RewardTrial", Attempt, "ExpertPlaces", "Failure")

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FRAME = re.compile(r'  File "(.*)", line (\d+)')
_OF_A_TRACEBACK = (
    "  ",
    "Traceback (most",
    "The above exception",
    "During handling of",
    "ray::",
    "RuntimeError: its thread",
)
_MOST_LINES, _LONGEST_LINE = 8, 400


@dataclass
class DataSet:
    key: str  # data.train_files or data.val_files
    rows: int
    sources: int
    sampled: int  # the rows whose prompts were rendered
    too_long: int  # of those
    with_trace: int  # of those
    fitting_traces: int  # of those: rows with a trace that a rollout would have room for
    media_bytes: float  # their mean size of images and videos, as a rollout stores them
    prompt_tokens: int = 0  # their mean


@dataclass
class RewardTrial:
    """What the user's reward gave on one row."""

    source: str
    wrong: float | None  # the score of a wrong answer. None if the agent loop scores its own rollouts
    wrong_counts_as_right: bool = False
    trace: float | None = None  # the best score of the row's traces, if it has any
    gold: float | None = None  # the best score of the gold in the usual forms, if it can be written out
    is_unreadable: bool = False  # this package's reward could not read the gold


@dataclass
class ExpertPlaces:
    """Of one job. In the async modes, its group may end after the last step."""

    counts: dict[str, int]  # by what became of them


@dataclass
class Failure:
    cause: str


def record(observation: DataSet | RewardTrial | Attempt | ExpertPlaces | Failure) -> None:
    with _file(Path(os.environ[FOLDER_VARIABLE]), type(observation)).open("a") as file:
        file.write(json.dumps(asdict(observation)) + "\n")


def read(folder: Path, kind: type[Observation]) -> list[Observation]:
    file = _file(folder, kind)
    return [kind(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []


def _file(folder: Path, kind: type) -> Path:
    return folder / f"{kind.__name__}.jsonl"


class RecordFailure(Callback):
    """In the miniature's `main_ppo`."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if job_return.status == JobStatus.FAILED:
            error = error_of(job_return)
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            record(Failure(cause.rpartition("The first cause: ")[2]))


def shortened(text: str) -> str:
    """Without tracebacks, but with the place of the first error's last frame."""
    lines, place, has_place = [], "", False
    for line in _COLOUR.sub("", text).splitlines():
        if frame := _FRAME.match(line):
            place = f" (at {frame[1]}:{frame[2]})"
        elif line.strip() and not line.startswith(_OF_A_TRACEBACK):
            lines.append(line[:_LONGEST_LINE] + ("" if has_place else place))
            has_place = bool(place)
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES // 2], *lines[-_MOST_LINES // 2 :]])
