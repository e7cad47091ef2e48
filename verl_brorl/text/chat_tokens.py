"""A model's tokenizer, chat template and context, as training applies them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.rewards.thinking import KeepsThinkingTags
from verl_brorl.text.prompts import Message
from verl_brorl.text.traces import Replay, TraceEncoder, stop_token_ids

_MAX_MODEL_LEN = "actor_rollout_ref.rollout.max_model_len"
# The option with which a user can shorten an engine's context without verl's knowledge.
_ENGINE_OPTIONS = {"sglang": "context_length", "vllm": "max_model_len"}

_DEEPSEEK_TURN = "<\uff5cAssistant\uff5c>"


@dataclass(frozen=True)
class Context:
    """The context window that rollouts have, and the setting that decides it."""

    tokens: float = math.inf  # of the longest prompt and response together
    setting: str = ""  # the one that decides it, with its value

    def room(self, prompt_len: int) -> float:
        """Returns the length of the longest response that fits after a prompt of this length."""
        return self.tokens - prompt_len


def model_positions(config: Mapping[str, Any]) -> int | None:
    """Returns the model's own context length, `max_position_embeddings`, from its config as a dict."""
    return config.get("max_position_embeddings") or (config.get("text_config") or {}).get("max_position_embeddings")


def rollout_context(rollout: Any, positions: int | None) -> Context:
    """Returns the tightest of the model's, verl's and the engine's limits on a prompt and response together.

    `rollout` is `actor_rollout_ref.rollout`, or a dict with some of its keys. `positions` is the model's context.
    """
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


def builder_type(tokenizer: Any, model_type: str | None, processor: Any = None) -> str | None:
    """Returns the `hf_model_type` with which verl builds prompts for this tokenizer, or None for the plain template.

    With None, verl expects no special token. By itself it goes by the config's `model_type`, which a fine-tune keeps
    when it brings another tokenizer, as R1's do.
    """
    from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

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
    """Returns verl's builder that turns messages into tokens, as an agent loop has it in training."""
    from verl.utils.tokenizer.continuous_token_wiring import create_continuous_token_builder

    return create_continuous_token_builder(
        tokenizer,
        hf_model_type=builder_type(tokenizer, model_type, processor),
        chat_template_kwargs=dict(template_kwargs),
        processor=processor,
    )


@dataclass(frozen=True)
class ModelOptions:
    name: str
    max_prompt_length: int = 1024
    max_response_length: int = 8192
    chat_template: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False


def read_configs(name: str) -> tuple[dict[str, Any], Any]:
    """Returns a model's config as a dict, and its generation config or None. It runs none of the model's own code."""
    from transformers import GenerationConfig, PretrainedConfig

    config: dict[str, Any] = {}
    with suppress(OSError):  # a tokenizer may come alone
        config = PretrainedConfig.get_config_dict(name)[0] if name else {}
    with suppress(OSError):
        return config, GenerationConfig.from_pretrained(name) if name else None
    return config, GenerationConfig.from_model_config(dict(config)) if config else None


class ChatTokens:
    """A model's tokenizer and chat template, loaded for the commands to use as training does."""

    def __init__(self, options: ModelOptions) -> None:
        from verl.utils.tokenizer import hf_tokenizer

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
            self._reward_tokenizer = KeepsThinkingTags(self.tokenizer)
            self.stop_ids = frozenset(stop_token_ids(self.tokenizer, generation_config))
        except Exception as error:  # the hub, tokenizers and Jinja raise their own kinds
            raise UsageError(f"cannot use the tokenizer of {options.name}: {error}") from error

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """Returns the prompt's tokens under the chat template."""
        return self._builder.build_initial_tokens(messages)

    def replay(self, messages: list[Message], prompt_ids: list[int]) -> Replay:
        """Returns an empty response to this prompt, to which a trace's turns can be added."""
        return Replay(self.encoder, self._builder, messages, prompt_ids)

    def decode_for_reward(self, response_ids: list[int]) -> str:
        """Decodes a response into the text that this package's reward gets in training."""
        return self._reward_tokenizer.decode(response_ids, skip_special_tokens=True)
