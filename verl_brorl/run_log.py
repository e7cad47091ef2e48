"""The log that a run keeps of itself, in its folder, for `verl-brorl report`. docs/metrics.md gives the format.

The file is only ever appended to. Which records still count after a resume is decided on reading.
Every line names its version, as a run may be resumed under another release. New fields and new kinds of record do
not raise the version, so readers pass over them.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, StrictFloat, StrictInt, TypeAdapter, ValidationError

from verl_brorl.errors import UsageError
from verl_brorl.files.migrations import ids_by_prompt_hash, is_from_running_trainer, rename_problems
from verl_brorl.files.writing import append_lines
from verl_brorl.record.table import COUNTS, VISIT, problem_ids
from verl_brorl.text.cells import MAX_NESTING, TooDeep, check_nesting

__all__ = ["Gaps", "History", "ProblemCount", "Step", "read_history"]

FILE_NAME = "brorl_run.jsonl"
VERSION = 1

# Far above any run's figures. A log that passes one is damaged.
_MAX_LINE_BYTES = 256_000_000
_MAX_SAMPLES = 10**6
_MAX_TOKENS = 10**15
_MAX_STEP = _MAX_SECONDS = _MAX_ENTROPY = 10**9
_MAX_REWARD = 1e39  # above what float32 holds


def _int_if_whole(value: Any) -> Any:
    """Turns a float such as 16.0, as a count may be logged, into an int."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _valid_entropy(value: float | None) -> float | None:
    """Returns the entropy as a float, or None if it is missing, NaN or out of range."""
    return float(value) if value is not None and 0 <= value <= _MAX_ENTROPY else None


def _parse_visits(columns: dict[str, list[Any]] | None) -> np.ndarray | None:
    """Returns the `VISIT` array of a log line's columns, and refuses impossible counts."""
    if columns is None:
        return None
    visits = np.zeros(len(columns["problem"]), VISIT)
    visits["problem"] = np.frombuffer(bytes.fromhex("".join(columns["problem"])), ">u8").reshape(visits.shape)
    for name in columns.keys() & COUNTS:
        counts = np.array(columns[name]).reshape(visits.shape)
        if counts.dtype.kind != "i" or not ((counts >= 0) & (counts <= _MAX_SAMPLES)).all():
            raise ValueError(f"a visit's {name} is not a count")
        visits[name] = counts
    samples, right, later_samples, later_right = (visits[name] for name in COUNTS)
    if ((samples + later_samples == 0) | (right > samples) | (later_right > later_samples)).any():
        raise ValueError("a visit has no samples, or fewer than were right")
    return visits


# pydantic checks a line against these types when the log is read.
_Whole = BeforeValidator(_int_if_whole)
_StepNumber = Annotated[StrictInt, Field(ge=0, le=_MAX_STEP), _Whole]
_Samples = Annotated[StrictInt, Field(ge=0, le=_MAX_SAMPLES), _Whole]
_Count = Annotated[StrictInt, Field(ge=0, le=_MAX_TOKENS), _Whole]
_Share = Annotated[StrictFloat, Field(ge=0, le=1)]
_Reward = Annotated[StrictFloat, Field(ge=-_MAX_REWARD, le=_MAX_REWARD, allow_inf_nan=False)]
_Entropy = Annotated[float | None, PlainValidator(_valid_entropy)]


@dataclass(frozen=True, slots=True)
class ProblemCount:
    """One problem's samples and right answers in one validation. `problem` is an id that every run shares."""

    source: str
    problem: str
    samples: int
    correct: int

    def __post_init__(self) -> None:
        if not (0 <= self.correct <= self.samples and self.samples >= 1 and self.samples % 1 == self.correct % 1 == 0):
            raise ValueError(f"{self.correct} right answers among {self.samples} samples is impossible")


@dataclass(frozen=True, slots=True)
class Gaps:
    """Counts of a validation's samples that could not be scored."""

    missing: _Count = 0  # asked for, and never scored
    timeouts: _Count = 0  # the verifier's
    errors: _Count = 0  # the verifier's

    def __add__(self, other: "Gaps") -> "Gaps":
        return Gaps(self.missing + other.missing, self.timeouts + other.timeouts, self.errors + other.errors)

    def __bool__(self) -> bool:
        return bool(self.missing or self.timeouts or self.errors)


