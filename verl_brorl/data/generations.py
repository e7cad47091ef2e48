"""A row's candidate traces, and the choice of complete and correct ones among them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from verl_brorl.data.cells import as_list, decoded
from verl_brorl.data.layout import is_blank
from verl_brorl.data.prompts import Message, as_chat
from verl_brorl.errors import UsageError
from verl_brorl.rollout.traces import read_traces
from verl_brorl.rollout.turns import Trace, answer_of, json_or_text, text_of

_FALSE = frozenset({"false", "no", "n", "f", "0", "0.0", "-1", "-1.0", "wrong", "incorrect", "falsch", "faux", "falso"})


@dataclass(frozen=True)
class Generation:
    trace: Trace
    flaw: str | None = None  # why it cannot be an expert, as far as is known without the reward


def read_cell(cell: Any, prompt: list[Message] | None = None, strip: bool = True) -> list[Trace]:
    if isinstance(cell, str) and '"tool_calls"' in cell and isinstance(decoded(cell), list):
        cell = json_or_text(cell)  # `decoded` keeps 0.5 as text, which would change a call's arguments
    cell = as_chat(decoded(cell))
    # A number is a bare answer in a column called `solution`, not a trace.
    traces = [] if isinstance(cell, int | float) else read_traces(cell, prompt)
    return [trace.strip() if strip and isinstance(trace, str) else trace for trace in traces]


def read_generations(answers: list[Trace], thinking: Any, correct: Any, complete: Any) -> list[Generation]:
    """`thinking` and the two flags are cells with one entry for each answer, or blank."""
    thoughts = list(map(answer_of, read_cell(thinking))) if not is_blank(thinking) else []
    answers = answers or [""] * len(thoughts)
    if not any(answers) and not any(thoughts):
        return []
    columns = zip(
        answers,
        _one_each(thoughts, len(answers), "thinking"),
        _one_each(as_list(correct), len(answers), "correct"),
        _one_each(as_list(complete), len(answers), "complete"),
        strict=True,
    )
    return [_generation(*entries) for entries in columns]


def pick(generations: list[Generation], count: int, rewarded: Callable[[str], bool]) -> tuple[list[Trace], str | None]:
    """The first `count` distinct sound traces; and, if there is none, what was wrong with the best candidate."""
    picked: list[Trace] = []
    flaw = None
    for generation in generations:
        if len(picked) == count:
            break
        if generation.flaw:
            flaw = flaw or generation.flaw
        elif generation.trace not in picked:
            if rewarded(text_of(generation.trace)):
                picked.append(generation.trace)
            else:
                flaw = "the reward rejects it"
    return picked, None if picked else flaw


def _generation(trace: Trace, thought: str | None, correct: Any, complete: Any) -> Generation:
    is_blank_answer = not answer_of(trace)
    if isinstance(trace, str):
        trace = _join_thinking(thought, trace)
    elif trace.flaw:
        return Generation(trace, trace.flaw)
    else:
        first, *others = trace.steps
        trace = replace(trace, steps=(replace(first, text=_join_thinking(thought, first.text)), *others))
    if _is_false(complete):
        return Generation(trace, "flagged as incomplete")
    if _is_false(correct):
        return Generation(trace, "flagged as wrong")
    if is_blank_answer or answer_of(trace).rfind("<think>") > answer_of(trace).rfind("</think>"):
        return Generation(trace, "cut off before its answer")
    return Generation(trace)


def _join_thinking(thought: str | None, answer: str) -> str:
    if not thought or "</think>" in answer:
        return answer
    thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def _one_each(entries: list[Any], count: int, part: str) -> list[Any]:
    if all(map(is_blank, entries)):
        return [None] * count
    if len(entries) != count:
        raise UsageError(
            f"there are {count} generation(s) but {len(entries)} entries in the {part} column. "
            f"Name the column that describes them with --{part}-column, or ignore it with --{part}-column ''"
        )
    return entries


def _is_false(flag: Any) -> bool:
    return flag is not None and str(flag).strip().casefold() in _FALSE
