"""Puts a row's question together from its columns: the system message, a story, the prompt and Alpaca's input."""

import re

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.prepare import images
from verl_brorl.prepare.layout import (
    UNIT,
)
from verl_brorl.text import prompts
from verl_brorl.text.cells import is_blank

_TOTAL = re.compile(
    r"\W*(?:(?:grand |sub-?)?totals?|sum|summe|gesamt|totaal|totale|average|mean|count|合计|总计)\W*", re.I
)
_NUMBER = re.compile(r"\d+(?:[., ]\d+)*")
_PART_OF_COURSE = re.compile(r"[\d.]+|[A-Z][a-z]{3,}[\w :&,.-]*|(?i:(?:unit|chapter|week) ?\d.*)")


def is_total_row(cells: Record, prompt: object) -> bool:
    """Returns whether the row is a spreadsheet's total: its prompt says only "Total", or its first cell does.

    The first cell counts only if the prompt asks nothing.
    """
    text = str(prompt or "")
    asks = re.search(r"[^\W\d]", text) or len(_NUMBER.findall(text)) > 1  # `2 + 3` may have the topic "sum"
    label = prompt if asks else next(iter(cells.values()))
    return isinstance(label, str) and bool(_TOTAL.fullmatch(label))


def require_plain_units(context: Record) -> None:
    """Refuses a `unit` column whose value may be a part of a course, such as "Algebra", and no unit of measure."""
    for name, cell in context.items():
        if UNIT.fullmatch(name) and not is_blank(cell) and _PART_OF_COURSE.fullmatch(str(cell).strip()):
            raise UsageError(
                f"the column {name} could hold the answer's unit or a part of a course, such as {str(cell)[:30]!r}. "
                f"Have the prompt ask for that unit with --context-column {name}, or pass --ignore-column {name}"
            )


def read_question(prompt: object, context: Record, system: object) -> list[prompts.Message]:
    """Returns the prompt as chat messages, with the context columns, the unit and the system message worked in."""
    messages = prompts.read_prompt(prompt)
    if not (asked := prompts.problem_text(messages)):
        return []
    if name := next((name for name, cell in context.items() if images.has_pixels(cell)), None):
        raise UsageError(f"the column {name} holds images, which are kept without a flag. Remove --context-column")
    texts = {name: str(cell).strip() for name, cell in context.items() if not is_blank(cell)}
    units = [texts.pop(name) for name in list(texts) if UNIT.fullmatch(name)]
    texts = {name: text for name, text in texts.items() if name == "input" or " ".join(text.split()) not in asked}
    messages = prompts.with_instruction(messages, texts.pop("input", ""))
    for unit in units:
        messages = prompts.with_instruction(messages, f"Give the answer in units of {unit}.")
    first = next(message for message in messages if message["role"] != "system")
    first["content"] = "\n\n".join([*texts.values(), first["content"]])
    if not is_blank(system) and messages[0]["role"] != "system":
        return prompts.with_system(messages, str(system).strip())
    return messages
