"""From a dataset cell to the tokens that a rollout would have produced had it written the expert's trace."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from verl_brorl.errors import UsageError
from verl_brorl.text.turns import Call, Message, Step, Trace, Turns, read_messages, read_text

_ROUNDING = 1e-4
_ENDS_IN_THINK = re.compile(r"<think>(\s*)\Z")
_STARTS_WITH_THINK = re.compile(r"\s*<think>")
_QUESTION, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "verl-brorl"}
_HARMONY_TURN = "<|start|>assistant"
_DECODED_CHANNELS = re.compile(r"analysis(.*)assistantfinal(.*)", re.DOTALL)  # without their special tokens

_NAME_IN_TEXT = re.compile(r'to=functions\.([\w.-]+)|<\|tool_call>call:([\w.-]+)|"name":\s*"([^"]+)"')


def read_traces(cell: Any, prompt: Sequence[Message] | None = None) -> list[Trace]:
    """Returns the traces in one cell of the expert column, in order. A trace that is null or blank reads as ''.

    A cell is null, a text, a list of messages, or a list of texts or of such lists.
    """
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return []
    if isinstance(cell, str):
        return [read_text(cell)]
    if isinstance(cell, Mapping):
        return read_messages([{**cell, "role": "assistant"}])
    if isinstance(cell, bytes) or not hasattr(cell, "__iter__"):
        raise UsageError(f"an expert trace must be text, a list of messages or null, not {type(cell).__name__}")
    items = list(cell)
    if all(isinstance(item, Mapping) for item in items):
        return read_messages(items, prompt)
    return [trace for item in items for trace in read_traces(item, prompt) or [""]]


def read_log_probs(cell: Any) -> list[Any]:
    """Returns a cell's teacher log-probabilities as one list for each trace. A flat list belongs to the only trace."""
    if cell is None or len(cell) == 0:
        return []
    return [cell] if any(np.isscalar(value) for value in cell) else list(cell)


def are_log_probs(values: Any) -> bool:
    """Says whether all values are numbers of at most 0, apart from rounding."""
    return bool((np.asarray(values, dtype=float) <= _ROUNDING).all())


def without_repeated_think(prompt_text: str, trace: str) -> str:
    """Returns the trace without its opening `<think>` if the prompt already ends in one."""
    in_prompt, in_trace = _ENDS_IN_THINK.search(prompt_text), _STARTS_WITH_THINK.match(trace)
    if not (in_prompt and in_trace):
        return trace
    rest = trace[in_trace.end() :]
    return rest.lstrip() if in_prompt[1] else rest


def _to_harmony(trace: str) -> str:
    """Rewrites a trace in gpt-oss's format, harmony, with one channel for the thinking and one for the answer.

    That model writes nothing outside a channel.
    """
    if "<|channel|>" in trace:
        return trace.removeprefix(_HARMONY_TURN)
    thought, closing, answer = trace.rpartition("</think>")
    if closing:
        thought, answer = thought.strip().removeprefix("<think>").lstrip(), answer.lstrip()
    elif decoded := _DECODED_CHANNELS.fullmatch(trace):
        thought, answer = decoded.groups()
    analysis = f"<|channel|>analysis<|message|>{thought}<|end|>{_HARMONY_TURN}" if thought else ""
    return f"{analysis}<|channel|>final<|message|>{answer}"


def _tool_turn_to_harmony(step: Step) -> str:
    """Returns a turn with tool calls as gpt-oss writes it, in its format, harmony.

    verl's parser cannot read the form in that model's template, and needs a thought first.
    """
    text = step.text.removeprefix(_HARMONY_TURN)
    if "<|channel|>" not in text:
        thought = text.replace("<think>", "").replace("</think>", "").strip()
        text = f"<|channel|>analysis<|message|>{thought}<|end|>"
    for call in step.calls:
        text += f"{_HARMONY_TURN}<|channel|>commentary to=functions.{call.name} <|constrain|>json"
        text += f"<|message|>{call.arguments}"
    return f"{text}<|call|>"


def stop_token_ids(tokenizer: Any, generation_config: Any) -> set[int]:
    """Returns the tokens at which a rollout server ends a response."""
    configured = getattr(generation_config, "eos_token_id", None)
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return {token for token in candidates if token is not None}


