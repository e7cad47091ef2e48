"""A trace's turns and its tools' output, merged into one response by the builder that verl's `tool_agent` uses."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from verl_brorl.rollout.traces import TraceEncoder
from verl_brorl.rollout.turns import Call, Step, Turns

_NAME_IN_TEXT = re.compile(r'to=functions\.([\w.-]+)|<\|tool_call>call:([\w.-]+)|"name":\s*"([^"]+)"')


class Unreplayable(Exception):
    """The chat template cannot hold these turns."""


def shortened(output: str, limit: int | None, side: str) -> str:
    """A tool's output as `tool_agent` shows it to the model. Its tests hold the two together."""
    if limit is None or len(output) <= limit:
        return output
    head, tail = {"left": (0, limit), "right": (limit, None)}.get(side, (limit // 2, limit // 2))
    start = "" if side == "left" else f"{output[:head]}..."
    return f"{start}(truncated)" + ("" if tail is None else f"...{output[-tail:]}")


class Replay:
    """One response, built turn by turn. `mask` is 1 on what the expert wrote."""

    def __init__(
        self, encoder: TraceEncoder, builder: Any, messages: Sequence[Any], prompt_ids: list[int], tools: Any = None
    ) -> None:
        self._encoder, self._builder, self._tools = encoder, builder, tools
        self._messages, self._start = list(messages), len(prompt_ids)
        self.ids, self.mask = list(prompt_ids), list[int]()
        self.turns: list[tuple[list[int], list[int]]] = []  # each assistant turn's context, and its own tokens

    @property
    def response_ids(self) -> list[int]:
        return self.ids[self._start :]

    def call(self, step: Step, stop_ids: Collection[int] = ()) -> list[int]:
        return self._write(self._encoder.encode_step(self.ids, step, stop_ids))

    def answer(self, text: str) -> list[int]:
        return self._write(self._encoder.encode(self.ids, text))

    def add_outputs(self, text: str, calls: Sequence[Call], outputs: Sequence[str], ids: Sequence[Any] = ()) -> None:
        """`text` is the turn without its calls. `ids` are the model's own for those, in the formats that have any."""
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
        self._take(merged)

    def whole(self, trace: Turns, output_limit: int | None = None, side: str = "middle") -> None:
        """For where no agent's parser is at hand to find the calls."""
        for step in trace.steps:
            self.call(step)
            calls = step.calls or [Call("".join(groups), "{}") for groups in _NAME_IN_TEXT.findall(step.text)]
            outputs = [shortened(output, output_limit, side) for output in step.outputs]
            self.add_outputs("", calls[: len(outputs)], outputs)
        self.answer(trace.answer)

    def _write(self, ids: list[int]) -> list[int]:
        self.turns.append((self.ids, ids))
        self._take(self._builder.merge_assistant_tokens(self.ids, ids))
        return ids

    def _take(self, merged: Any) -> None:
        self.ids, self.mask = merged.token_ids, self._builder.align_response_metadata(merged, self.mask)[0]


def spread(log_probs: Any, mask: Sequence[int]) -> list[float] | None:
    """One value for each token of the response, from one for each or one for each that the expert wrote."""
    if len(log_probs) == len(mask):
        return [value if own else 0.0 for value, own in zip(log_probs, mask, strict=True)]
    values = iter(log_probs)
    return [next(values) if own else 0.0 for own in mask] if len(log_probs) == sum(mask) else None
