"""The record that a run keeps of itself, in its folder, for `verl-brorl report`. docs/reports.md gives the format.

The file is only ever appended to. Which records still count after a resume is decided on reading.
Every line names its version, as a run may be resumed under another release. New fields and new kinds of record do
not raise the version, so readers pass over them.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.nesting import TooDeep, check_nesting

__all__ = ["Gaps", "History", "ProblemCount", "Step", "read_history"]

FILE_NAME = "brorl_run.jsonl"
VERSION = 1

# Far above any run's figures. A log that passes one is damaged.
_MAX_LINE_BYTES = 256_000_000
_MAX_COUNTS = {"step": 10**9, "resumed_step": 10**9, "rollouts": 10**12, "generated_tokens": 10**15, "samples": 10**6}
_MAX_SECONDS = _MAX_ENTROPY = 10**9


@dataclass(frozen=True, slots=True)
class ProblemCount:
    """How one problem fared in one validation. `problem` is an id that is the same in every run."""

    source: str
    problem: str
    samples: int
    correct: int

    def __post_init__(self) -> None:
        if not (0 <= self.correct <= self.samples and self.samples >= 1 and self.samples % 1 == self.correct % 1 == 0):
            raise ValueError(f"{self.correct} right answers among {self.samples} samples is impossible")


@dataclass(frozen=True, slots=True)
class Gaps:
    """Samples of a validation that have no sound verdict."""

    missing: int = 0  # asked for, and never scored
    timeouts: int = 0  # the verifier's
    errors: int = 0  # the verifier's

    def __add__(self, other: "Gaps") -> "Gaps":
        return Gaps(self.missing + other.missing, self.timeouts + other.timeouts, self.errors + other.errors)

    def __bool__(self) -> bool:
        return bool(self.missing or self.timeouts or self.errors)


@dataclass(frozen=True, slots=True)
class Step:
    """One training step's own figures. `accuracy` is None where the step scored no rollout."""

    seconds: float
    generated_tokens: int
    rollouts: int
    accuracy: float | None
    cap: float | None = None  # the size up to which groups could grow, if they could
    entropy: float | None = None


@dataclass
class History:
    """The steps and validations that led to a run's latest model, by step, and what the reader left out."""

    steps: dict[int, Step] = field(default_factory=dict)
    validations: dict[int, list[ProblemCount]] = field(default_factory=dict)
    resumed_at: list[int] = field(default_factory=list)
    superseded_records: int = 0
    torn_lines: list[int] = field(default_factory=list)
    parent: str | None = None  # the folder of another run, from whose checkpoint this one started
    evaluated: str | None = None  # the model, if this is the log of an evaluation and not of training


def problem_id(messages: Iterable[Any]) -> str:
    """Equal for equal prompts, in every run and evaluation."""
    text = json.dumps(list(messages), sort_keys=True, default=_content_of)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _content_of(value: Any) -> str:
    """Images, arrays and bytes by their content, since their `str` may hold an address."""
    data = value.tobytes() if hasattr(value, "tobytes") else value if isinstance(value, bytes) else str(value).encode()
    return hashlib.sha256(data).hexdigest()


