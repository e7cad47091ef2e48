"""A model's tokenizer and chat template, applied by the code that training uses."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from verl_brorl.data.prompts import Message
from verl_brorl.errors import UsageError
from verl_brorl.rollout.context import model_positions
from verl_brorl.rollout.replay import Replay
from verl_brorl.rollout.traces import TraceEncoder, stop_token_ids


@dataclass(frozen=True)
class ModelOptions:
    name: str
    max_prompt_length: int = 1024
    max_response_length: int = 8192
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False


def read_configs(name: str) -> tuple[dict[str, Any], Any]:
    """A model's config as a dict, and its generation config or None. It runs none of the model's own code."""
    from transformers import GenerationConfig, PretrainedConfig

    config: dict[str, Any] = {}
    with suppress(OSError):  # a tokenizer may come alone
        config = PretrainedConfig.get_config_dict(name)[0] if name else {}
    with suppress(OSError):
        return config, GenerationConfig.from_pretrained(name) if name else None
    return config, GenerationConfig.from_model_config(dict(config)) if config else None


class ChatTokens:
    def __init__(self, options: ModelOptions) -> None:
        from verl.utils.tokenizer import hf_tokenizer

        from verl_brorl.rollout.prompt_builder import prompt_builder

        try:
            self.tokenizer = hf_tokenizer(options.name, trust_remote_code=options.trust_remote_code)
            if options.chat_template is not None:
                self.tokenizer.chat_template = options.chat_template
            if not self.tokenizer.chat_template:
                raise ValueError("it has no chat template. Give the one that you train with as --chat-template")
            config, generation_config = read_configs(options.name)
            self.positions = model_positions(config)
            self._builder = prompt_builder(self.tokenizer, config.get("model_type"), options.template_kwargs)
            self.encoder = TraceEncoder(self.tokenizer, generation_config)
            self.stop_ids = frozenset(stop_token_ids(self.tokenizer, generation_config))
        except Exception as error:  # the hub, tokenizers and Jinja raise their own kinds
            raise UsageError(f"cannot use the tokenizer of {options.name}: {error}") from error

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self._builder.build_initial_tokens(messages)

    def replay(self, messages: list[Message], prompt_ids: list[int]) -> Replay:
        return Replay(self.encoder, self._builder, messages, prompt_ids)

    def as_scored(self, response_ids: list[int]) -> str:
        """The text that verl gives the reward function."""
        return self.tokenizer.decode(response_ids, skip_special_tokens=True)
