"""The function that verl calls for each response."""

import math
from collections.abc import Mapping
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.rewards.extraction import extract_answer
from verl_brorl.rewards.golds import UnusableGold, read_golds
from verl_brorl.rewards.judging import judge
from verl_brorl.rewards.routing import call_scorer, find_scorer
from verl_brorl.rewards.verdicts import Limits, Verdict, best

_DEFAULT = Limits()
_PASSED_BY_VERL = {"reward_router_address", "reward_model_tokenizer"}


def compute_score(
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    require_think_end: bool = False,
    scorers: Mapping[str, Any] | None = None,
    timeout_s: float = _DEFAULT.timeout_s,
    memory_mb: int = _DEFAULT.memory_mb,
    **kwargs: Any,
) -> dict[str, float]:
    """Score 1 if the response's final answer equals the gold, or one of a list of golds, and otherwise 0.

    Every result has the keys `score`, `acc`, `verifier_timeout` and `verifier_error`. Safe to call from threads.

    Args:
        require_think_end: a response without `</think>` scores 0.
        scorers: patterns of data sources that go to `verl`, to `path.py:function` or to `pkg://module:function`.
        timeout_s, memory_mb: what one symbolic comparison may use.
    """
    limits = Limits(timeout_s, memory_mb)
    _check_options(require_think_end, limits, kwargs)
    if scorer := find_scorer(data_source, scorers):
        score, acc = call_scorer(scorer, data_source, solution_str, ground_truth, extra_info, **kwargs)
        return _result(score, acc)
    thinking = require_think_end and "</think>" not in solution_str
    verdict = _verdict(None if thinking else extract_answer(solution_str), ground_truth, limits)
    right = float(verdict is Verdict.RIGHT)
    return _result(right, right, verdict)


def _verdict(answer: str | None, ground_truth: Any, limits: Limits) -> Verdict:
    try:
        golds = read_golds(ground_truth)
    except UnusableGold:
        return Verdict.ERROR  # one bad row must not stop a run, nor pass for a hard problem
    verdicts: list[Verdict] = []
    for gold in golds:
        if answer is not None and Verdict.RIGHT not in verdicts:
            verdicts.append(judge(gold, answer, limits))
    return best(verdicts)


def _result(score: float, acc: float, verdict: Verdict | None = None) -> dict[str, float]:
    return {
        "score": score,
        "acc": acc,
        "verifier_timeout": float(verdict is Verdict.OVER_LIMIT),
        "verifier_error": float(verdict is Verdict.ERROR),
    }


def _check_options(require_think_end: Any, limits: Limits, others: Mapping[str, Any]) -> None:
    if unknown := sorted(others.keys() - _PASSED_BY_VERL):
        raise UsageError(
            f"unknown option in reward_kwargs: {', '.join(unknown)}. "
            "The math reward takes require_think_end, scorers, timeout_s and memory_mb"
        )
    if not isinstance(require_think_end, bool):
        raise UsageError(f"reward_kwargs.require_think_end must be true or false, not {require_think_end!r}")
    for name, value in limits._asdict().items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"reward_kwargs.{name} must be a positive number, not {value!r}")
