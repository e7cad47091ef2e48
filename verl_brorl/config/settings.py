"""The `brorl:` node, with each key's type and range. docs/settings.md explains the keys."""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

MAX_GROUP = 65_536

# pydantic would take true for 1.
_NO_BOOL = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
_Whole = Annotated[int, _NO_BOOL]
_Real = Annotated[float, _NO_BOOL]
_Finite = Annotated[float, Field(allow_inf_nan=False), _NO_BOOL]
_TEXT_MAY_BE_DIGITS = ConfigDict(coerce_numbers_to_str=True)


@dataclass
class RolloutSettings:
    max_in_flight: Annotated[_Whole | None, Field(ge=1, description="null or at least 1")] = None
    retries: Annotated[_Whole, Field(ge=0, description="0 or more")] = 2
    reward_timeout_s: Annotated[_Real, Field(gt=0, le=86_400, description="above 0 and at most 86400")] = 120.0
    reward_concurrency: Annotated[_Whole | None, Field(ge=1, description="null or at least 1")] = None
    reward_retries: Annotated[_Whole, Field(ge=0, le=10, description="from 0 to 10")] = 2
    max_lost_share: Annotated[_Real, Field(ge=0, lt=1, description="0 or more, and below 1")] = 0.25
    max_prompts_factor: Annotated[_Whole, Field(ge=1, description="at least 1")] = 20
    silence_timeout_s: Annotated[_Real, Field(gt=0, description="above 0")] = 14_400.0


@dataclass
class GrowSettings:
    max_n: Annotated[_Whole | None, Field(ge=2, le=MAX_GROUP, description=f"null, or from 2 to {MAX_GROUP}")] = None
    factor: Annotated[_Whole, Field(ge=2, description="at least 2")] = 8
    budget: Annotated[_Finite, Field(gt=0, description="above 0 (brorl.grow.max_n=null turns growth off)")] = 0.25
    train_rows: Annotated[_Whole | None, Field(ge=1, description="null or at least 1")] = None


@dataclass(config=_TEXT_MAY_BE_DIGITS)
class ExpertSettings:
    key: Annotated[str | None, Field(min_length=1, description="null or a column's name")] = None
    log_probs_key: str | None = None
    own: bool = False
    use: Annotated[Literal["whole", "prefix"], Field(description="whole or prefix")] = "whole"
    when: Annotated[Literal["always", "unsolved"], Field(description="always or unsolved")] = "always"
    per_prompt: Annotated[_Whole, Field(ge=1, description="at least 1 (brorl.expert.key=null turns experts off)")] = 1
    share: Annotated[_Real | None, Field(gt=0, lt=1, description="null, or between 0 and 1")] = None
    gamma: Annotated[_Finite, Field(ge=0, description="0 or more")] = 0.5
    ratio: str = "mis"
    divide_by_std: bool = False

    @property
    def has_traces(self) -> bool:
        """Returns whether expert traces are available, from a column of the data or from the run's own successes."""
        return self.key is not None or self.own


@dataclass
class RevisitSettings:
    solved: Annotated[_Real, Field(ge=0, le=1, description="from 0 to 1")] = 1.0
    unsolved: Annotated[_Real, Field(ge=0, le=1, description="from 0 to 1")] = 1.0
    floor: Annotated[_Real, Field(ge=0.01, lt=1, description="at least 0.01 and below 1")] = 0.05


@dataclass(config=_TEXT_MAY_BE_DIGITS)
class RecordSettings:
    start_from: Annotated[str | None, Field(min_length=1, description="null or a folder")] = None
    max_kept_mb: Annotated[_Finite, Field(ge=0, description="0 or more")] = 500.0


