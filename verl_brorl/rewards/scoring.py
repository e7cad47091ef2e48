"""The reward, as verl calls it for each response."""

import math
from collections.abc import Mapping
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.rewards.routing import (
    VERLS_MEMORY_MB,
    call_scorer,
    find_domain,
    find_scorer,
    require_fit,
    sandbox_arguments,
)
from verl_brorl.rewards.spec import RewardOptions, RewardSpec, result
from verl_brorl.rewards.thinking import ends_thinking

_DEFAULT = RewardOptions()
_OPTIONS = (
    "require_think_end, scorers, timeout_s, memory_mb, partial_credit, right_at, unconfined_code and sandbox_fusion"
)
_PASSED_BY_VERL = {"reward_router_address", "reward_model_tokenizer"}

TIMEOUT_S = 120.0  # as brorl.rollout.reward_timeout_s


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
    partial_credit: bool = False,
    right_at: float = 1.0,
    unconfined_code: bool = False,
    sandbox_fusion: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> dict[str, float]:
    """Score a response to a math problem, a programming task or a Reasoning Gym puzzle. The gold's form says which.

    Every result has the keys `score`, `acc`, `verifier_timeout` and `verifier_error`. Safe to call from threads.
    If a sandbox fails, it raises.

    Args:
        require_think_end: a response without `</think>` scores 0.
        scorers: patterns of data sources that go to `verl`, to `path.py:function` or to `pkg://module:function`.
        timeout_s, memory_mb: what one symbolic comparison, or one test of a program, may use.
        partial_credit: a program's score is the share of the tests that it passes.
        right_at: the `acc`, or else the score, from which a scorer's result is right. A run passes `brorl.right_at`.
        unconfined_code: lets verl's scorers run a model's text outside a sandbox. A run passes its setting.
        sandbox_fusion: verl's `reward.sandbox_fusion`. Without a `url` there, programs run in a sandbox here.
    """
    if unknown := sorted(kwargs.keys() - _PASSED_BY_VERL):
        raise UsageError(f"unknown option in reward_kwargs: {', '.join(unknown)}. The reward takes {_OPTIONS}")
    service = sandbox_fusion or {}
    options = _validated_options(RewardOptions(require_think_end, timeout_s, memory_mb, partial_credit), service)
    scorer = find_scorer(data_source, scorers) or find_domain(data_source, ground_truth)
    if require_think_end and not ends_thinking(solution_str):
        return result(0.0, 0.0)
    if isinstance(scorer, RewardSpec):
        require_fit(scorer, data_source, ground_truth)
        return scorer.score(solution_str, ground_truth, extra_info, options)
    kwargs |= sandbox_arguments(scorer, data_source, service, unconfined_code is True)
    return result(*call_scorer(scorer, right_at, data_source, solution_str, ground_truth, extra_info, **kwargs))


def require_scorable(data_source: Any, ground_truth: Any, **reward_kwargs: Any) -> None:
    """Raises `UsageError` if `compute_score`, with these options, could score no response to this row."""
    scorers = reward_kwargs.get("scorers")
    service = reward_kwargs.get("sandbox_fusion") or {}
    scorer = find_scorer(data_source, scorers) or find_domain(data_source, ground_truth)
    if isinstance(scorer, RewardSpec):
        require_fit(scorer, data_source, ground_truth)
        limits = {name: reward_kwargs[name] for name in ("timeout_s", "memory_mb") if name in reward_kwargs}
        scorer.require_tools(ground_truth, _validated_options(RewardOptions(**limits), service))
    else:
        sandbox_arguments(scorer, data_source, service, reward_kwargs.get("unconfined_code") is True)


def required_tools(data_source: Any, ground_truth: Any, scorers: Mapping[str, Any] | None) -> str | None:
    """Returns the name of what a node needs to score this row besides the package, such as a sandbox, or None.

    `require_scorable` of one row with that name tries it.
    """
    scorer = find_scorer(data_source, scorers) or find_domain(data_source, ground_truth)
    tools = scorer.tools(ground_truth) if isinstance(scorer, RewardSpec) else None
    return tools or ("the scorers' files" if scorers else None)  # every row loads them all


def _validated_options(options: RewardOptions, service: Mapping[str, Any]) -> RewardOptions:
    """Validates the options, and returns them with the SandboxFusion service's URL and limits filled in."""
    for name in "require_think_end", "partial_credit":
        if not isinstance(value := getattr(options, name), bool):
            raise UsageError(f"reward_kwargs.{name} must be true or false, not {value!r}")
    for name in "timeout_s", "memory_mb":
        value = getattr(options, name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"reward_kwargs.{name} must be a positive number, not {value!r}")
    limit = service.get("memory_limit_mb", VERLS_MEMORY_MB)
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise UsageError(f"reward.sandbox_fusion.memory_limit_mb must be a positive number, not {limit!r}")
    # Of the two limits, the one that the user has changed applies.
    if limit != VERLS_MEMORY_MB or (service.get("url") and options.memory_mb == _DEFAULT.memory_mb):
        options = options._replace(program_memory_mb=int(limit))
    if not service.get("url"):
        return options
    return options._replace(sandbox_url=service["url"], sandbox_max_concurrent=service.get("max_concurrent", 64))
