"""Our estimators and policy losses under verl's names and signatures. Every `import verl` loads this: keep it light.

verl hands these no custom field, so they cover the policy's own tokens. `training.loss` adds the experts' term.
"""

import functools
import logging
from typing import Any

import numpy as np
import ray
import torch
from ray.experimental.internal_kv import _internal_kv_put
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, register_adv_est, register_policy_loss
from verl.utils.torch_functional import masked_mean

from verl_brorl import core
from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)


def claim_expert_warning() -> bool:
    """True for the first caller among all processes of the run. A trainer with experts calls it first."""
    if not ray.is_initialized():
        return True
    key = f"verl_brorl/expert_warning/{ray.get_runtime_context().get_job_id()}"
    return not _internal_kv_put(key, b"", overwrite=False)


@functools.cache
def warn_without_experts() -> None:
    if claim_expert_warning():
        logger.warning(
            "No experts are in use, so exploration, mis and luffy train on-policy. "
            "To use experts, add +recipe=plugin brorl.expert.key=COLUMN."
        )


def group_numbers(uids: Any) -> Tensor:
    return torch.from_numpy(np.unique(uids, return_inverse=True)[1])


def _centered(token_level_rewards: Tensor, response_mask: Tensor, index: Any) -> Tensor:
    rewards, groups = token_level_rewards.sum(-1, dtype=torch.float64), group_numbers(index)
    # As a drop-in flag we have no earlier place to refuse this.
    if len(groups) > 1 and torch.bincount(groups[response_mask.any(-1).cpu()], minlength=1).max() == 1:
        raise UsageError("Every prompt has one rollout, so every advantage is 0. Raise actor_rollout_ref.rollout.n.")
    return core.centered_rewards(rewards, groups.to(rewards.device), torch.ones_like(rewards))


@register_adv_est("brorl")
def brorl_advantage(token_level_rewards: Tensor, response_mask: Tensor, index: Any, **_: Any) -> tuple[Tensor, Tensor]:
    """Reward minus group mean, normalised over the batch's trajectories. verl's padding rows have no tokens."""
    is_real = response_mask.any(-1).double()
    advantages = core.batch_normalized(_centered(token_level_rewards, response_mask, index), is_real).nan_to_num()
    per_token = advantages.float().unsqueeze(-1) * response_mask
    return per_token, per_token


@register_adv_est("exploration")
def exploration_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, **_: Any
) -> tuple[Tensor, Tensor]:
    """Reward minus group mean. The weight on expert tokens needs the current policy, so the loss applies it."""
    warn_without_experts()
    per_token = _centered(token_level_rewards, response_mask, index).float().unsqueeze(-1) * response_mask
    return per_token, per_token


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
    """-A p / p_old. The two names differ only on expert tokens."""
    warn_without_experts()
    losses = core.own_token_loss(log_prob, old_log_prob, advantages)
    if rollout_is_weights is not None:
        losses = losses * rollout_is_weights
    loss = agg_loss(losses, response_mask, loss_agg_mode, **getattr(config, "global_batch_info", {}))
    drift = (old_log_prob - log_prob).detach().float().nan_to_num().clamp(-20, 20)
    return loss, {"actor/ppo_kl": masked_mean(drift, response_mask).item()}
