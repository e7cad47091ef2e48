"""What is asked of a sampler, and what it gives."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from verl_brorl.data.prompts import Message


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6
    top_p: float = 1.0
    top_k: int = -1
    max_tokens: int = 8192
    seed: int = 0
    log_probs: bool = False


class Sample(NamedTuple):
    response: str
    finish_reason: str  # "stop", or "length" if it was cut off
    tokens: int | None
    token_ids: list[int] | None = None
    log_probs: list[float] | None = None
    still_thinking: bool = False  # the prompt has opened the thinking, and the response never closes it


class SampleFailed(Exception):
    """It costs this sample only. The message must not hold a key."""


class Sampler(Protocol):
    async def sample(self, messages: list[Message], seed: int) -> Sample: ...

    async def close(self) -> None: ...