class RunLog:
    """Appends to the log in `folder`. `resumed_step` is 0 for a fresh run, and otherwise the checkpoint's step."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        resumed_step: int,
        *,
        parent: Path | None = None,
        evaluated: str | None = None,
        val_only: bool = False,
    ) -> None:
        self._mark = {"val_only": True} if val_only else {}
        self.path = Path(folder).absolute() / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        origin = {name: str(value) for name, value in (("parent", parent), ("evaluated", evaluated)) if value}
        self._append("start", resumed_step=int(resumed_step), **origin)

    def record_step(
        self,
        step: int,
        *,
        seconds: float,
        generated_tokens: int,
        rollouts: int,
        accuracy: float | None,
        cap: float | None = None,
        entropy: float | None = None,
    ) -> None:
        """`accuracy` is the share of right answers among the first rounds' rollouts, before any filter."""
        figures = asdict(_step(seconds, generated_tokens, rollouts, accuracy, cap, entropy))
        figures = {name: value for name, value in figures.items() if value is not None or name == "accuracy"}
        self._append("step", step=int(step), **figures)

    def record_validation(
        self,
        step: int,
        counts: Iterable[ProblemCount],
        *,
        sampling: Mapping[str, Any] | None = None,
        gaps: Mapping[str, Gaps] | None = None,
    ) -> None:
        """Counts with the same source and problem are added up. `gaps` is by source.

        `sampling` has `temperature` (0 for greedy decoding), `top_p`, `top_k` (-1 for none) and `max_tokens`.
        """
        sources: dict[str, dict[str, list[int]]] = {}
        for count in counts:
            total = sources.setdefault(str(count.source), {}).setdefault(str(count.problem), [0, 0])
            total[0] += int(count.samples)
            total[1] += int(count.correct)
        known: dict[str, Any] = {} if sampling is None else {"sampling": dict(sampling)}
        if gaps is not None:
            known["gaps"] = {
                str(source): {name: int(count) for name, count in asdict(each).items()}
                for source, each in gaps.items()
                if each
            }
        self._append("validation", step=int(step), counts=sources, **known)

    def _append(self, kind: str, **fields: Any) -> None:
        record = {"version": VERSION, "kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        record |= self._mark
        line = json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        with self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            ends_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" + line if ends_torn else line)


@dataclass
class _RunAttempt:
    """One start of a run. It holds only its own records, so that a resume copies nothing."""

    resumed_step: int = 0
    parent: "_RunAttempt | None" = None
    reached: int = 0
    val_only: bool = False
    steps: dict[int, Step] = field(default_factory=dict)
    validations: list[tuple[int, list[ProblemCount]]] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    fillers: list[tuple[int, list[ProblemCount]]] = field(default_factory=list)  # of launches that trained nothing


def read_history(run: str | os.PathLike[str]) -> History:
    """Reads a run's folder, or the log file itself. The run may still be going."""
    path = Path(run) / FILE_NAME if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise UsageError(f"there is no run log at {path}: give the trainer.default_local_dir of a run with a +recipe")
    attempts: list[_RunAttempt] = []
    torn_lines, records = [], 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), start=1):
            try:
                records += _apply(_parse(line), attempts)
            except (json.JSONDecodeError, UnicodeDecodeError):
                if not attempts and not line.startswith(b"{"):
                    break  # Some other file, perhaps a checkpoint of many gigabytes.
                torn_lines.append(number)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = error if isinstance(error, UsageError) else f"not a run log's record ({error!r:.200})"
                raise UsageError(f"{path}, line {number}: {cause}") from error
    if not attempts:
        raise UsageError(f"{path} is not a run log: give a run's folder, or the {FILE_NAME} in it")
    history = _history(_latest_to_train(attempts), records)
    history.torn_lines = torn_lines
    return history


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) == _MAX_LINE_BYTES:
        raise UsageError(f"longer than the limit of {_MAX_LINE_BYTES:,} bytes")
    try:
        record = json.loads(line)
    except RecursionError as error:
        raise TooDeep("the record") from error
    check_nesting(record, "the record")
    return record


def _apply(record: dict[str, Any], attempts: list[_RunAttempt]) -> bool:
    """Adds a record to the latest attempt, or begins another. Says whether it was a step or a validation."""
    if record["version"] > VERSION:
        raise UsageError(f"format version {record['version']} is newer than {VERSION}: upgrade verl-brorl to read it")
    kind = record["kind"]
    if kind == "start":
        resumed_step = _count("resumed_step", record["resumed_step"])
        attempts.append(_RunAttempt(resumed_step, reached=resumed_step, val_only=bool(record.get("val_only"))))
        attempts[-1].origin = {name: str(record[name]) for name in ("parent", "evaluated") if record.get(name)}
    if kind not in ("step", "validation"):
        return False
    if not attempts:
        attempts.append(_RunAttempt())
    step = _count("step", record["step"])
    attempt = _writer_of(attempts, step, bool(record.get("val_only")))
    if kind == "step":
        seconds = _within("seconds", record["seconds"], _MAX_SECONDS)
        tokens, rollouts = (_count(name, record[name]) for name in ("generated_tokens", "rollouts"))
        accuracy = record["accuracy"]
        known = accuracy is not None and accuracy == accuracy  # not NaN
        cap = _within("cap", record["cap"], _MAX_COUNTS["samples"]) if record.get("cap") is not None else None
        accuracy = _within("accuracy", accuracy, 1) if known else None
        attempt.steps[step] = _step(seconds, tokens, rollouts, accuracy, cap, record.get("entropy"))
        attempt.reached = max(attempt.reached, step)
    else:
        counts = [
            ProblemCount(source, problem, _count("samples", samples), correct)
            for source, problems in record["counts"].items()
            for problem, (samples, correct) in problems.items()
        ]
        attempt.validations.append((step, counts))
    return True