class TraceEncoder:
    """Tokenises traces for one model. `generation_config` is the model's, or None."""

    def __init__(self, tokenizer: Any, generation_config: Any = None) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = stop_token_ids(tokenizer, generation_config)
        exchange = self._render(_QUESTION, _ANSWER)
        self.end_id = self._end_of_turn_id(exchange)
        # GLM's prompt stops short of the newline that starts each of its turns, so the model writes that itself.
        prompt = self._render(_QUESTION, add_generation_prompt=True)
        self._writes_newline = exchange.startswith(f"{prompt}\n")

    def encode(self, prompt_ids: list[int], trace: str) -> list[int]:
        """Returns the trace as the response tokens that follow `prompt_ids`, with one stop token at their end."""
        prompt_text = self._tokenizer.decode(prompt_ids)
        text = _to_harmony(trace) if prompt_text.endswith(_HARMONY_TURN) else without_repeated_think(prompt_text, trace)
        # No rollout goes on past a stop token, so a trace saved with its own ends there.
        ids = takewhile(
            lambda token: token not in self.stop_ids, self._encode_after_prompt(prompt_ids, prompt_text, text)
        )
        return [*ids, self.end_id]

    def encode_step(self, prompt_ids: list[int], step: Step, stop_ids: Collection[int] = ()) -> list[int]:
        """Returns the tokens of a turn that calls tools, up to a stop token of the model's or one of `stop_ids`."""
        prompt_text = self._tokenizer.decode(prompt_ids)
        if prompt_text.endswith(_HARMONY_TURN):
            text = _tool_turn_to_harmony(step)
        else:
            calls = self._render_tool_calls(step.calls) if step.calls else ""
            text = step.text + (calls if step.text[-1:].strip() else calls.lstrip())
            text = without_repeated_think(prompt_text, text)
        ids, stops = self._encode_after_prompt(prompt_ids, prompt_text, text), {*self.stop_ids, *stop_ids}
        end = next((place for place, token in enumerate(ids, 1) if token in stops), None)
        return ids[:end] if end else [*ids, self.end_id]

    def _render_tool_calls(self, calls: Sequence[Call]) -> str:
        """Returns the calls as the chat template writes them after a text, or else in verl's default format."""
        prompt = self._render(_QUESTION, add_generation_prompt=True)
        for parsed in True, False:
            with suppress(TemplateError, TypeError):
                turn = _ANSWER | {"tool_calls": [call.as_message_part(parsed) for call in calls]}
                before, marker, after = self._render(_QUESTION, turn).partition(_ANSWER["content"])
                written = after if marker else f"\n{before.removeprefix(prompt)}"  # Llama's leaves the text out
                if all(call.name in written for call in calls) and (marker or before.startswith(prompt)):
                    return written
        return "".join(f"\n{call.as_hermes()}" for call in calls)

    def _encode_after_prompt(self, prompt_ids: list[int], prompt_text: str, text: str) -> list[int]:
        """Returns the tokens that the text has when it directly follows the prompt."""
        if self._writes_newline and not (prompt_text[-1:].isspace() or text[:1].isspace()):
            text = f"\n{text}"
        # Encoded alone, the text would gain a leading space under SentencePiece.
        joined = self._encode(prompt_text + text)
        return joined[len(prompt_ids) :] if joined[: len(prompt_ids)] == prompt_ids else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        """Tokenises the text without adding special tokens."""
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, *turns: Message, **options: bool) -> str:
        """Returns the messages as text under the chat template."""
        return self._tokenizer.apply_chat_template(list(turns), tokenize=False, **options)

    def _end_of_turn_id(self, exchange: str) -> int:
        """Returns the token that closes an assistant turn if servers stop at it, as with chat models, or else EOS."""
        closing = exchange.rpartition(_ANSWER["content"])[2]
        # GLM's turns have no closing token: the model stops by opening the user's next turn.
        with suppress(TemplateError):  # a template may take a single question only
            closing += self._render(_QUESTION, _ANSWER, _QUESTION).partition(_ANSWER["content"])[2]
        return next((token for token in self._encode(closing) if token in self.stop_ids), self._tokenizer.eos_token_id)


class Unreplayable(Exception):
    """The chat template cannot hold these turns."""


