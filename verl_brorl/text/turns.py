"""Reads a list of messages as traces, each of one turn or of several with a tool's output between them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_brorl.errors import UsageError

Message = Mapping[str, Any]

TOOL_ROLES = frozenset({"tool", "function", "observation", "ipython", "tool_response"})
_WRAPPED_OUTPUT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)
_OUTPUT_IN_TEXT = re.compile(r"</tool_call>.{0,40}<tool_response>", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """One call of a tool."""

    name: str
    arguments: str  # JSON

    def as_message_part(self, parsed: bool = False) -> dict[str, Any]:
        """Returns the call as an entry of a message's `tool_calls`, with its arguments `parsed` or as JSON text.

        Parquet needs the arguments as text, and most chat templates need them parsed.
        """
        arguments = json_or_text(self.arguments) if parsed else self.arguments
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}

    def as_hermes(self) -> str:
        """Returns the call as text in the Hermes format, between `<tool_call>` tags."""
        return f"<tool_call>\n{_as_json(self.as_message_part(parsed=True)['function'])}\n</tool_call>"


@dataclass(frozen=True)
class Step:
    """A turn that calls tools, and what they return. `calls` is empty where the text holds them."""

    text: str
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Turns:
    """A trace that is more than one text."""

    steps: tuple[Step, ...]
    answer: str
    flaw: str | None = None  # why no rollout could be this, whatever the settings


Trace = str | Turns


def is_usable_trace(trace: Trace | None) -> bool:
    """Says whether the trace is not empty, and has no flaw that would rule it out as a rollout."""
    return bool(trace) and not (isinstance(trace, Turns) and trace.flaw)


def final_turn_text(trace: Trace) -> str:
    """Returns the text of the trace's final turn."""
    return trace if isinstance(trace, str) else trace.answer


def trace_as_text(trace: Trace) -> str:
    """Returns the whole trace as one text, tool calls and outputs included.

    That is about what the reward reads, for where no chat template is at hand.
    """
    if isinstance(trace, str):
        return trace
    parts = [part for step in trace.steps for part in (step.text, *map(Call.as_hermes, step.calls), *step.outputs)]
    return "\n".join([*filter(None, parts), trace.answer])


def as_messages(trace: Trace) -> list[dict[str, Any]]:
    """Returns the trace as assistant and tool messages. `read_messages` reads them back, even several traces."""
    messages: list[dict[str, Any]] = []
    for step in () if isinstance(trace, str) else trace.steps:
        calls = {"tool_calls": [call.as_message_part() for call in step.calls]} if step.calls else {}
        messages.append({"role": "assistant", "content": step.text} | calls)
        messages += [{"role": "tool", "content": output} for output in step.outputs]
    return [*messages, {"role": "assistant", "content": final_turn_text(trace)}]


def read_text(text: str) -> Trace:
    """Returns a text as a trace: '' if it is blank, and marked as flawed if a tool's output is inside it."""
    if _OUTPUT_IN_TEXT.search(text):
        return Turns((), text, "a tool's output is inside the assistant's text, not in a message of its own")
    return text if text.strip() else ""


def read_messages(messages: Sequence[Message], prompt: Sequence[Message] | None = None) -> list[Trace]:
    """Returns the traces that follow a conversation's last user turn.

    What comes before must repeat `prompt`, since no user speaks during a rollout.
    """
    start = after_last_question(messages)
    if start and prompt is not None:
        if _count_assistant_turns(messages[:start]) > _count_assistant_turns(prompt):
            flaw = "a user or system turn comes in the middle of it"
            return [Turns((), final_turn_text(trace), flaw) for trace in _split_into_traces(messages[start:])]
        # A prompt may itself end in a call and its output.
        roles = [message_role(message) for message in prompt[after_last_question(prompt) :]]
        if roles[-1:] == ["tool"] and roles == [
            message_role(message) for message in messages[start : start + len(roles)]
        ]:
            start += len(roles)
    return list(_split_into_traces(messages[start:]))


def after_last_question(messages: Sequence[Message]) -> int:
    """Returns the index after the last user or system message, or 0 if there is none."""
    places = (place for place, each in enumerate(messages, 1) if message_role(each) not in ("assistant", "tool"))
    return max(places, default=0)


def message_role(message: Message) -> str:
    """Returns the message's role in lower case, and "tool" for every form of a tool's output."""
    role, content = str(message.get("role") or "assistant").lower(), message.get("content")
    # Qwen's and Hermes's data give a tool's output as a user turn.
    return "tool" if role in TOOL_ROLES or (role == "user" and _unwrap_tool_responses(content)) else role


def _count_assistant_turns(messages: Sequence[Message]) -> int:
    return sum(message_role(message) == "assistant" for message in messages)


