"""What a reward call comes to: a reward that every later stage can use, or a fault that costs its row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl_brorl.extras import is_finite, plain
from verl_brorl.rewards.spec import is_right


@dataclass
class Reward:
    score: float
    info: dict[str, Any]

    @property
    def is_right(self) -> bool:
        return is_right(self.score, self.info.get("acc"))


@dataclass
class Fault:
    kind: str
    cause: str


def checked_reward(score: Any, info: Any) -> Reward | Fault:
    """Only the score and `acc` decide what is learnt, so no other extra can cost the row."""
    if not isinstance(info, Mapping):
        return Fault("reward_error", f"reward_extra_info must be a dict, not a {type(info).__name__}")
    score, info = plain(score), {str(plain(name)): plain(value) for name, value in info.items()}
    if "acc" in info and info["acc"] is None:  # verl reads None as absent
        del info["acc"]
    return number_fault("score", score) or number_fault("acc", info.get("acc", 0)) or Reward(float(score), info)


def number_fault(name: str, value: Any) -> Fault | None:
    """Rewards are stored in float32, so they must be finite there."""
    if is_finite(value):
        return None
    if isinstance(value, int | float):
        return Fault("reward_not_finite", f"the reward function returned {name}={value}")
    return Fault("reward_error", f"the reward function returned {name}={value!r:.80}, which is not a number")
