"""Prompts as chat messages that ask for an answer in a form that the reward reads."""

import json
from collections.abc import Mapping
from typing import Any, TypeGuard

from verl_brorl.errors import UsageError
from verl_brorl.text.cells import is_blank, parse_cell
from verl_brorl.text.identity import has_media, question_text, without_instructions
from verl_brorl.text.turns import TOOL_ROLES, after_last_question, json_or_text, message_role

Message = dict[str, Any]

ASK_FOR_LETTER = "Please reason step by step, and put the letter of the right option within \\boxed{}."
ASK_FOR_LETTERS = "Please reason step by step, and put the letters of all right options within one \\boxed{}."
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_SHAREGPT_ROLES |= dict.fromkeys(TOOL_ROLES, "tool")


def read_prompt(cell: Any) -> list[Message]:
    """Returns a dataset's cell as a prompt of chat messages.

    Text becomes a user message. A conversation loses its closing turns: its answer and its use of tools.
    """
    cell = as_chat(parse_cell(cell))
    if is_blank(cell):
        return []
    if not isinstance(cell, list | dict | bytes):
        return [{"role": "user", "content": str(cell).strip()}]
    if _is_messages(cell) and message_role(cell[-1]) == "assistant":
        cell = without_trace(cell)
    if _is_messages(cell) and any(message.get("tool_calls") for message in cell):
        raise UsageError("the prompt's own turns call tools, which only a source in verl's format can keep")
    if not is_chat(cell):
        raise UsageError("the prompt is neither text nor a list of messages with a role and a content")
    if any(map(has_media, cell)):
        raise UsageError("the prompt holds an image, a video or a sound, which only a source in verl's format can keep")
    return [{"role": message["role"].lower(), "content": message_text(message)} for message in cell]


def without_trace(cell: Any) -> Any:
    """Returns a conversation up to its last user turn, and any other cell unchanged."""
    cell = as_chat(parse_cell(cell))
    return cell[: after_last_question(cell)] if _is_messages(cell) else cell


def _is_messages(cell: Any) -> TypeGuard[list[Message]]:
    """Says whether the cell is a list of dicts that each have a role, with or without content."""
    return isinstance(cell, list) and all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in cell)


def as_chat(cell: Any) -> Any:
    """Returns a list of dicts as messages with `role` and `content`, also from ShareGPT's form. Other cells stay."""
    if not (isinstance(cell, list) and all(isinstance(item, dict) for item in cell)):
        return cell
    messages: list[Message] = []
    for item in cell:
        message = {str(name).lower(): value for name, value in item.items()}
        if {"from", "value"} <= message.keys():
            _add_sharegpt_turn(messages, message)
        else:
            messages.append(message)
    return messages


def _add_sharegpt_turn(messages: list[Message], turn: Message) -> None:
    """Converts one ShareGPT turn, which may be a tool's call or output, and adds it to `messages`."""
    role, value = _SHAREGPT_ROLES.get(speaker := str(turn["from"]).lower(), speaker), turn["value"]
    if role not in ("system", "user", "assistant", "tool"):
        raise UsageError(
            f"a conversation has a turn from {speaker!r}. "
            "Only system, human, gpt, function_call and observation are read"
        )
    earlier_calls = (messages[-1].get("tool_calls") or []) if messages else []
    if speaker == "function_call":
        thought, closing, text = value.rpartition("</think>") if isinstance(value, str) else ("", "", value)
        if not isinstance(calls := json_or_text(text), dict | list):  # written as the model would
            calls, thought, closing = [], value, ""
        if not (messages and messages[-1].get("role") == "assistant"):  # otherwise these end that turn
            messages.append({"role": role, "content": ""})
        ending = f"{closing}\n\n" if closing else ""
        messages[-1]["content"] = (messages[-1]["content"] or "") + (thought or "") + ending
        messages[-1]["tool_calls"] = [*earlier_calls, *(calls if isinstance(calls, list) else [calls])]
    elif role == "tool":
        several = json_or_text(value)  # one observation answers parallel calls with a list
        outputs = several if isinstance(several, list) and len(several) == len(earlier_calls) > 1 else [value]
        texts = (output if isinstance(output, str) else json.dumps(output, ensure_ascii=False) for output in outputs)
        messages += [{"role": role, "content": text} for text in texts]
    else:
        messages.append(turn | {"role": role, "content": value})


def is_chat(cell: Any) -> TypeGuard[list[Message]]:
    """Says whether the cell is a list of messages that each have a role and a content."""
    return isinstance(cell, list) and all(
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and isinstance(message.get("content"), str | list)
        for message in cell
    )


def message_text(message: Message) -> str:
    """Returns a message's content as one text, with its parts joined."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text") or "" if isinstance(part, dict) else part) for part in content)


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Returns the messages with the instruction appended to the last one."""
    if not instruction:
        return messages
    *earlier, last = messages
    if not isinstance(last["content"], str):
        return [*earlier, {**last, "content": [*last["content"], {"type": "text", "text": instruction}]}]
    return [*earlier, {**last, "content": f"{last['content']}\n\n{instruction}"}]


def with_system(messages: list[Message], system: str) -> list[Message]:
    """Returns the messages with this system message in place of any other. An empty `system` only removes it."""
    rest = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *rest] if system else rest


def problem_text(messages: list[Message]) -> str:
    """Returns the problem alone: without the system message, common answer instructions and differences in spacing."""
    text = " ".join(message_text(message) for message in messages if message["role"] != "system")
    return " ".join(without_instructions(text).split())


def with_question(extra_info: Any, prompt: Any) -> dict[str, Any]:
    """Returns a row's `extra_info` with the `question`, from which the reward tells an answer that only repeats it."""
    known = dict(extra_info) if isinstance(extra_info, Mapping) else {}
    if isinstance(known.get("question"), str) and known["question"].strip():
        return known
    return known | {"question": without_instructions(question_text(prompt)).strip()}
