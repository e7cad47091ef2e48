"""A response earns 1 if its final answer equals the gold, or one of a list of golds."""

import re
from typing import Any

from verl_brorl.rewards.math.extraction import extract_answer
from verl_brorl.rewards.math.judging import judge
from verl_brorl.rewards.math.usable_golds import UnusableGold, gold_problem, usable_golds
from verl_brorl.rewards.math.verdicts import Limits, Verdict, best
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, result

ASK_FOR_BOX = "Please reason step by step, and put your final answer within \\boxed{}."
ASK_FOR_HASHES = 'Please reason step by step, and put your final answer on the last line, after "####".'
# Each form that the reward reads, around a placeholder or after a request. A number in a box is part of the problem.
_ALREADY_ASKS = re.compile(
    r"""\\boxed\{+\s*(?:\.\.\.|[A-Z]|\W?(?i:[a-z_ ]*(?:answer|result|letter))[\w ]*\W?)?\s*\}
      | (?i:\b(?:in|inside|within|using|use)\ (?:an?\ )?)[$`]?\\+boxed(?![{\w])
      | <answer>
      | ["'`]\#{4}\ ?[\w<>\[\]{} ]{0,30}["'`] | (?:after|with|by|format:?)\s+\#{4}(?!\#)
      | ["'`](?i:(?:final\ )?answer):[^\n"'`]{0,30}["'`]
      | (?i:answer):\ (?:\$|[<\[{])(?i:[a-z_ ]*(?:answer|letter|number))
    """,
    re.X,
)


def _score(response: str, ground_truth: Any, extra_info: Any, options: RewardOptions) -> dict[str, float]:
    verdict = _verdict(extract_answer(response), ground_truth, Limits(options.timeout_s, options.memory_mb))
    right = float(verdict is Verdict.RIGHT)
    return result(right, right, timed_out=verdict is Verdict.OVER_LIMIT, failed=verdict is Verdict.ERROR)


def _verdict(answer: str | None, ground_truth: Any, limits: Limits) -> Verdict:
    try:
        golds = usable_golds(ground_truth)
    except UnusableGold:
        return Verdict.ERROR  # one bad row must not stop a run, nor pass for a hard problem
    verdicts: list[Verdict] = []
    for gold in golds:
        if answer is not None and Verdict.RIGHT not in verdicts:
            verdicts.append(judge(gold, answer, limits))
    return best(verdicts)


def _instruction(prompt: str, worked_solution: str) -> str:
    """Asks for the form that the expert uses, so that its trace obeys the prompt. Empty if the prompt asks already."""
    if _ALREADY_ASKS.search(prompt):
        return ""
    last_line = worked_solution.rstrip().rpartition("\n")[2]
    return ASK_FOR_HASHES if "####" in last_line and "\\boxed" not in last_line else ASK_FOR_BOX


MATH = RewardSpec("math", ("*",), _score, gold_problem, _instruction)
