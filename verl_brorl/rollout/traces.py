"""From a dataset cell to the tokens that a rollout would have produced had it written the expert's trace."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from verl_brorl.errors import UsageError

_ROUNDING = 1e-4
_ENDS_IN_THINK = re.compile(r"<think>(\s*)\Z")
_STARTS_WITH_THINK = re.compile(r"\s*<think>")
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "verl-brorl"}
_HARMONY_TURN = "<|start|>assistant"
_DECODED_CHANNELS = re.compile(r"analysis(.*)assistantfinal(.*)", re.DOTALL)  # without their special tokens


def read_traces(cell: Any) -> list[str]:
    """The traces in one cell of the expert column, in order. A trace that is null or blank reads as ''.

    A cell is null, a text, a list of messages, or a list of texts or of such lists. Among messages, each assistant
    message after the last message of another role is one trace.
    """
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return []
    if isinstance(cell, str):
        return [cell if cell.strip() else ""]
    if isinstance(cell, Mapping):
        return read_traces(_message_text(cell))
    if isinstance(cell, bytes) or not hasattr(cell, "__iter__"):
        raise UsageError(f"an expert trace must be text, a list of messages or null, not {type(cell).__name__}")
    items = list(cell)
    if all(isinstance(item, Mapping) for item in items):
        items = list(takewhile(_is_assistant, reversed(items)))[::-1]
    return [trace for item in items for trace in read_traces(item) or [""]]


def _is_assistant(message: Mapping[str, Any]) -> bool:
    return str(message.get("role") or "assistant").lower() == "assistant"


def _message_text(message: Mapping[str, Any]) -> str:
    if "content" not in message:
        raise UsageError(f"an expert message needs a 'content' field, but has only {sorted(message)}")
    content = "" if message["content"] is None else message["content"]
    if not isinstance(content, str):
        if not (hasattr(content, "__iter__") and all(isinstance(part, Mapping) for part in content)):
            raise UsageError(f"an expert message's content must be text or a list of parts, not {content!r:.40}")
        content = "".join(_text(part, "text") for part in content)
    reasoning = _text(message, "reasoning_content")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}" if reasoning else content


def _text(fields: Mapping[str, Any], name: str) -> str:
    if not isinstance(text := fields.get(name), str | None):
        raise UsageError(f"an expert message's {name} must be text, not {type(text).__name__}")
    return text or ""


def read_log_probs(cell: Any) -> list[Any]:
    """A list of numbers belongs to the only trace; a list of lists has one entry a trace."""
    if cell is None or len(cell) == 0:
        return []
    return [cell] if any(np.isscalar(value) for value in cell) else list(cell)


def are_log_probs(values: Any) -> bool:
    return bool((np.asarray(values, dtype=float) <= _ROUNDING).all())


def opens_thinking(prompt_text: str) -> bool:
    """Whether the chat template has already written the response's `<think>`."""
    return _ENDS_IN_THINK.search(prompt_text) is not None


def continuation(prompt_text: str, trace: str) -> str:
    """The trace without an opening `<think>` that the prompt already ends in."""
    in_prompt, in_trace = _ENDS_IN_THINK.search(prompt_text), _STARTS_WITH_THINK.match(trace)
    if not (in_prompt and in_trace):
        return trace
    rest = trace[in_trace.end() :]
    return rest.lstrip() if in_prompt[1] else rest


def _in_channels(trace: str) -> str:
    """gpt-oss writes nothing outside a channel of its format, harmony: one holds the thinking, and one the answer."""
    if "<|channel|>" in trace:
        return trace.removeprefix(_HARMONY_TURN)
    thought, closing, answer = trace.rpartition("</think>")
    if closing:
        thought, answer = thought.strip().removeprefix("<think>").lstrip(), answer.lstrip()
    elif decoded := _DECODED_CHANNELS.fullmatch(trace):
        thought, answer = decoded.groups()
    analysis = thought and f"<|channel|>analysis<|message|>{thought}<|end|>{_HARMONY_TURN}"
    return f"{analysis}<|channel|>final<|message|>{answer}"


def stop_token_ids(tokenizer: Any, generation_config: Any) -> set[int]:
    """The tokens at which a rollout server ends a response."""
    configured = getattr(generation_config, "eos_token_id", None)
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return {token for token in candidates if token is not None}


class TraceEncoder:
    """Tokenises traces for one model. `generation_config` is the model's, or None."""

    def __init__(self, tokenizer: Any, generation_config: Any = None) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_token_ids(tokenizer, generation_config)
        exchange = self._render(_QUESTION, _ANSWER)
        self._end_id = self._end_of_turn_id(exchange)
        # GLM's prompt stops short of the newline that starts each of its turns, so the model writes that itself.
        prompt = self._render(_QUESTION, add_generation_prompt=True)
        self._writes_newline = exchange.startswith(f"{prompt}\n")

    def encode(self, prompt_ids: list[int], trace: str) -> list[int]:
        """The response tokens that follow `prompt_ids`, with one stop token at their end."""
        prompt_text = self._tokenizer.decode(prompt_ids)
        text = _in_channels(trace) if prompt_text.endswith(_HARMONY_TURN) else continuation(prompt_text, trace)
        if self._writes_newline and not (prompt_text[-1:].isspace() or text[:1].isspace()):
            text = f"\n{text}"
        # Encoded alone, the text would gain a leading space under SentencePiece.
        joined = self._encode(prompt_text + text)
        ids = joined[len(prompt_ids) :] if joined[: len(prompt_ids)] == prompt_ids else self._encode(text)
        # No rollout goes on past a stop token, so a trace saved with its own ends there.
        ids = list(takewhile(lambda token: token not in self._stop_ids, ids))
        return [*ids, self._end_id]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, *turns: dict[str, str], **options: bool) -> str:
        return self._tokenizer.apply_chat_template(list(turns), tokenize=False, **options)

    def _end_of_turn_id(self, exchange: str) -> int:
        """The token that closes an assistant turn if servers stop at it, as with chat models; otherwise EOS."""
        closing = exchange.rpartition(_ANSWER["content"])[2]
        # GLM's turns have no closing token: the model stops by opening the user's next turn.
        with suppress(TemplateError):  # a template may take a single question only
            closing += self._render(_QUESTION, _ANSWER, _QUESTION).partition(_ANSWER["content"])[2]
        return next((token for token in self._encode(closing) if token in self._stop_ids), self._tokenizer.eos_token_id)
