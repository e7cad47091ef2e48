"""What a domain such as math is to training, `prepare` and `check`, and the rules that all domains share."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from verl_brorl.rewards.math.extraction import extract_answer
from verl_brorl.rewards.thinking import ends_thinking

_ROUNDING = 1e-6

_QUOTED = r"""(['"])((?:(?!\1).)+)\1"""
_LIST_AS_TEXT = re.compile(rf"\[(?:{_QUOTED}(?:, ?)?)+\]")
_LONGEST_LIST_AS_TEXT = 2000  # keeps the pattern cheap


class RewardOptions(NamedTuple):
    """The keys of `reward_kwargs` that a domain may read."""

    require_think_end: bool = False
    timeout_s: float = 6.0  # what LiveCodeBench gives each test
    memory_mb: int = 512
    partial_credit: bool = False
    sandbox_url: str | None = None
    sandbox_max_concurrent: int = 64
    program_memory_mb: int | None = None  # in place of memory_mb, for what runs in a sandbox


@dataclass(frozen=True)
class RewardSpec:
    """All that the package knows of a reward domain. A new one is added to the table in `domains.py`."""

    name: str  # `prepare` writes it as a row's `ability`
    data_sources: tuple[str, ...]  # shell-style patterns
    # From a response, its gold, the row's extra_info and the options to a `result`.
    score: Callable[[str, Any, Any, RewardOptions], dict[str, float]]
    # Why no response can earn a gold, or None. Unless its second argument is true, it must be quick.
    gold_problem: Callable[[Any, bool], str | None]
    # From a prompt's text and a worked solution, or "", to the sentence that `prepare` adds to the prompt.
    instruction: Callable[[str, str], str]
    # Every sentence that `instruction` returns or has returned. Stored problem ids leave them out, so none may go.
    instructions: tuple[str, ...] = ()
    # From any gold's text to the part that enters a problem's id. None for all of it, and for other domains' golds.
    identifying_part: Callable[[str], str | None] = lambda gold: None
    # Whether a gold is this domain's by its form, whatever its data source is called.
    claims: Callable[[Any], bool] = lambda gold: False
    # Whether a gold is meant for this domain, in a form that it cannot read. The default domain refuses those too.
    resembles: Callable[[Any], bool] = lambda gold: False
    conversion_hint: str = ""  # a sentence for that refusal
    # Whether a response gives a final answer, right or wrong, outside its thinking.
    has_answer: Callable[[str], bool] = lambda response: extract_answer(response) is not None
    # From a gold to the answers that a right response could state. Empty if the gold holds none, as tests do not.
    gold_answers: Callable[[Any], list[str]] = lambda gold: read_golds(gold)
    reads_question: bool = False  # `score` does, so `prepare` copies it into extra_info
    gold_is_final_answer: bool = False  # which earns the reward in a box, after #### or in another usual form
    gold_is_tests: bool = False  # of a program, so `prepare` tries whether a constant passes them
    # Raises `UsageError` if this machine lacks what it takes to score a gold.
    require_tools: Callable[[Any, RewardOptions], None] = lambda gold, options: None
    # Golds for which this is equal need the same tools. None if the package itself is enough.
    tools: Callable[[Any], str | None] = lambda gold: None

    def accepts(self, response: str, gold: Any, extra_info: Any = None, **options: Any) -> bool:
        """Scores the response with these `RewardOptions`, and returns whether it is correct."""
        settings = RewardOptions(**options)
        if settings.require_think_end and not ends_thinking(response):
            return False
        outcome = self.score(response, gold, extra_info, settings)
        return is_right(outcome["score"], outcome["acc"])


def is_right(score: float, acc: float | None, right_at: float = 1.0) -> bool:
    """Returns whether `acc`, or else the score, reaches `right_at`, allowing for rounding as in 0.7 + 0.2 + 0.1.

    This is the one rule for every reward function, a user's too.
    """
    return (score if acc is None else acc) >= right_at - _ROUNDING * abs(right_at)


def result(score: float, acc: float, timed_out: bool = False, failed: bool = False) -> dict[str, float]:
    """Returns a reward's result as a dict. verl needs the same keys from every row of a batch, whatever its domain."""
    return {"score": score, "acc": acc, "verifier_timeout": float(timed_out), "verifier_error": float(failed)}


def read_golds(cell: Any) -> list[str]:
    """Returns the cell's answers as a list of strings. Nulls and nested values are left out."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str) and len(cell) <= _LONGEST_LIST_AS_TEXT and _LIST_AS_TEXT.fullmatch(cell):
        cell = [text.replace("\\\\", "\\") for _, text in re.findall(_QUOTED, cell)]  # a list that went through CSV
    is_list = isinstance(cell, Iterable) and not isinstance(cell, str | bytes | Mapping)
    items = cell if is_list else [cell]
    return [str(item).strip() for item in items if isinstance(item, str) or not isinstance(item, Iterable | None)]


def unwrap_gold(cell: Any) -> Any:
    """Returns the item of a list with one gold, and any other cell as it is.

    In a file where some math gold has alternatives, every gold is a list.
    """
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    return cell[0] if is_list and len(cell) == 1 else cell