@dataclass(frozen=True, slots=True)
class Step:
    """One training step's own figures. `accuracy` is None where the step scored no rollout."""

    seconds: Annotated[StrictFloat, Field(ge=0, le=_MAX_SECONDS)]
    generated_tokens: _Count
    rollouts: Annotated[StrictInt, Field(ge=0, le=10**12), _Whole]
    accuracy: Annotated[_Share | None, BeforeValidator(lambda share: share if share == share else None)]  # NaN is None
    # Under growth, the most rollouts that a prompt has had in its visit.
    cap: Annotated[StrictFloat, Field(ge=0, le=_MAX_SAMPLES)] | None = None
    entropy: _Entropy = None  # verl's actor/entropy, which is on the scale of the recipe's loss
    token_entropy: _Entropy = None  # the mean over tokens
    trained_tokens: Mapping[str, _Count] | None = None  # by pass of training
    groups: Mapping[str, _Share] | None = None  # the shares that were all_wrong, mixed and all_right
    skipped: _Count = 0  # prompts that were passed over
    # A `VISIT` for each group, if the run has a record.
    visits: Annotated[np.ndarray | None, PlainValidator(_parse_visits)] = field(default=None, compare=False)
    reward: _Reward | None = None  # the mean score of the first rounds that the filter kept
    reward_parts: Mapping[str, _Reward] | None = None  # the mean of each number that the reward function returns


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
    method: dict[str, Any] = field(default_factory=dict)  # the `recipe` and chief settings of the latest launch
    earlier_visits: np.ndarray | None = field(default=None, compare=False)  # from which its record started
    # Of the validations, by step. Those of earlier releases have no entry.
    gaps: dict[int, dict[str, Gaps]] = field(default_factory=dict)  # by source
    sampling: dict[int, list[dict[str, float | None]]] = field(default_factory=dict)  # several, if launches differed
    problem_ids: dict[str, str] = field(default_factory=dict)  # by the hash under which earlier releases logged each


