"""What is asked of a sampler, and what it gives."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from verl_brorl.text.prompts import Message

# Servers' words for a response that the model has ended, or that has met a limit. Any other is no answer.
ENDINGS = dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", ""), "stop")
ENDINGS |= dict.fromkeys(("length", "max_tokens", "model_length", "repetition"), "length")

Count = Annotated[int, Field(ge=0, lt=2**31)]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.6
    top_p: float = 1.0
    top_k: int = -1
    max_tokens: int = 8192
    seed: int = 0
    log_probs: bool = False


class Sample(BaseModel):
    """One generated response. It is validated, since it comes from a server or from a file."""

    model_config = ConfigDict(strict=True)

    response: str
    finish_reason: Literal["stop", "length"]
    tokens: Count | None
    token_ids: list[Count] | None = None
    log_probs: list[float] | None = None
    still_thinking: bool = False  # the response has no answer outside its thinking
    served_by: str | None = None  # the model that a server's reply names

    @field_validator("finish_reason", mode="before")
    @classmethod
    def _normalise_finish_reason(cls, reason: Any) -> Any:
        """Maps a server's finish reason to "stop" or "length". An unknown one stays, and fails validation."""
        return ENDINGS.get(str(reason or "").lower(), reason)

    @model_validator(mode="after")
    def _require_content(self) -> "Sample":
        """Rejects a sample with neither text nor tokens."""
        if not (self.response or self.tokens):
            raise ValueError("no content and no tokens")
        return self


class SampleFailed(Exception):
    """A failure that costs only this sample. The message must not hold a key."""


class Sampler(Protocol):
    async def sample(self, messages: list[Message], seed: int) -> Sample: ...

    async def close(self) -> None: ...