def shortened(output: str, limit: int | None, side: str) -> str:
    """Truncates a tool's output as verl's `tool_agent` does. A test checks that the two agree."""
    if limit is None or len(output) <= limit:
        return output
    head, tail = {"left": (0, limit), "right": (limit, None)}.get(side, (limit // 2, limit // 2))
    start = "" if side == "left" else f"{output[:head]}..."
    return f"{start}(truncated)" + ("" if tail is None else f"...{output[-tail:]}")


class Replay:
    """A trace's turns and its tools' output, merged into one response by the builder that verl's `tool_agent` uses.

    `mask` is 1 on what the expert wrote.
    """

    def __init__(
        self, encoder: TraceEncoder, builder: Any, messages: Sequence[Any], prompt_ids: list[int], tools: Any = None
    ) -> None:
        self._encoder, self._builder, self._tools = encoder, builder, tools
        self._messages, self._start = list(messages), len(prompt_ids)
        self.ids, self.mask = list(prompt_ids), list[int]()
        self.turns: list[tuple[list[int], list[int]]] = []  # each assistant turn's context, and its own tokens

    @property
    def response_ids(self) -> list[int]:
        """Returns the tokens so far that follow the prompt."""
        return self.ids[self._start :]

    def call(self, step: Step, stop_ids: Collection[int] = ()) -> list[int]:
        """Appends an assistant turn that calls tools, and returns its tokens."""
        return self._add_assistant_tokens(self._encoder.encode_step(self.ids, step, stop_ids))

    def answer(self, text: str) -> list[int]:
        """Appends the assistant's final turn, and returns its tokens."""
        return self._add_assistant_tokens(self._encoder.encode(self.ids, text))

    def add_outputs(self, text: str, calls: Sequence[Call], outputs: Sequence[str], ids: Sequence[Any] = ()) -> None:
        """Appends the tools' outputs after the last turn, masked out. It raises Unreplayable if the template cannot.

        `text` is the turn without its calls. `ids` are the model's own for those, in the formats that have any.
        """
        parts = [call.as_message_part(parsed=True) for call in calls]
        results: list[dict[str, Any]] = [{"role": "tool", "content": output} for output in outputs]
        for part, result, call_id in zip(parts, results, ids, strict=False):
            if call_id is not None:
                part["id"] = result["tool_call_id"] = call_id
        before = [*self._messages, {"role": "assistant", "content": text, "tool_calls": parts}]
        self._messages = [*before, *results]
        try:
            merged = self._builder.merge_context_tokens(before, self._messages, self.ids, tools=self._tools)
        except Exception as error:  # a template may raise anything
            raise Unreplayable(f"the chat template cannot add a tool's output: {str(error)[:200]}") from error
        self._adopt_merge(merged)

    def add_trace(self, trace: Turns, output_limit: int | None = None, side: str = "middle") -> None:
        """Appends all of a trace's turns and tool outputs, for where no agent's parser is at hand to find the calls."""
        for step in trace.steps:
            self.call(step)
            calls = step.calls or [Call("".join(groups), "{}") for groups in _NAME_IN_TEXT.findall(step.text)]
            outputs = [shortened(output, output_limit, side) for output in step.outputs]
            self.add_outputs("", calls[: len(outputs)], outputs)
        self.answer(trace.answer)

    def _add_assistant_tokens(self, ids: list[int]) -> list[int]:
        """Appends these tokens as an assistant turn, and returns them."""
        self.turns.append((self.ids, ids))
        self._adopt_merge(self._builder.merge_assistant_tokens(self.ids, ids))
        return ids

    def _adopt_merge(self, merged: Any) -> None:
        """Takes the tokens of the builder's merge as the current ones, and extends the mask to match."""
        self.ids, self.mask = merged.token_ids, self._builder.align_response_metadata(merged, self.mask)[0]


def align_log_probs(log_probs: Any, mask: Sequence[int]) -> list[float] | None:
    """Returns one log-probability for each response token, with 0 where it is masked, or None if the count is wrong.

    `log_probs` has a value for each token, or for each that the expert wrote.
    """
    if len(log_probs) == len(mask):
        return [value if own else 0.0 for value, own in zip(log_probs, mask, strict=True)]
    values = iter(log_probs)
    return [next(values) if own else 0.0 for own in mask] if len(log_probs) == sum(mask) else None
