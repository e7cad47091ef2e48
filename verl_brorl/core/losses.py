"""Per-token losses of RL-PLUS and LUFFY. p is a token's probability now, p_old before the step's first update.

Ratios are formed in log space and in at least float32, so that they stay finite for bf16 inputs and at p = 0 or 1.
"""

import math

import torch
from torch import Tensor

# verl's own bound on a log-ratio. It only guards against overflow.
_LOG_RATIO_LIMIT = 20.0
_LOG_ZERO = -1e30
_LOG_2 = math.log(2)
LUFFY_OFFSET = 0.1


def _finite(log_prob: Tensor) -> Tensor:
    return log_prob.to(torch.promote_types(log_prob.dtype, torch.float32)).clamp(min=_LOG_ZERO)


def importance_ratio(log_prob: Tensor, behaviour_log_prob: Tensor) -> Tensor:
    """p / stopgrad(q), for tokens that a policy q wrote."""
    return (_finite(log_prob) - _finite(behaviour_log_prob).detach()).clamp(max=_LOG_RATIO_LIMIT).exp()


def estimated_teacher_log_prob(old_log_prob: Tensor) -> Tensor:
    """log p_ext = log((p_old + 1) / 2), RL-PLUS's estimate for an unknown teacher."""
    return _finite(old_log_prob).exp().log1p() - _LOG_2


def mis_ratio(log_prob: Tensor, old_log_prob: Tensor, teacher_log_prob: Tensor | None = None) -> Tensor:
    """2 p / (p_old + p_ext). Without a teacher it is 4 p / (3 p_old + 1)."""
    if teacher_log_prob is None:
        teacher_log_prob = estimated_teacher_log_prob(old_log_prob)
    return importance_ratio(log_prob, torch.logaddexp(_finite(old_log_prob), _finite(teacher_log_prob)) - _LOG_2)


def luffy_ratio(log_prob: Tensor) -> Tensor:
    """p / (p + 0.1), with the gradient through both."""
    return torch.sigmoid(_finite(log_prob) - math.log(LUFFY_OFFSET))


def exploration_weight(log_prob: Tensor, gamma: float) -> Tensor:
    """(1 - stopgrad(p))^gamma."""
    return (-torch.expm1(_finite(log_prob).detach())).clamp(min=0) ** gamma


def own_token_loss(log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor) -> Tensor:
    """-A p / p_old, unclipped."""
    return -advantages * importance_ratio(log_prob, old_log_prob)


def ratio_loss(ratio: Tensor, log_prob: Tensor, advantages: Tensor, gamma: float) -> Tensor:
    """-A (1 - stopgrad(p))^gamma * ratio."""
    return -advantages * exploration_weight(log_prob, gamma) * ratio


def expert_token_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantages: Tensor,
    *,
    gamma: float = 0.5,
    teacher_log_prob: Tensor | None = None,
) -> Tensor:
    """-A (1 - stopgrad(p))^gamma * 2 p / (p_old + p_ext)."""
    return ratio_loss(mis_ratio(log_prob, old_log_prob, teacher_log_prob), log_prob, advantages, gamma)


def supervised_token_loss(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """-A log p, whose gradient does not vanish as p falls."""
    return -advantages * _finite(log_prob)


def scale_gradient(values: Tensor, weights: Tensor) -> Tensor:
    """x in the forward pass, and w times the gradient in the backward pass."""
    values = _finite(values)
    return values.detach() + weights * (values - values.detach())
