"""Reads a run log, and decides which of its records still count after resumes and fresh starts."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from verl_brorl.errors import UsageError
from verl_brorl.files.migrations import ids_by_prompt_hash, is_from_running_trainer, rename_problems
from verl_brorl.run_log.records import (
    FILE_NAME,
    VERSION,
    Gaps,
    History,
    Step,
    StepNumber,
    Validation,
    parse_visits,
)
from verl_brorl.text.cells import MAX_NESTING, TooDeep, check_nesting

_MAX_LINE_BYTES = 256_000_000  # far above any run's, so a longer line is damaged
_STEP, _VALIDATION, _STEP_NUMBERS = TypeAdapter(Step), TypeAdapter(Validation), TypeAdapter(dict[str, StepNumber])


@dataclass
class _RunAttempt:
    """One launch of a run. It holds only its own records, so that a resume copies nothing."""

    resumed_step: int = 0
    parent: "_RunAttempt | None" = None
    reached: int = 0  # its furthest step
    steps: dict[int, Step] = field(default_factory=dict)
    validations: list[Validation] = field(default_factory=list)
    origin: dict[str, str] = field(default_factory=dict)
    method: dict[str, Any] = field(default_factory=dict)
    earlier_visits: np.ndarray | None = None
    extra_validations: list[Validation] = field(default_factory=list)  # of later launches that trained nothing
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
        attempt.earlier_visits = parse_visits(record.get("visits"))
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
    by_step: dict[int, list[Validation]] = defaultdict(list)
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


def _merge_validations(history: History, step: int, records: Sequence[Validation]) -> int:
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