def _writer_of(attempts: list[_RunAttempt], step: int, val_only: bool) -> _RunAttempt:
    """The latest attempt of the record's kind, since a `val_only` launch may start beside a trainer."""
    latest = next((each for each in reversed(attempts) if each.val_only == val_only), attempts[-1])
    # Earlier releases did not mark such a launch, but a step that cannot be its first gives it away.
    if not (val_only or latest.steps or step - latest.resumed_step in (0, 1)):
        trainer = next((each for each in reversed(attempts) if each.steps), None)
        if trainer and step - trainer.reached in (0, 1):
            return trainer
    return latest


def _within(name: str, value: Any, limit: int) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= limit):
        raise UsageError(f"{name} must lie between 0 and {limit:,}, not {value!r:.40}. Correct or remove the line")
    return value


def _count(name: str, value: Any) -> int:
    if _within(name, value, _MAX_COUNTS[name]) % 1:
        raise UsageError(f"{name} must be a whole number, not {value}. Correct or remove the line")
    return int(value)


def _latest_to_train(attempts: list[_RunAttempt]) -> _RunAttempt:
    """Links each attempt to the one whose checkpoint it resumed. One that trained nothing supersedes nothing."""
    trained: list[_RunAttempt] = []
    early = _RunAttempt(attempts[0].resumed_step, origin=attempts[0].origin)  # all before the first that trained
    for attempt in attempts:
        # The checkpoint is that of the latest attempt to get so far. It is saved just before its step is logged.
        candidates = (
            number for number in reversed(range(len(trained))) if trained[number].reached >= attempt.resumed_step - 1
        )
        number = next(candidates, len(trained) - 1)
        parent = trained[number] if trained else early
        if attempt.steps:
            attempt.parent = parent if attempt.resumed_step else None
            # Attempts that stopped before that step are dropped: the new one is both later and further on.
            trained[number + 1 :] = [attempt]
        elif not (trained and attempt.origin):  # or else it has validated another run's checkpoint
            parent.fillers += attempt.validations
    return trained[-1] if trained else early


def _history(latest: _RunAttempt, records: int) -> History:
    """The attempt's records, and those of its ancestors up to the checkpoints that it descends from."""
    lineage: list[tuple[_RunAttempt, float]] = [(latest, math.inf)]
    while parent := lineage[-1][0].parent:
        child, last_step = lineage[-1]
        lineage.append((parent, min(last_step, child.resumed_step)))
    first = next((attempt for attempt, _ in reversed(lineage) if attempt.steps), latest)
    origin = first.origin or lineage[-1][0].origin
    history = History(parent=origin.get("parent"), evaluated=origin.get("evaluated"))
    # Validations at one step add up. Of a problem that several have, the latest of a launch that trained counts.
    found: dict[int, dict[tuple[str, str], tuple[ProblemCount, int]]] = {}
    for part in ("fillers", "validations"):
        for attempt, last_step in reversed(lineage):
            for step, counts in getattr(attempt, part):
                if step <= last_step:
                    found.setdefault(step, {}).update({(one.source, one.problem): (one, id(counts)) for one in counts})
    for attempt, last_step in reversed(lineage):
        history.steps |= {step: figures for step, figures in attempt.steps.items() if step <= last_step}
        if 0 < attempt.resumed_step < last_step:
            history.resumed_at.append(attempt.resumed_step)
    history.validations = {step: [count for count, _ in problems.values()] for step, problems in sorted(found.items())}
    in_use = sum(len({record for _, record in problems.values()}) or 1 for problems in found.values())
    history.superseded_records = records - len(history.steps) - in_use
    return history


def _step(
    seconds: float,
    generated_tokens: int,
    rollouts: int,
    accuracy: float | None,
    cap: float | None,
    entropy: float | None,
) -> Step:
    known_accuracy = None if accuracy is None or math.isnan(accuracy) else float(accuracy)
    known_entropy = float(entropy) if entropy is not None and 0 <= entropy <= _MAX_ENTROPY else None
    return Step(float(seconds), int(generated_tokens), int(rollouts), known_accuracy, cap, known_entropy)
