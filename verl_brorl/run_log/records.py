"""The records of a run log, with the types against which pydantic checks each line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, StrictFloat, StrictInt, TypeAdapter

from verl_brorl.record.table import COUNTS, VISIT

FILE_NAME = "brorl_run.jsonl"
VERSION = 1

# Far above any run's figures. A log that passes one is damaged.
_MAX_SAMPLES = 10**6
_MAX_TOKENS = 10**15
_MAX_STEP = _MAX_SECONDS = _MAX_ENTROPY = 10**9
_MAX_REWARD = 1e39  # above what float32 holds


def _int_if_whole(value: Any) -> Any:
    """Turns a float such as 16.0, as a count may be logged, into an int."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def valid_entropy(value: float | None) -> float | None:
    """Returns the entropy as a float, or None if it is missing, NaN or out of range."""
    return float(value) if value is not None and 0 <= value <= _MAX_ENTROPY else None


def parse_visits(columns: dict[str, list[Any]] | None) -> np.ndarray | None:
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
StepNumber = Annotated[StrictInt, Field(ge=0, le=_MAX_STEP), _Whole]
_Samples = Annotated[StrictInt, Field(ge=0, le=_MAX_SAMPLES), _Whole]
_Count = Annotated[StrictInt, Field(ge=0, le=_MAX_TOKENS), _Whole]
_Share = Annotated[StrictFloat, Field(ge=0, le=1)]
_Reward = Annotated[StrictFloat, Field(ge=-_MAX_REWARD, le=_MAX_REWARD, allow_inf_nan=False)]
_Entropy = Annotated[float | None, PlainValidator(valid_entropy)]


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
    visits: Annotated[np.ndarray | None, PlainValidator(parse_visits)] = field(default=None, compare=False)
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
class Validation:
    """One line of a validation. A step has several if launches validated it again."""

    step: StepNumber
    counts: Annotated[list[ProblemCount], PlainValidator(_parse_counts)]
    gaps: dict[str, Gaps] | None = None
    sampling: Annotated[dict[str, float | None], PlainValidator(_parse_sampling)] | None = None
