"""Notices when the reward pays one answer on many problems whose golds differ, which no right answer can do."""

import logging
from collections.abc import Sequence
from typing import Any

from cachetools import LRUCache

from verl_brorl.rewards import extract_answer
from verl_brorl.rows import Group
from verl_brorl.text.cells import cell
from verl_brorl.text.identity import fingerprint, gold_id

logger = logging.getLogger(__name__)

_SUSPECT_GOLDS = 8  # more than the spellings that one value has
_LAST_TOKENS, _SHOWN_CHARACTERS, _REMEMBERED_ANSWERS = 512, 200, 20_000


def describe_paid_answer(tokenizer: Any, response_ids: Any, prompt: dict[str, Any]) -> tuple[str, str]:
    """Returns a right response's answer and the id of its gold. A response that marks no answer stands for itself."""
    text = tokenizer.decode(response_ids[-_LAST_TOKENS:], skip_special_tokens=True)
    answer = extract_answer(text) or text.strip()
    if len(answer) > _SHOWN_CHARACTERS:
        answer = f"{answer[:_SHOWN_CHARACTERS]}... ({fingerprint(answer)})"
    return answer, gold_id(cell(prompt, "reward_model.ground_truth"))


class PaidAnswers:
    """The golds on which each answer has been scored right."""

    def __init__(self) -> None:
        self._golds = LRUCache[tuple[str, str], set[str]](_REMEMBERED_ANSWERS)  # by data source and answer
        self._warned_of: set[str] = set()

    def warn_of_reward_hacking(self, groups: Sequence[Group]) -> None:
        """Warns, once for each data source, if one answer has been scored right against many different golds."""
        for group in groups:
            if group.outcome.paid_answer and group.source not in self._warned_of:
                answer, gold = group.outcome.paid_answer
                golds = self._golds.setdefault((group.source, answer), set())
                golds.add(gold)
                if len(golds) >= _SUSPECT_GOLDS:
                    self._warned_of.add(group.source)
                    logger.warning(
                        "The answer %r has been paid on problems of %r with %d different golds, so the model may have "
                        "found a hole in the reward. `verl-brorl check` looks for such holes.",
                        *(answer, group.source, len(golds)),
                    )