def _split_into_traces(messages: Sequence[Message]) -> Iterator[Trace]:
    """Yields the traces in a run of assistant and tool messages. An assistant turn that calls nothing ends a trace."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message_role(message) == "assistant":
            turns.append((message, []))
        elif turns:
            turns[-1][1].append(message)
        else:
            turns.append(({"content": ""}, [message]))
    steps: list[Step] = []
    flaw = None
    for message, results in turns:
        text, calls = _text_with_reasoning(message), _raw_tool_calls(message)
        if not (calls or results):
            flaw = flaw or (None if text.strip() else "it has no answer after its last tool output")
            yield Turns(tuple(steps), text, flaw) if steps else read_text(text)
            steps, flaw = [], None
            continue
        steps.append(Step(text, read_calls(message), _tool_outputs(results, calls)))
        if not results:
            flaw = "a tool call has no output"
        elif not (calls or text.strip()):
            flaw = "a tool's output follows no call"
        elif any(map(_has_media, results)):
            flaw = "a tool's output is not text"
    if steps:
        yield Turns(tuple(steps), "", flaw or "it has no answer after its last tool output")


def read_calls(message: Message) -> tuple[Call, ...]:
    """Returns the message's tool calls, each with its name and its arguments as JSON."""
    return tuple(map(_parse_call, _raw_tool_calls(message)))


def _raw_tool_calls(message: Message) -> list[Message]:
    """Returns the message's `tool_calls` or `function_call` as a list of dicts, or raises a UsageError."""
    calls = message.get("tool_calls")
    calls = without_nulls(json_or_text(message.get("function_call") if calls is None else calls) or [])
    calls = [calls] if isinstance(calls, Mapping) else calls
    if not (isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls)):
        raise UsageError(f"an expert message's tool_calls must be a list of calls, not {calls!r:.40}")
    return calls


def _parse_call(call: Message) -> Call:
    """Returns a tool call's dict as a Call, or raises a UsageError if it has no name."""
    function = call.get("function", call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UsageError(f"an expert's tool call needs a name, but is {call!r:.60}")
    arguments = function.get("arguments") or {}
    return Call(function["name"], arguments if isinstance(arguments, str) else _as_json(arguments))


def _tool_outputs(results: list[Message], calls: list[Message]) -> tuple[str, ...]:
    """Returns the texts of the tools' messages in the order of the calls, which is the agent's."""
    ids = [call.get("id") for call in calls]
    if all(result.get("tool_call_id") in ids for result in results):
        results = sorted(results, key=lambda result: ids.index(result.get("tool_call_id")))
    texts = [_content_text(result) for result in results]
    return tuple(output for text in texts for output in _unwrap_tool_responses(text) or [text])


def _unwrap_tool_responses(content: Any) -> list[str]:
    """Returns the texts within `<tool_response>` tags if the content is nothing but those, and otherwise none."""
    is_wrapped = isinstance(content, str) and not _WRAPPED_OUTPUT.sub("", content).strip()
    return _WRAPPED_OUTPUT.findall(content) if is_wrapped else []


def _has_media(message: Message) -> bool:
    """Says whether the message's content has a part that is not text."""
    content = message.get("content")
    return not isinstance(content, str | None) and any(part.get("type") not in ("text", None) for part in content)


def _text_with_reasoning(message: Message) -> str:
    """Returns the message's content, after its `reasoning_content` in `<think>` tags if it has any."""
    content = _content_text(message) if "content" in message or not _raw_tool_calls(message) else ""
    reasoning = _text_field(message, "reasoning_content")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}" if reasoning else content


def _content_text(message: Message) -> str:
    """Returns the message's content as one text, or raises a UsageError if it is missing or malformed."""
    if "content" not in message:
        raise UsageError(f"an expert message needs a 'content' field, but has only {sorted(message)}")
    content = "" if message["content"] is None else message["content"]
    if isinstance(content, str):
        return content
    if not (hasattr(content, "__iter__") and all(isinstance(part, Mapping) for part in content)):
        raise UsageError(f"an expert message's content must be text or a list of parts, not {content!r:.40}")
    return "".join(_text_field(part, "text") for part in content)


def _text_field(fields: Message, name: str) -> str:
    """Returns the named field as text, with '' for a null, or raises a UsageError if it is something else."""
    if not isinstance(text := fields.get(name), str | None):
        raise UsageError(f"an expert message's {name} must be text, not {type(text).__name__}")
    return text or ""


def without_nulls(value: Any) -> Any:
    """Returns the value without the null entries of its dicts, at any depth, and with its arrays as lists.

    Parquet gives each object of a column the keys of all the others, as nulls.
    """
    if isinstance(value, Mapping):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def json_or_text(value: Any) -> Any:
    """Parses a text as JSON if it is valid, and turns an array into a list. Any other value stays as it is."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _as_json(value: Any) -> str:
    """Returns the value as JSON text, which may hold numpy's scalars."""
    return json.dumps(
        value, ensure_ascii=False, default=lambda item: item.item() if isinstance(item, np.generic) else str(item)
    )
