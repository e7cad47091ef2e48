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
from typing import Any

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.files.migrations import under_problem_ids
from verl_brorl.files.writing import append_lines
from verl_brorl.record.table import COUNTS, VISIT, problem_ids
from verl_brorl.text.cells import MAX_NESTING, TooDeep, check_nesting

__all__ = ["Gaps", "History", "ProblemCount", "Step", "read_history"]

FILE_NAME = "brorl_run.jsonl"
VERSION = 1

# Far above any run's figures. A log that passes one is damaged.
_MAX_LINE_BYTES = 256_000_000
_MAX_COUNTS = {"step": 10**9, "resumed_step": 10**9, "rollouts": 10**12, "generated_tokens": 10**15, "samples": 10**6}
_MAX_COUNTS |= dict.fromkeys(("trained_tokens", "gaps", "skipped"), 10**15)
_MAX_SECONDS = _MAX_ENTROPY = 10**9
_MAX_REWARD = 1e39  # above what float32 holds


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
    cap: float | None = None  # under growth, the most rollouts that a prompt has had in its visit
    entropy: float | None = None  # verl's actor/entropy, which is on the scale of the recipe's loss
    token_entropy: float | None = None  # the mean over tokens
    trained_tokens: Mapping[str, int] | None = None  # by pass of training
    groups: Mapping[str, float] | None = None  # the shares that were all_wrong, mixed and all_right
    skipped: int = 0  # prompts that were passed over
    visits: np.ndarray | None = field(default=None, compare=False)  # a `VISIT` for each group, if the run has a record
    reward: float | None = None  # the mean score of the first rounds that the filter kept
    reward_parts: Mapping[str, float] | None = None  # the mean of each number that the reward function returns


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
        self._mark = {"val_only": True} if val_only else {}
        self._noted_hashes: set[tuple[str, str]] = set()
        self.path = Path(folder).absolute() / FILE_NAME
        self.path.parent.mkdir(parents=True, exist_ok=True)
        origin = {name: str(value) for name, value in (("parent", parent), ("evaluated", evaluated)) if value}
        optional = _known(method=method, visits=visits, launch=launch, resumed_launch=resumed_launch)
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
        """`accuracy` is the share of right answers among the first rounds' rollouts, before any filter.

        `visits` are as `visit_columns` gives them.
        """
        optional = {"cap": cap, "entropy": _entropy(entropy), "token_entropy": _entropy(token_entropy)}
        optional["reward"] = float(reward) if reward is not None and math.isfinite(reward) else None
        self._append(
            "step",
            step=int(step),
            seconds=float(seconds),
            generated_tokens=int(generated_tokens),
            rollouts=int(rollouts),
            accuracy=None if accuracy is None or math.isnan(accuracy) else float(accuracy),
            **_known(**optional, trained_tokens=trained_tokens, groups=groups, skipped=skipped, visits=visits),
            **_known(reward_parts=reward_parts),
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
        """Counts with the same source and problem are added up. `gaps` is by source.

        `sampling` has `temperature` (0 for greedy decoding), `top_p`, `top_k` (-1 for none) and `max_tokens`.
        `prompt_hashes` pairs each prompt's hash with its problem's id. A launch writes each pair once.
        """
        sources: dict[str, dict[str, list[int]]] = {}
        for count in counts:
            total = sources.setdefault(str(count.source), {}).setdefault(str(count.problem), [0, 0])
            total[0] += int(count.samples)
            total[1] += int(count.correct)
        noted = None if gaps is None else {str(source): asdict(each) for source, each in gaps.items() if each}
        new_hashes = sorted(set(prompt_hashes) - self._noted_hashes)
        self._noted_hashes.update(new_hashes)
        optional = _known(sampling=sampling, gaps=noted, prompt_hashes=new_hashes or None)
        self._append("validation", step=int(step), counts=sources, **optional)

    def _append(self, kind: str, **fields: Any) -> None:
        record = {"version": VERSION, "kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields}
        record |= self._mark
        line = json.dumps(record, separators=(",", ":"), allow_nan=False, default=_plain).encode() + b"\n"
        append_lines(self.path, line)


def visit_columns(visits: np.ndarray) -> dict[str, list[Any]]:
    """As the log has them. A column of zeros is left out."""
    return {"problem": problem_ids(visits)} | {name: visits[name].tolist() for name in COUNTS if visits[name].any()}


def _known(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    """For JSON, from any mapping or from a number of numpy's."""
    return dict(value) if isinstance(value, Mapping) else value.item()


def _entropy(value: float | None) -> float | None:
    return float(value) if value is not None and 0 <= value <= _MAX_ENTROPY else None


@dataclass(frozen=True, slots=True)
class _Validation:
    step: int
    counts: list[ProblemCount]
    gaps: dict[str, Gaps] | None
    sampling: dict[str, float | None] | None


@dataclass
class _RunAttempt:
    """One start of a run. It holds only its own records, so that a resume copies nothing."""

    resumed_step: int = 0
    parent: "_RunAttempt | None" = None
    reached: int = 0
    steps: dict[int, Step] = field(default_factory=dict)
    validations: list[_Validation] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    earlier_visits: np.ndarray | None = None
    fillers: list[_Validation] = field(default_factory=list)  # of launches that trained nothing
    launch: str = ""
    resumed_launch: str = ""


@dataclass
class _Attempts:
    """A log's attempts so far, and those of them that may still be writing."""

    started: list[_RunAttempt] = field(default_factory=list)
    latest: dict[bool, _RunAttempt] = field(default_factory=dict)  # by whether its launch was `val_only`
    trainer: _RunAttempt | None = None  # the latest to log a step
    problems_of_hash: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def start(self, attempt: _RunAttempt, val_only: bool) -> None:
        self.started.append(attempt)
        self.latest[val_only] = attempt

    def writer_of(self, step: int, val_only: bool) -> _RunAttempt:
        """The latest attempt of the record's kind, since a `val_only` launch may start beside a trainer."""
        if not self.started:
            self.start(_RunAttempt(), val_only=False)
        latest = self.latest.get(val_only, self.started[-1])
        # Earlier releases did not mark such a launch, but a step that cannot be its first gives it away.
        is_its_own = val_only or latest.steps or step - latest.resumed_step in (0, 1)
        return self.trainer if not is_its_own and self.trainer and step - self.trainer.reached in (0, 1) else latest


def read_history(run: str | os.PathLike[str]) -> History:
    """Reads a run's folder, or the log file itself. The run may still be going."""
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
                records += _apply(_parse(line), attempts)
            except (json.JSONDecodeError, UnicodeDecodeError):
                if not attempts.started and not line.startswith(b"{"):
                    break  # Some other file, perhaps a checkpoint of many gigabytes.
                torn_lines.append(number)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = error if isinstance(error, UsageError) else f"not a run log's record ({error!r:.200})"
                raise UsageError(f"{path}, line {number}: {cause}") from error
    if not attempts.started:
        raise UsageError(f"{path} is not a run log: give a run's folder, or the {FILE_NAME} in it")
    # A hash that several problems share, as those that differ only in their tools do, stands for none of them.
    ids = {name: min(problems) for name, problems in attempts.problems_of_hash.items() if len(problems) == 1}
    history = _history(_latest_to_train(attempts.started), records, ids)
    history.torn_lines = torn_lines
    return history


def _parse(line: bytes) -> dict[str, Any]:
    if len(line) == _MAX_LINE_BYTES:
        raise UsageError(f"longer than the limit of {_MAX_LINE_BYTES:,} bytes")
    try:
        record = json.loads(line)
    except RecursionError as error:
        raise TooDeep("the record") from error
    if line.count(b"[") + line.count(b"{") > MAX_NESTING:  # which spares the steps a walk
        check_nesting(record, "the record")
    return record


def _apply(record: dict[str, Any], attempts: _Attempts) -> bool:
    """Adds a record to the latest attempt, or begins another. Says whether it was a step or a validation."""
    if record["version"] > VERSION:
        raise UsageError(f"format version {record['version']} is newer than {VERSION}: upgrade verl-brorl to read it")
    kind, val_only = record["kind"], bool(record.get("val_only"))
    if kind == "start":
        resumed_step = _count("resumed_step", record["resumed_step"])
        origin = {name: str(record[name]) for name in ("parent", "evaluated") if record.get(name)}
        attempt = _RunAttempt(resumed_step, reached=resumed_step, origin=origin, method=dict(record.get("method", {})))
        attempt.earlier_visits = _visits(record.get("visits"))
        attempt.launch, attempt.resumed_launch = (str(record.get(name, "")) for name in ("launch", "resumed_launch"))
        attempts.start(attempt, val_only)
    if kind not in ("step", "validation"):
        return False
    step = _count("step", record["step"])
    attempt = attempts.writer_of(step, val_only)
    if kind == "step":
        attempt.steps[step], attempt.reached, attempts.trainer = _step(record), max(attempt.reached, step), attempt
    else:
        attempt.validations.append(_validation(step, record))
        for prompt_hash, problem in record.get("prompt_hashes", ()):
            attempts.problems_of_hash[str(prompt_hash)].add(str(problem))
    return True


def _step(record: dict[str, Any]) -> Step:
    accuracy, cap, passes, groups = record["accuracy"], *map(record.get, ("cap", "trained_tokens", "groups"))
    reward, parts = record.get("reward"), record.get("reward_parts")
    return Step(
        float(_within("seconds", record["seconds"], _MAX_SECONDS)),
        _count("generated_tokens", record["generated_tokens"]),
        _count("rollouts", record["rollouts"]),
        None if accuracy is None or accuracy != accuracy else float(_within("accuracy", accuracy, 1)),  # or NaN
        None if cap is None else _within("cap", cap, _MAX_COUNTS["samples"]),
        _entropy(record.get("entropy")),
        _entropy(record.get("token_entropy")),
        None if passes is None else {name: _count("trained_tokens", tokens) for name, tokens in passes.items()},
        None if groups is None else {name: _within("groups", share, 1) for name, share in groups.items()},
        _count("skipped", record.get("skipped", 0)),
        _visits(record.get("visits")),
        None if reward is None else _reward(reward),
        None if parts is None else {name: _reward(mean) for name, mean in parts.items()},
    )


def _reward(mean: Any) -> float:
    if not (isinstance(mean, int | float) and abs(mean) <= _MAX_REWARD):
        raise UsageError(f"a reward must be a finite number, not {mean!r:.40}. Correct or remove the line")
    return float(mean)


def _visits(columns: dict[str, list[Any]] | None) -> np.ndarray | None:
    if columns is None:
        return None
    visits = np.zeros(len(columns["problem"]), VISIT)
    visits["problem"] = np.frombuffer(bytes.fromhex("".join(columns["problem"])), ">u8").reshape(visits.shape)
    for name in columns.keys() & COUNTS:
        counts = np.array(columns[name]).reshape(visits.shape)
        if counts.dtype.kind != "i" or not ((counts >= 0) & (counts <= _MAX_COUNTS["samples"])).all():
            raise ValueError(f"a visit's {name} is not a count")
        visits[name] = counts
    samples, right, later_samples, later_right = (visits[name] for name in COUNTS)
    if ((samples + later_samples == 0) | (right > samples) | (later_right > later_samples)).any():
        raise ValueError("a visit has no samples, or fewer than were right")
    return visits


def _validation(step: int, record: dict[str, Any]) -> _Validation:
    counts = [
        _problem_count(source, problem, samples, correct)
        for source, problems in record["counts"].items()
        for problem, (samples, correct) in problems.items()
    ]
    gaps, sampling = record.get("gaps"), record.get("sampling")
    if gaps is not None:
        names = Gaps.__dataclass_fields__
        gaps = {source: Gaps(*(_count("gaps", each.get(name, 0)) for name in names)) for source, each in gaps.items()}
    if sampling is not None:
        sampling = {name: sampling.get(name) for name in ("temperature", "top_p", "top_k", "max_tokens")}
        if not all(value is None or abs(value) <= _MAX_COUNTS["generated_tokens"] for value in sampling.values()):
            raise ValueError("a sampling setting is not finite")
    return _Validation(step, counts, gaps, sampling)


@lru_cache(maxsize=1 << 16)  # Validations repeat one another's counts.
def _problem_count(source: str, problem: str, samples: int, correct: int) -> ProblemCount:
    return ProblemCount(source, problem, _count("samples", samples), correct)


def _within(name: str, value: Any, limit: int) -> float:
    if not (isinstance(value, (int, float)) and 0 <= value <= limit):
        raise UsageError(f"{name} must lie between 0 and {limit:,}, not {value!r:.40}. Correct or remove the line")
    return value


def _count(name: str, value: Any) -> int:
    if type(value) is int and 0 <= value <= _MAX_COUNTS[name]:
        return value
    if _within(name, value, _MAX_COUNTS[name]) % 1:
        raise UsageError(f"{name} must be a whole number, not {value}. Correct or remove the line")
    return int(value)


def _latest_to_train(attempts: list[_RunAttempt]) -> _RunAttempt:
    """Links each attempt to the one whose checkpoint it resumed. One that trained nothing supersedes nothing."""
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
            parent.fillers += attempt.validations
    return trained[-1] if trained else early


def _history(latest: _RunAttempt, records: int, ids: dict[str, str]) -> History:
    """The attempt's records, and those of its ancestors up to the checkpoints that it descends from."""
    lineage: list[tuple[_RunAttempt, float]] = [(latest, math.inf)]
    while parent := lineage[-1][0].parent:
        child, last_step = lineage[-1]
        lineage.append((parent, min(last_step, child.resumed_step)))
    first = next((attempt for attempt, _ in reversed(lineage) if attempt.steps), latest)
    origin = first.origin or lineage[-1][0].origin
    history = History(parent=origin.get("parent"), evaluated=origin.get("evaluated"), problem_ids=ids)
    history.method = latest.method
    history.earlier_visits = next((v for each, _ in lineage if (v := each.earlier_visits) is not None), None)
    found: dict[int, list[_Validation]] = defaultdict(list)
    for part in ("fillers", "validations"):  # so that those of a launch that trained come later
        for attempt, last_step in reversed(lineage):
            for validation in getattr(attempt, part):
                if validation.step <= last_step:
                    found[validation.step].append(replace(validation, counts=under_problem_ids(validation.counts, ids)))
    for attempt, last_step in reversed(lineage):
        history.steps |= {step: figures for step, figures in attempt.steps.items() if step <= last_step}
        if 0 < attempt.resumed_step < last_step:
            history.resumed_at.append(attempt.resumed_step)
    in_use = sum(_add_up(history, step, found[step]) for step in sorted(found))
    history.superseded_records = records - len(history.steps) - in_use
    return history


def _add_up(history: History, step: int, records: Sequence[_Validation]) -> int:
    """Enters one step's validations, and returns how many are in use. Of a problem in several, the last counts."""
    counts, gaps = records[0].counts, records[0].gaps or {}
    if len(records) > 1:
        latest = {(one.source, one.problem): (one, place) for place, each in enumerate(records) for one in each.counts}
        counts, gaps = [count for count, _ in latest.values()], {}
        giving = {(count.source, place) for count, place in latest.values()}
        scored = {source for source, _ in giving}
        unscored = {name: place for place, each in enumerate(records) for name in each.gaps or {} if name not in scored}
        giving |= set(unscored.items())
        for source, place in sorted(giving):
            gaps[source] = gaps.get(source, Gaps()) + (records[place].gaps or {}).get(source, Gaps())
        records = [records[place] for place in sorted({place for _, place in giving})] or records[-1:]
    history.validations[step] = counts
    if any(record.gaps is not None for record in records):
        history.gaps[step] = {source: each for source, each in gaps.items() if each}
    if settings := {str(record.sampling): record.sampling for record in records if record.sampling}:
        history.sampling[step] = list(settings.values())
    return len(records)
