"""Chooses among verl's builders of prompts by what the tokenizer has.

verl goes by the config's `model_type`, which a fine-tune keeps when it brings another tokenizer, as R1's distills do.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

_DEEPSEEK_TURN = "<\uff5cAssistant\uff5c>"


def builder_type(tokenizer: Any, model_type: str | None, processor: Any = None) -> str | None:
    """The `hf_model_type` to give verl. With None it applies the chat template, and expects no special token."""
    choices = [model_type]
    if _DEEPSEEK_TURN in str(tokenizer.chat_template) and not str(model_type).startswith("deepseek"):
        choices.insert(0, "deepseek_v3")  # the only one that can add a tool's output under these templates
    for choice in filter(None, choices):
        with suppress(ValueError):  # a builder looks up its special tokens as it is made
            create_continuous_token_builder(tokenizer, hf_model_type=choice, processor=processor)
            return choice
    return None


def prompt_builder(
    tokenizer: Any, model_type: str | None, template_kwargs: Mapping[str, Any], processor: Any = None
) -> Any:
    """The builder that an agent loop has in training."""
    return create_continuous_token_builder(
        tokenizer,
        hf_model_type=builder_type(tokenizer, model_type, processor),
        chat_template_kwargs=dict(template_kwargs),
        processor=processor,
    )