@dataclass
class LengthTermSettings:
    weight: Annotated[_Finite, Field(ge=0, description="0 or more")] = 0.0
    eta_min: Annotated[_Finite, Field(description="a finite number")] = 0.0
    eta_max: Annotated[_Finite, Field(description="at least eta_min", validate_default=True)] = 1.0
    steps_on: Annotated[_Whole, Field(ge=1, description="at least 1 (a weight of 0 turns the term off)")] = 100
    steps_off: Annotated[_Whole, Field(ge=0, description="0 or more")] = 500

    @field_validator("eta_max")
    @classmethod
    def _require_at_least_eta_min(cls, value: float, earlier: ValidationInfo) -> float:
        if value < earlier.data.get("eta_min", value):
            raise ValueError("below eta_min")
        return value


@dataclass(config=_TEXT_MAY_BE_DIGITS)
class Settings:
    method: Annotated[
        Literal["adaptive", "brorl", "rl_plus"] | None, Field(description="null. Choose a method with +method=NAME")
    ] = None
    n: Annotated[_Whole, Field(ge=2, le=MAX_GROUP, description=f"from 2 to {MAX_GROUP}")] = 512
    mode: Annotated[
        Literal["sync", "colocate_async", "separate_async"],
        Field(description="one of sync, colocate_async, separate_async"),
    ] = "sync"
    rehearse: bool = False
    seed: Annotated[_Whole | None, Field(ge=0, description="null, or a whole number from 0")] = None
    modules: list[str] = field(default_factory=list)
    plan: str = "default"
    choice: str = "default"
    train_fraction: Annotated[_Real, Field(gt=0, le=1, description="above 0 and at most 1")] = 1.0
    share_prompts: bool = False
    right_at: Annotated[_Finite, Field(description="a finite number")] = 1.0
    cut_off_is_wrong: bool = False
    unconfined_code: bool = False
    max_idle_steps: Annotated[_Whole, Field(ge=1, description="at least 1")] = 20
    save_every_min: Annotated[_Finite | None, Field(gt=0, description="null or above 0")] = 30.0
    reference_reset_every: Annotated[_Whole | None, Field(ge=1, description="null or at least 1")] = None
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    grow: GrowSettings = field(default_factory=GrowSettings)
    expert: ExpertSettings = field(default_factory=ExpertSettings)
    revisit: RevisitSettings = field(default_factory=RevisitSettings)
    record: RecordSettings = field(default_factory=RecordSettings)
    length_term: LengthTermSettings = field(default_factory=LengthTermSettings)

    @property
    def skips_prompts(self) -> bool:
        """Returns whether some prompts of the data may be skipped."""
        return self.choice != "default" or min(self.revisit.solved, self.revisit.unsolved) < 1

    @property
    def trains_on_experts(self) -> bool:
        """Returns whether whole expert traces are trained on, rather than used as prefixes or not at all."""
        return self.expert.has_traces and self.expert.use == "whole"

    @property
    def adds_traces_after_failure(self) -> bool:
        """Returns whether a group may get an expert trace or a prefix once its first rollouts have all failed."""
        return self.expert.own or (self.expert.key is not None and self.expert.when == "unsolved")

    @property
    def adapts(self) -> bool:
        """Returns whether rewards decide a group's size or the rows trained on. Mini-batches then hold whole groups."""
        return self.grow.max_n is not None or self.grow.train_rows is not None or self.adds_traces_after_failure

    @property
    def weighs_rows(self) -> bool:
        """Returns whether rows may have different weights in the loss."""
        return self.train_fraction < 1 or self.adapts or (self.expert.key is not None and self.expert.share is not None)


def describe_validation_error(failure: ValidationError) -> str:
    """Returns a message for pydantic's first error, which names the key as a flag would."""
    error = failure.errors()[0]
    key = ".".join(["brorl", *map(str, error["loc"])])
    if error["type"].endswith(("_type", "_parsing", "_from_float")):
        return f"{key} has the wrong type: {error['msg']}."
    node: Any = Settings
    for name in error["loc"]:
        described = node.__pydantic_fields__[name]
        node = described.annotation
    return f"{key} must be {described.description}."