class RunLog:
    """Appends to the log in `folder`. `resumed_step` is 0 for a fresh run, and otherwise the checkpoint's step.

    `launch` is this launch's id, and `resumed_launch` that of the launch that saved the checkpoint.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        resumed_step: int,
        *,
        parent: Path | None = None,
        evaluated: str | None = None,
        val_only: bool = False,
        method: Mapping[str, Any] | None = None,
        visits: Mapping[str, list[Any]] | None = None,
        launch: str | None = None,
        resumed_launch: str | None = None,
    ) -> None:
        self._val_only_mark = {"val_only": True} if val_only else {}
        self._logged_hashes: set[tuple[str, str]] = set()
        self.path = Path(folder).absolute() / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        origin = {name: str(value) for name, value in (("parent", parent), ("evaluated", evaluated)) if value}
        optional = _without_nones(method=method, visits=visits, launch=launch, resumed_launch=resumed_launch)
        self._append("start", resumed_step=int(resumed_step), **origin, **optional)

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
        token_entropy: float | None = None,
        trained_tokens: Mapping[str, int] | None = None,
        groups: Mapping[str, float] | None = None,
        skipped: int | None = None,
        visits: Mapping[str, list[Any]] | None = None,
        reward: float | None = None,
        reward_parts: Mapping[str, float] | None = None,
    ) -> None:
        """Appends a training step's figures to the log.

        `accuracy` is the share of right answers among the first rounds' rollouts, before any filter. `visits` are as
        `visit_columns` gives them.
        """
        self._append(
            "step",
            step=int(step),
            seconds=float(seconds),
            generated_tokens=int(generated_tokens),
            rollouts=int(rollouts),
            accuracy=None if accuracy is None or math.isnan(accuracy) else float(accuracy),
            **_without_nones(cap=cap, entropy=_valid_entropy(entropy), token_entropy=_valid_entropy(token_entropy)),
            **_without_nones(reward=float(reward) if reward is not None and math.isfinite(reward) else None),
            **_without_nones(trained_tokens=trained_tokens, groups=groups, skipped=skipped),
            **_without_nones(visits=visits, reward_parts=reward_parts),
        )

    def record_validation(
        self,
        step: int,
        counts: Iterable[ProblemCount],
        *,
        sampling: Mapping[str, Any] | None = None,
        gaps: Mapping[str, Gaps] | None = None,
        prompt_hashes: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Appends a validation's counts to the log, adding up those with the same source and problem.

        `gaps` is by source. `sampling` has `temperature` (0 for greedy decoding), `top_p`, `top_k` (-1 for none) and
        `max_tokens`. `prompt_hashes` pairs each prompt's hash with its problem's id. A launch writes each pair once.
        """
        sources: dict[str, dict[str, list[int]]] = {}
        for count in counts:
            total = sources.setdefault(str(count.source), {}).setdefault(str(count.problem), [0, 0])
            total[0] += int(count.samples)
            total[1] += int(count.correct)
        gap_counts = None if gaps is None else {str(source): asdict(each) for source, each in gaps.items() if each}
        new_hashes = sorted(set(prompt_hashes) - self._logged_hashes)
        self._logged_hashes.update(new_hashes)
        optional = _without_nones(sampling=sampling, gaps=gap_counts, prompt_hashes=new_hashes or None)
        self._append("validation", step=int(step), counts=sources, **optional)

    def _append(self, kind: str, **fields: Any) -> None:
        """Writes one JSON line of this kind, with the format's version and the time."""
        record = {"version": VERSION, "kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        record |= self._val_only_mark
        line = json.dumps(record, separators=(",", ":"), allow_nan=False, default=_to_json_type).encode() + b"\n"
        append_lines(self.path, line)


def visit_columns(visits: np.ndarray) -> dict[str, list[Any]]:
    """Returns a `VISIT` array as lists by field, for a line of the log. A column of zeros is left out."""
    return {"problem": problem_ids(visits)} | {name: visits[name].tolist() for name in COUNTS if visits[name].any()}


def _without_nones(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _to_json_type(value: Any) -> Any:
    """Converts a mapping or a numpy number to a type that `json.dumps` writes."""
    return dict(value) if isinstance(value, Mapping) else value.item()


_COUNTS_BY_SOURCE = TypeAdapter(dict[str, dict[str, tuple[_Samples, _Samples]]])
_cached_problem_count = lru_cache(maxsize=1 << 16)(ProblemCount)  # Validations repeat one another's counts.


def _parse_counts(counts: Any) -> list[ProblemCount]:
    """Flattens a validation line's `{source: {problem: [samples, correct]}}` into a list."""
    return [
        _cached_problem_count(source, problem, samples, correct)
        for source, problems in _COUNTS_BY_SOURCE.validate_python(counts).items()
        for problem, (samples, correct) in problems.items()
    ]


def _parse_sampling(sampling: dict[str, Any]) -> dict[str, float | None]:
    """Returns a validation line's four sampling settings, each a finite number or None."""
    settings = {name: sampling.get(name) for name in ("temperature", "top_p", "top_k", "max_tokens")}
    if not all(value is None or abs(value) <= _MAX_TOKENS for value in settings.values()):
        raise ValueError("a sampling setting is not finite")
    return settings


@dataclass(frozen=True, slots=True)
class _Validation:
    step: _StepNumber
    counts: Annotated[list[ProblemCount], PlainValidator(_parse_counts)]
    gaps: dict[str, Gaps] | None = None
    sampling: Annotated[dict[str, float | None], PlainValidator(_parse_sampling)] | None = None


_STEP, _VALIDATION, _STEP_NUMBERS = TypeAdapter(Step), TypeAdapter(_Validation), TypeAdapter(dict[str, _StepNumber])


@dataclass
class _RunAttempt:
    """One launch of a run. It holds only its own records, so that a resume copies nothing."""

    resumed_step: int = 0
    parent: "_RunAttempt | None" = None
    reached: int = 0  # its furthest step
    steps: dict[int, Step] = field(default_factory=dict)
    validations: list[_Validation] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    earlier_visits: np.ndarray | None = None
    extra_validations: list[_Validation] = field(default_factory=list)  # of later launches that trained nothing
    launch: str = ""
    resumed_launch: str = ""


@dataclass
class _Attempts:
    """The launches that a log has shown so far, and those of them that may still be writing."""

    started: list[_RunAttempt] = field(default_factory=list)
    latest: dict[bool, _RunAttempt] = field(default_factory=dict)  # by whether its launch was `val_only`
    trainer: _RunAttempt | None = None  # the latest to log a step
    problems_of_hash: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def start(self, attempt: _RunAttempt, val_only: bool) -> None:
        """Adds a launch, and makes it the latest of its kind: training or `val_only`."""
        self.started.append(attempt)
        self.latest[val_only] = attempt

    def find_writer(self, step: int, val_only: bool) -> _RunAttempt:
        """Returns the launch that wrote a record of this step. A `val_only` launch may run beside a trainer."""
        if not self.started:
            self.start(_RunAttempt(), val_only=False)
        latest = self.latest.get(val_only, self.started[-1])
        if val_only or latest.steps or not self.trainer:
            return latest
        return self.trainer if is_from_running_trainer(step, latest.resumed_step, self.trainer.reached) else latest


def read_history(run: str | os.PathLike[str]) -> History:
    """Returns the steps and validations in a run's folder, or in the log file itself. The run may still be going."""
    path = Path(run) / FILE_NAME if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise UsageError(
            f"there is no run log at {path}: give the trainer.default_local_dir of a run with +method or +recipe. "
            "For a report on a stock run, give its trainer.rollout_data_dir or trainer.validation_data_dir"
        )
    attempts, torn_lines, records = _Attempts(), [], 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), start=1):
            try:
                records += _add_record(_parse_line(line), attempts)
            except (json.JSONDecodeError, UnicodeDecodeError):
                if not attempts.started and not line.startswith(b"{"):
                    break  # Some other file, perhaps a checkpoint of many gigabytes.
                torn_lines.append(number)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise UsageError(f"{path}, line {number}: {_describe_damage(error)}") from error
    if not attempts.started:
        raise UsageError(f"{path} is not a run log: give a run's folder, or the {FILE_NAME} in it")
    history = _build_history(_link_resumes(attempts.started), records, ids_by_prompt_hash(attempts.problems_of_hash))
    history.torn_lines = torn_lines
    return history


