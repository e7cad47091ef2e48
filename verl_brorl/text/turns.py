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
    name: str
    arguments: str  # JSON

    def as_message_part(self, parsed: bool = False) -> dict[str, Any]:
        """Parquet needs the arguments as text, and most chat templates need them parsed."""
        arguments = json_or_text(self.arguments) if parsed else self.arguments
        return {"type": "function", "function": {"name": self.name, "arguments": arguments}}

    def as_hermes(self) -> str:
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


def is_sound(trace: Trace | None) -> bool:
    return bool(trace) and not (isinstance(trace, Turns) and trace.flaw)


def answer_of(trace: Trace) -> str:
    return trace if isinstance(trace, str) else trace.answer


def text_of(trace: Trace) -> str:
    """About what the reward reads, for where no chat template is at hand. It reads a tool's output too."""
    if isinstance(trace, str):
        return trace
    parts = [part for step in trace.steps for part in (step.text, *map(Call.as_hermes, step.calls), *step.outputs)]
    return "\n".join([*filter(None, parts), trace.answer])


def as_messages(trace: Trace) -> list[dict[str, Any]]:
    """`read_messages` reads these back, also from a list that holds several traces."""
    messages: list[dict[str, Any]] = []
    for step in () if isinstance(trace, str) else trace.steps:
        calls = {"tool_calls": [call.as_message_part() for call in step.calls]} if step.calls else {}
        messages.append({"role": "assistant", "content": step.text} | calls)
        messages += [{"role": "tool", "content": output} for output in step.outputs]
    return [*messages, {"role": "assistant", "content": answer_of(trace)}]


def read_text(text: str) -> Trace:
    if _OUTPUT_IN_TEXT.search(text):
        return Turns((), text, "a tool's output is inside the assistant's text, not in a message of its own")
    return text if text.strip() else ""


def read_messages(messages: Sequence[Message], prompt: Sequence[Message] | None = None) -> list[Trace]:
    """What follows the last user turn. The rest must repeat `prompt`, since no user speaks during a rollout."""
    start = after_last_question(messages)
    if start and prompt is not None:
        if _assistant_turns(messages[:start]) > _assistant_turns(prompt):
            flaw = "a user or system turn comes in the middle of it"
            return [Turns((), answer_of(trace), flaw) for trace in _traces(messages[start:])]
        # A prompt may itself end in a call and its output.
        roles = [role_of(message) for message in prompt[after_last_question(prompt) :]]
        if roles[-1:] == ["tool"] and roles == [role_of(message) for message in messages[start : start + len(roles)]]:
            start += len(roles)
    return list(_traces(messages[start:]))


def after_last_question(messages: Sequence[Message]) -> int:
    places = (place for place, each in enumerate(messages, 1) if role_of(each) not in ("assistant", "tool"))
    return max(places, default=0)


def role_of(message: Message) -> str:
    role, content = str(message.get("role") or "assistant").lower(), message.get("content")
    # Qwen's and Hermes's data give a tool's output as a user turn.
    return "tool" if role in TOOL_ROLES or (role == "user" and _unwrapped(content)) else role


def _assistant_turns(messages: Sequence[Message]) -> int:
    return sum(role_of(message) == "assistant" for message in messages)


def _traces(messages: Sequence[Message]) -> Iterator[Trace]:
    """An assistant turn that calls nothing ends a trace."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if role_of(message) == "assistant":
            turns.append((message, []))
        elif turns:
            turns[-1][1].append(message)
        else:
            turns.append(({"content": ""}, [message]))
    steps: list[Step] = []
    flaw = None
    for message, results in turns:
        text, calls = _message_text(message), _calls(message)
        if not (calls or results):
            flaw = flaw or (None if text.strip() else "it has no answer after its last tool output")
            yield Turns(tuple(steps), text, flaw) if steps else read_text(text)
            steps, flaw = [], None
            continue
        steps.append(Step(text, read_calls(message), _outputs(results, calls)))
        if not results:
            flaw = "a tool call has no output"
        elif not (calls or text.strip()):
            flaw = "a tool's output follows no call"
        elif any(map(_has_media, results)):
            flaw = "a tool's output is not text"
    if steps:
        yield Turns(tuple(steps), "", flaw or "it has no answer after its last tool output")


def read_calls(message: Message) -> tuple[Call, ...]:
    return tuple(map(_call, _calls(message)))


def _calls(message: Message) -> list[Message]:
    calls = message.get("tool_calls")
    calls = without_nulls(json_or_text(message.get("function_call") if calls is None else calls) or [])
    calls = [calls] if isinstance(calls, Mapping) else calls
    if not (isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls)):
        raise UsageError(f"an expert message's tool_calls must be a list of calls, not {calls!r:.40}")
    return calls


def _call(call: Message) -> Call:
    function = call.get("function", call)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UsageError(f"an expert's tool call needs a name, but is {call!r:.60}")
    arguments = function.get("arguments") or {}
    return Call(function["name"], arguments if isinstance(arguments, str) else _as_json(arguments))


def _outputs(results: list[Message], calls: list[Message]) -> tuple[str, ...]:
    """In the order of the calls, which is the agent's."""
    ids = [call.get("id") for call in calls]
    if all(result.get("tool_call_id") in ids for result in results):
        results = sorted(results, key=lambda result: ids.index(result.get("tool_call_id")))
    texts = [_content(result) for result in results]
    return tuple(output for text in texts for output in _unwrapped(text) or [text])


def _unwrapped(content: Any) -> list[str]:
    is_wrapped = isinstance(content, str) and not _WRAPPED_OUTPUT.sub("", content).strip()
    return _WRAPPED_OUTPUT.findall(content) if is_wrapped else []


def _has_media(message: Message) -> bool:
    content = message.get("content")
    return not isinstance(content, str | None) and any(part.get("type") not in ("text", None) for part in content)


def _message_text(message: Message) -> str:
    content = _content(message) if "content" in message or not _calls(message) else ""
    reasoning = _text(message, "reasoning_content")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}" if reasoning else content


def _content(message: Message) -> str:
    if "content" not in message:
        raise UsageError(f"an expert message needs a 'content' field, but has only {sorted(message)}")
    content = "" if message["content"] is None else message["content"]
    if isinstance(content, str):
        return content
    if not (hasattr(content, "__iter__") and all(isinstance(part, Mapping) for part in content)):
        raise UsageError(f"an expert message's content must be text or a list of parts, not {content!r:.40}")
    return "".join(_text(part, "text") for part in content)


def _text(fields: Message, name: str) -> str:
    if not isinstance(text := fields.get(name), str | None):
        raise UsageError(f"an expert message's {name} must be text, not {type(text).__name__}")
    return text or ""


def without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def json_or_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _as_json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda item: item.item() if isinstance(item, np.generic) else str(item)
    )
