"""What checking an answer can come to, and the limits that it runs under."""

from enum import StrEnum
from typing import NamedTuple

from verl_brorl.rewards.spec import RewardOptions

# Longer answers are repetition loops. The bound also keeps every pattern that reads an answer cheap.
MAX_ANSWER_CHARS = 2000


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    OVER_LIMIT = "over_limit"
    ERROR = "error"

    @classmethod
    def of(cls, right: bool) -> "Verdict":
        return cls.RIGHT if right else cls.WRONG


class Limits(NamedTuple):
    timeout_s: float = RewardOptions().timeout_s
    memory_mb: int = RewardOptions().memory_mb


def best(verdicts: list[Verdict]) -> Verdict:
    """One match is enough. Without one, a check that failed matters more than a check that said no."""
    return next((v for v in (Verdict.RIGHT, Verdict.OVER_LIMIT, Verdict.ERROR) if v in verdicts), Verdict.WRONG)