def _describe_damage(error: Exception) -> str:
    """Returns the words that tell a user why a line of the log was refused."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}. Correct or remove the line"
    return str(error) if isinstance(error, UsageError) else f"not a run log's record ({error!r:.200})"


def _parse_line(line: bytes) -> dict[str, Any]:
    """Decodes one JSON line of the log, and refuses one that is too long or too deeply nested."""
    if len(line) == _MAX_LINE_BYTES:
        raise UsageError(f"longer than the limit of {_MAX_LINE_BYTES:,} bytes")
    try:
        record = json.loads(line)
    except RecursionError as error:
        raise TooDeep("the record") from error
    if line.count(b"[") + line.count(b"{") > MAX_NESTING:  # which spares the steps a walk
        check_nesting(record, "the record")
    return record


def _add_record(record: dict[str, Any], attempts: _Attempts) -> bool:
    """Adds a record to the launch that wrote it, or starts a launch. Returns whether it is a step or a validation."""
    if record["version"] > VERSION:
        raise UsageError(f"format version {record['version']} is newer than {VERSION}: upgrade verl-brorl to read it")
    kind, val_only = record["kind"], bool(record.get("val_only"))
    if kind == "start":
        resumed_step = _read_step_number(record, "resumed_step")
        origin = {name: str(record[name]) for name in ("parent", "evaluated") if record.get(name)}
        attempt = _RunAttempt(resumed_step, reached=resumed_step, origin=origin, method=dict(record.get("method", {})))
        attempt.earlier_visits = _parse_visits(record.get("visits"))
        attempt.launch, attempt.resumed_launch = (str(record.get(name, "")) for name in ("launch", "resumed_launch"))
        attempts.start(attempt, val_only)
    if kind not in ("step", "validation"):
        return False
    step = _read_step_number(record, "step")
    attempt = attempts.find_writer(step, val_only)
    if kind == "step":
        attempt.steps[step] = _STEP.validate_python(record)
        attempt.reached, attempts.trainer = max(attempt.reached, step), attempt
    else:
        attempt.validations.append(_VALIDATION.validate_python(record))
        for prompt_hash, problem in record.get("prompt_hashes", ()):
            attempts.problems_of_hash[str(prompt_hash)].add(str(problem))
    return True


def _read_step_number(record: dict[str, Any], key: str) -> int:
    """Returns `record[key]`, after checking that it can be the number of a step."""
    return _STEP_NUMBERS.validate_python({key: record[key]})[key]


def _link_resumes(attempts: list[_RunAttempt]) -> _RunAttempt:
    """Links each launch to the one whose checkpoint it resumed, and returns the last launch that trained.

    A launch that trained nothing supersedes nothing: its validations go to the launch that it resumed.
    """
    trained: list[_RunAttempt] = []
    first = attempts[0]
    early = _RunAttempt(first.resumed_step, origin=first.origin, method=first.method)  # all before any that trained
    by_launch: dict[str, _RunAttempt] = {}
    resumed = {attempt.resumed_launch for attempt in attempts} - {""}
    furthest = 0
    for attempt in attempts:
        number = len(trained) - 1
        parent = by_launch.get(attempt.resumed_launch)
        is_foreign = bool(parent is None and trained and attempt.origin)  # its checkpoint is another run's
        if parent is None:
            # The checkpoint is that of the latest attempt to get so far. It is saved just before its step is logged.
            needed = attempt.resumed_step - 1
            numbers = reversed(range(len(trained))) if furthest >= needed else ()
            number = next((number for number in numbers if trained[number].reached >= needed), number)
            parent = trained[number] if trained else early
        if attempt.steps or attempt.launch in resumed:  # a kill may have come between its first save and its first line
            attempt.parent = parent if attempt.resumed_step and not (is_foreign and attempt.launch) else None
            # Attempts that stopped before that step are dropped: the new one is both later and further on.
            trained[number + 1 :] = [attempt]
            furthest = max(furthest, attempt.reached)
            if attempt.launch:
                by_launch[attempt.launch] = attempt
        elif not is_foreign:
            parent.extra_validations += attempt.validations
    return trained[-1] if trained else early


def _build_history(latest: _RunAttempt, records: int, ids: dict[str, str]) -> History:
    """Returns the history of a launch's records, and of its ancestors' up to the checkpoints that it descends from."""
    lineage: list[tuple[_RunAttempt, float]] = [(latest, math.inf)]
    while parent := lineage[-1][0].parent:
        child, last_step = lineage[-1]
        lineage.append((parent, min(last_step, child.resumed_step)))
    first = next((attempt for attempt, _ in reversed(lineage) if attempt.steps), latest)
    origin = first.origin or lineage[-1][0].origin
    history = History(parent=origin.get("parent"), evaluated=origin.get("evaluated"), problem_ids=ids)
    history.method = latest.method
    history.earlier_visits = next((v for each, _ in lineage if (v := each.earlier_visits) is not None), None)
    by_step: dict[int, list[_Validation]] = defaultdict(list)
    # Those of a launch that trained come later, and so win.
    parts = [(attempt.extra_validations, last_step) for attempt, last_step in reversed(lineage)]
    parts += [(attempt.validations, last_step) for attempt, last_step in reversed(lineage)]
    for validations, last_step in parts:
        for validation in validations:
            if validation.step <= last_step:
                by_step[validation.step].append(replace(validation, counts=rename_problems(validation.counts, ids)))
    for attempt, last_step in reversed(lineage):
        history.steps |= {step: figures for step, figures in attempt.steps.items() if step <= last_step}
        if 0 < attempt.resumed_step < last_step:
            history.resumed_at.append(attempt.resumed_step)
    in_use = sum(_merge_validations(history, step, by_step[step]) for step in sorted(by_step))
    history.superseded_records = records - len(history.steps) - in_use
    return history


def _merge_validations(history: History, step: int, records: Sequence[_Validation]) -> int:
    """Merges one step's validation records into `history`, and returns how many of them are in use.

    Where several have the same problem, the last counts.
    """
    counts, gaps = records[0].counts, records[0].gaps or {}
    if len(records) > 1:
        latest = {(one.source, one.problem): (one, place) for place, each in enumerate(records) for one in each.counts}
        counts, gaps = [count for count, _ in latest.values()], {}
        in_use = {(count.source, place) for count, place in latest.values()}
        scored = {source for source, _ in in_use}
        unscored = {name: place for place, each in enumerate(records) for name in each.gaps or {} if name not in scored}
        in_use |= set(unscored.items())
        for source, place in sorted(in_use):
            gaps[source] = gaps.get(source, Gaps()) + (records[place].gaps or {}).get(source, Gaps())
        records = [records[place] for place in sorted({place for _, place in in_use})] or records[-1:]
    history.validations[step] = counts
    if any(record.gaps is not None for record in records):
        history.gaps[step] = {source: each for source, each in gaps.items() if each}
    if settings := {str(record.sampling): record.sampling for record in records if record.sampling}:
        history.sampling[step] = list(settings.values())
    return len(records)
