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
from verl_brorl.config.preflight import original_error
from verl_brorl.errors import UsageError

FOLDER_VARIABLE = "BRORL_REHEARSAL_FOLDER"
Observation = TypeVar("Observation", "DataSet", "RewardTrial", Attempt, "ExpertPlaces", "Failure")

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FRAME = re.compile(r'  File "(.*)", line (\d+)')
_TRACEBACK_PREFIXES = (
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
    """What became of one job's expert traces. In the async modes, its group may end after the last step."""

    counts: dict[str, int]  # by what became of them


@dataclass
class Failure:
    cause: str


def record(observation: DataSet | RewardTrial | Attempt | ExpertPlaces | Failure) -> None:
    """Appends an observation to the JSON Lines file for its kind, in the rehearsal's folder."""
    with _observation_file(Path(os.environ[FOLDER_VARIABLE]), type(observation)).open("a") as file:
        file.write(json.dumps(asdict(observation)) + "\n")


def read(folder: Path, kind: type[Observation]) -> list[Observation]:
    """Returns the recorded observations of one kind."""
    file = _observation_file(folder, kind)
    return [kind(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []


def _observation_file(folder: Path, kind: type) -> Path:
    return folder / f"{kind.__name__}.jsonl"


class RecordFailure(Callback):
    """The Hydra callback that records why the miniature's `main_ppo` failed."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """Records the cause of a failed job as an observation."""
        if job_return.status == JobStatus.FAILED:
            error = original_error(job_return)
            cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
            record(Failure(cause.rpartition("The first cause: ")[2]))


def shorten_error(text: str) -> str:
    """Returns a few lines of an error's text: no tracebacks, but the file and line where the first was raised."""
    lines, place, has_place = [], "", False
    for line in _COLOUR.sub("", text).splitlines():
        if frame := _FRAME.match(line):
            place = f" (at {frame[1]}:{frame[2]})"
        elif line.strip() and not line.startswith(_TRACEBACK_PREFIXES):
            lines.append(line[:_LONGEST_LINE] + ("" if has_place else place))
            has_place = bool(place)
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES // 2], *lines[-_MOST_LINES // 2 :]])
