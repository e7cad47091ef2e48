"""Where a rollout server ends a response because the context is full."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MAX_MODEL_LEN = "actor_rollout_ref.rollout.max_model_len"
# The option with which a user can shorten an engine's context without verl's knowledge.
_ENGINE_OPTIONS = {"sglang": "context_length", "vllm": "max_model_len"}


@dataclass(frozen=True)
class Context:
    tokens: float = math.inf  # of the longest prompt and response together
    setting: str = ""  # the one that decides it, with its value

    def room(self, prompt_len: int) -> float:
        """The length of the longest response to this prompt."""
        return self.tokens - prompt_len


def model_positions(config: Mapping[str, Any]) -> int | None:
    """The model's own context, from its config as a dict."""
    return config.get("max_position_embeddings") or (config.get("text_config") or {}).get("max_position_embeddings")


def context_of(rollout: Any, positions: int | None) -> Context:
    """`rollout` is `actor_rollout_ref.rollout`, or a dict with some of its keys. `positions` is the model's context."""
    engine = rollout.get("name")
    # verl asks SGLang for one token less than fits, and SGLang's scheduler keeps two of its own context back.
    by_verl, by_engine = (1, 2) if engine == "sglang" else (0, 0)
    option = _ENGINE_OPTIONS.get(engine)
    engine_context = ((rollout.get("engine_kwargs") or {}).get(engine) or {}).get(option) if option else None
    limits = [
        (positions, by_verl if engine_context else by_engine, "the model's max_position_embeddings"),
        (rollout.get("max_model_len"), by_verl, _MAX_MODEL_LEN),
        (engine_context, by_engine, f"actor_rollout_ref.rollout.engine_kwargs.{engine}.{option}"),
    ]
    contexts = [Context(size - unused, f"{name}={size}") for size, unused, name in limits if isinstance(size, int)]
    return min(contexts, key=lambda context: context.tokens, default=Context())
