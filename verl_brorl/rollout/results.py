"""What a reward call comes to: a reward that every later stage can use, or a fault that costs its row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from verl_brorl.extras import is_finite, plain
from verl_brorl.rewards.spec import is_right


@dataclass
class Reward:
    score: float
    info: dict[str, Any]
    is_right: bool

    def unfinished(self, blank: "Reward | None", names: Iterable[str]) -> "Reward":
        """Wrong, and with no more than a `blank` response earns, on the score and on these extras.

        0 would not do: it beats a wrong answer's -1, and falls below a floor of 0.1. It is the last resort.
        """
        limits = {"score": 0.0} if blank is None or blank.is_right else blank.info | {"score": blank.score}
        lowered = {
            name: min(value, limit if is_finite(limit := limits.get(name)) else 0.0)  # type: ignore[type-var]
            for name in names
            if is_finite(value := self.info.get(name))
        }
        return Reward(min(self.score, limits["score"]), self.info | lowered, is_right=False)


@dataclass
class Fault:
    kind: str
    cause: str


def checked_reward(score: Any, info: Any, right_at: float = 1.0) -> Reward | Fault:
    """Only the score and `acc` decide what is learnt, so no other extra can cost the row."""
    if not isinstance(info, Mapping):
        return Fault("reward_error", f"reward_extra_info must be a dict, not a {type(info).__name__}")
    score, info = plain(score), {str(plain(name)): plain(value) for name, value in info.items()}
    if "acc" in info and info["acc"] is None:  # verl reads None as absent
        del info["acc"]
    fault = number_fault("score", score) or number_fault("acc", info.get("acc", 0))
    return fault or Reward(float(score), info, is_right(score, info.get("acc"), right_at))


def number_fault(name: str, value: Any) -> Fault | None:
    """Rewards are stored in float32, so they must be finite there."""
    if is_finite(value):
        return None
    if isinstance(value, int | float):
        return Fault("reward_not_finite", f"the reward function returned {name}={value}")
    return Fault("reward_error", f"the reward function returned {name}={value!r:.80}, which is not a number")
