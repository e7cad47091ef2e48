"""Where a model's thinking ends. Nothing inside it is an answer, in any domain."""

import re
from typing import Any

_PROMPT_END = 32  # tokens, which hold any opening tag
_NAMES = "(?:seed:)?(?:think(?:ing)?|thought|reasoning)"
_OPENS = re.compile(rf"<{_NAMES}>|\[THINK\]|<\|begin_of_thought\|>|◁think▷")
_ENDS_OPEN = re.compile(rf"(?:{_OPENS.pattern})\Z")
_CLOSES = re.compile(rf"</{_NAMES}>|\[/THINK\]|<\|end_of_thought\|>|◁/think▷")


def opens_thinking(prompt: str) -> bool:
    """Whether the chat template has already written the response's opening tag."""
    return bool(_ENDS_OPEN.search(prompt.rstrip()[-64:]))


def ends_thinking(response: str) -> bool:
    return bool(_CLOSES.search(response))


def after_thinking(response: str) -> str:
    """The text after the last closing tag. Empty if the response is still thinking there."""
    visible = _CLOSES.split(response)[-1]
    return "" if _OPENS.search(visible) else visible


def is_still_thinking(tokenizer: Any, prompt_ids: Any, response_ids: Any) -> bool:
    """Whether the prompt has opened the thinking, and the response never closes it. Special tokens count as tags."""
    is_open = opens_thinking(tokenizer.decode(prompt_ids[-_PROMPT_END:]))
    return is_open and not ends_thinking(tokenizer.decode(response_ids))
