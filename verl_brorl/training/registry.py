"""Our estimators and policy losses under verl's names and signatures. Every `import verl` loads this: keep it light.

verl hands these no custom field, so they cover the policy's own tokens. `ranks.loss` adds the experts' term.
"""

import functools
import logging
from typing import Any

import ray
import torch
from ray.experimental.internal_kv import _internal_kv_put
from torch import Tensor
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, agg_loss, register_adv_est, register_policy_loss
from verl.utils.torch_functional import masked_mean

from verl_brorl import core
from verl_brorl.errors import UsageError
from verl_brorl.methods import ESTIMATORS, Estimator, Scores
from verl_brorl.methods.estimators import group_numbers

logger = logging.getLogger(__name__)


def claim_expert_warning() -> bool:
    """Returns True only to the first caller among all processes of the run, which may then warn of missing experts.

    A trainer with experts calls it first, so that no process warns.
    """
    if not ray.is_initialized():
        return True
    key = f"verl_brorl/expert_warning/{ray.get_runtime_context().get_job_id()}"
    return not _internal_kv_put(key, b"", overwrite=False)


@functools.cache
def warn_without_experts() -> None:
    """Warns once per run that a method made for expert traces trains on-policy without them."""
    if claim_expert_warning():
        logger.warning(
            "No experts are in use, so exploration, mis and luffy train on-policy. "
            "To use experts, add +method=rl_plus brorl.expert.key=COLUMN."
        )


def _compute_padded_advantages(
    estimator: Estimator, token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any = None, **_: Any
) -> tuple[Tensor, Tensor]:
    """Runs one of our estimators on verl's padded batch, and returns per-token advantages and returns.

    Stock verl passes no row keys, so here each output of a multi-output rollout counts.
    """
    assert estimator.function
    if estimator.explores:
        warn_without_experts()
    rewards, tokens = token_level_rewards.sum(-1, dtype=torch.float64), response_mask.sum(-1).double()
    groups = group_numbers(index).to(rewards.device)
    # A run without a recipe has no earlier place to refuse this. Padding rows share a group, and have no tokens.
    unpadded_groups = groups[torch.isin(groups, groups[tokens > 0])]
    if estimator.needs_two_rollouts and 1 < len(unpadded_groups) == len(unpadded_groups.unique()):
        raise UsageError("Every prompt has one rollout, so every advantage is 0. Raise actor_rollout_ref.rollout.n.")
    advantages = estimator.function(
        Scores(rewards, groups, torch.ones_like(rewards), tokens, config or {}, tokens == 0)
    )
    per_token = advantages.float().unsqueeze(-1) * response_mask
    return per_token, per_token


def register_estimators() -> None:
    """Registers with verl each estimator that it lacks. `brorl.modules` may have added some since the last call."""
    for name, estimator in ESTIMATORS.items():
        if name not in ADV_ESTIMATOR_REGISTRY:
            register_adv_est(name)(functools.partial(_compute_padded_advantages, estimator))


register_estimators()


@register_policy_loss("luffy")
@register_policy_loss("mis")
def unclipped_policy_loss(
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str = "token-mean",
    config: Any = None,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """Returns the unclipped policy loss -A p / p_old, and its metrics. mis and luffy differ only on expert tokens."""
    warn_without_experts()
    losses = core.own_token_loss(log_prob, old_log_prob, advantages)
    if rollout_is_weights is not None:
        losses = losses * rollout_is_weights
    loss = agg_loss(losses, response_mask, loss_agg_mode, **getattr(config, "global_batch_info", {}))
    drift = (old_log_prob - log_prob).detach().float().nan_to_num().clamp(-20, 20)
    return loss, {"actor/ppo_kl": masked_mean(drift, response_mask).item()}
