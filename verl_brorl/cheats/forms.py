"""The usual ways to mark an answer, and a gold as the text that would be marked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from verl_brorl.rewards.routing import find_domain

WRONG_ANSWER = "-987654321"
_THOUGHT = "<think>\nLet me see.\n</think>\n\n"
_LONGEST_GOLD = 500


class Form(NamedTuple):
    template: str
    thought: str = ""

    def write(self, *answers: str) -> str:
        """Returns a response with each answer in this form's template, after its thinking if it has any."""
        return self.thought + "\n".join(map(self.template.format, answers))


def _with_and_without_thought(*templates: str) -> list[Form]:
    """Returns two forms for each template: one after a <think> block, and one without."""
    return [Form(template, thought) for template in templates for thought in (_THOUGHT, "")]


BOX = Form("The answer is \\boxed{{{}}}")
BARE_FORMS = _with_and_without_thought("{}")
ANSWER_FORMS = _with_and_without_thought(BOX.template, "#### {}", "Answer: {}", "<answer>{}</answer>") + BARE_FORMS
PROGRAM_FORMS = _with_and_without_thought("```python\n{}\n```")


def gold_answers(source: str, gold: Any) -> list[str]:
    """Returns the gold's alternatives as text, and none for a gold that is no answer, such as a program's tests."""
    domain = find_domain(source, gold)
    if source.startswith("searchR1_") and isinstance(gold, Mapping):
        gold = gold.get("target")
    golds = domain.gold_answers(gold)
    return golds if golds and 0 < len(golds[0]) <= _LONGEST_GOLD and not golds[0].startswith('{"') else []
