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
class GrowSettings:
    max_n: int | None = None
    factor: int = 8
    budget: float = 1.0
    train_rows: int | None = None


@dataclass
class ExpertSettings:
    key: str | None = None
    log_probs_key: str | None = None
    when: str = "always"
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
    rehearse: bool = False
    modules: list[str] = field(default_factory=list)
    plan: str = "default"
    train_fraction: float = 1.0
    right_at: float = 1.0
    cut_off_is_wrong: bool = False
    unconfined_code: bool = False
    max_idle_steps: int = 20
    reference_reset_every: int | None = None
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    grow: GrowSettings = field(default_factory=GrowSettings)
    expert: ExpertSettings = field(default_factory=ExpertSettings)
    length_term: LengthTermSettings = field(default_factory=LengthTermSettings)

    @property
    def experts_wait(self) -> bool:
        """Whether an expert joins a group only after its first round has failed."""
        return self.expert.key is not None and self.expert.when == "unsolved"

    @property
    def adapts(self) -> bool:
        """Whether rewards decide a group's size or the rows trained on. Mini-batches then hold whole groups."""
        return self.grow.max_n is not None or self.grow.train_rows is not None or self.experts_wait

    @property
    def weighs_rows(self) -> bool:
        return self.train_fraction < 1 or self.adapts or (self.expert.key is not None and self.expert.share is not None)
