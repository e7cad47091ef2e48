"""The `brorl:` node, typed. docs/settings.md explains each key."""

from dataclasses import dataclass, field


@dataclass
class RolloutSettings:
    max_in_flight: int | None = None
    retries: int = 2
    reward_timeout_s: float = 120.0
    max_lost_share: float = 0.25
    max_prompts_factor: int = 20
    silence_timeout_s: float = 14_400.0


@dataclass
class ExpertSettings:
    key: str | None = None
    log_probs_key: str | None = None
    per_prompt: int = 1
    share: float | None = None
    gamma: float = 0.5
    ratio: str = "mis"
    divide_by_std: bool = False


@dataclass
class LengthTermSettings:
    weight: float = 0.0
    eta_min: float = 0.0
    eta_max: float = 1.0
    steps_on: int = 100
    steps_off: int = 500


@dataclass
class Settings:
    mode: str = "sync"
    modules: list[str] = field(default_factory=list)
    plan: str = "one_round"
    train_fraction: float = 1.0
    reference_reset_every: int | None = None
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    expert: ExpertSettings = field(default_factory=ExpertSettings)
    length_term: LengthTermSettings = field(default_factory=LengthTermSettings)

    @property
    def weighs_rows(self) -> bool:
        return self.train_fraction < 1 or (self.expert.key is not None and self.expert.share is not None)
