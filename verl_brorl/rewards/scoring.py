"""The function that verl calls for each response."""

import math
from collections.abc import Mapping
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.rewards.domains import spec_of
from verl_brorl.rewards.scorers import call_scorer, find_scorer
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, result

_DEFAULT = RewardOptions()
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
    options = RewardOptions(require_think_end, timeout_s, memory_mb)
    _check_options(options, kwargs)
    scorer = find_scorer(data_source, scorers) or spec_of(data_source)
    if isinstance(scorer, RewardSpec):
        return scorer.score(solution_str, ground_truth, extra_info, options)
    return result(*call_scorer(scorer, data_source, solution_str, ground_truth, extra_info, **kwargs))


def _check_options(options: RewardOptions, others: Mapping[str, Any]) -> None:
    limits = options._asdict()
    require_think_end = limits.pop("require_think_end")
    if unknown := sorted(others.keys() - _PASSED_BY_VERL):
        raise UsageError(
            f"unknown option in reward_kwargs: {', '.join(unknown)}. "
            "The math reward takes require_think_end, scorers, timeout_s and memory_mb"
        )
    if not isinstance(require_think_end, bool):
        raise UsageError(f"reward_kwargs.require_think_end must be true or false, not {require_think_end!r}")
    for name, value in limits.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"reward_kwargs.{name} must be a positive number, not {value!r}")
