"""Where a model's thinking ends. Nothing inside it is an answer, in any domain."""

import re
from typing import Any

_PROMPT_END = 32  # tokens, which hold any opening tag
_NAMES = "(?:seed:)?(?:think(?:ing)?|thought|reasoning)"
_OPENING_TAGS = rf"<{_NAMES}>|\[THINK\]|<\|begin_of_thought\|>|<\|START_THINKING\|>|◁think▷|<\|channel>thought"
_OPENS = re.compile(rf"{_OPENING_TAGS}|<\|channel\|>(?:analysis|commentary)")
_ENDS_OPEN = re.compile(rf"(?:{_OPENING_TAGS})\Z")
_CLOSES = re.compile(
    rf"</{_NAMES}>|\[/THINK\]|<\|end_of_thought\|>|<\|END_THINKING\|>|◁/think▷|<channel\|>"
    r"|<\|channel\|>final(?:<\|message\|>)?"
)
# Without gpt-oss's special tokens, the names of its channels run into the text.
_BARE_ANALYSIS, _BARE_FINAL = re.compile("analysis[A-Z]"), "assistantfinal"
_HARMONY = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")  # other families end a turn with some of these


def opens_thinking(prompt: str) -> bool:
    """Returns whether the prompt ends in an opening tag such as `<think>`, as some chat templates write."""
    return bool(_ENDS_OPEN.search(prompt.rstrip()[-64:]))


def ends_thinking(response: str) -> bool:
    """Returns whether the response contains a tag that closes its thinking, such as `</think>`."""
    return bool(_CLOSES.search(response)) or _BARE_FINAL in response


def end_of_thinking(response: str) -> int:
    """Returns the index of the first tag that closes the thinking, or -1."""
    return closing.start() if (closing := _CLOSES.search(response)) else -1


def after_thinking(response: str) -> str:
    """Returns the text after the last closing tag, or "" if the response is still thinking there."""
    visible = _CLOSES.split(response)[-1].rpartition(_BARE_FINAL)[2]
    return "" if _OPENS.search(visible) or _BARE_ANALYSIS.match(visible) else visible


def is_still_thinking(tokenizer: Any, prompt_ids: Any, response_ids: Any) -> bool:
    """Returns whether the prompt opens the thinking and the response never closes it. Special tokens count as tags."""
    is_open = opens_thinking(tokenizer.decode(prompt_ids[-_PROMPT_END:]))
    return is_open and not ends_thinking(tokenizer.decode(response_ids))


class KeepsThinkingTags:
    """A tokenizer whose `decode` keeps the special tokens that mark the thinking, even when it skips the others."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        parts = _HARMONY if "<|channel|>" in special.values() else ("<|channel>",)
        tags = {n for n, text in special.items() if text in parts or _OPENS.match(text) or _CLOSES.match(text)}
        self._skipped = special.keys() - tags if tags else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def decode(self, ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        """Decodes the ids. With `skip_special_tokens`, those that mark the thinking are still kept."""
        if skip_special_tokens and self._skipped is not None:
            ids, skip_special_tokens = [number for number in map(int, ids) if number not in self._skipped], False
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, **options)
