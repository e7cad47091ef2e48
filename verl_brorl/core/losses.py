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


def _upcast_and_clamp(log_prob: Tensor) -> Tensor:
    """Returns the log-probabilities in at least float32, with a large negative number in place of -inf."""
    return log_prob.to(torch.promote_types(log_prob.dtype, torch.float32)).clamp(min=_LOG_ZERO)


def importance_ratio(log_prob: Tensor, behaviour_log_prob: Tensor) -> Tensor:
    """Returns p / stopgrad(q), for tokens that a policy q wrote."""
    return (
        (_upcast_and_clamp(log_prob) - _upcast_and_clamp(behaviour_log_prob).detach()).clamp(max=_LOG_RATIO_LIMIT).exp()
    )


def estimated_teacher_log_prob(old_log_prob: Tensor) -> Tensor:
    """Returns RL-PLUS's estimate for an unknown teacher: log p_ext = log((p_old + 1) / 2)."""
    return _upcast_and_clamp(old_log_prob).exp().log1p() - _LOG_2


def mis_ratio(log_prob: Tensor, old_log_prob: Tensor, teacher_log_prob: Tensor | None = None) -> Tensor:
    """Returns the multiple importance sampling ratio 2 p / (p_old + p_ext), or 4 p / (3 p_old + 1) with no teacher."""
    if teacher_log_prob is None:
        teacher_log_prob = estimated_teacher_log_prob(old_log_prob)
    return importance_ratio(
        log_prob, torch.logaddexp(_upcast_and_clamp(old_log_prob), _upcast_and_clamp(teacher_log_prob)) - _LOG_2
    )


def luffy_ratio(log_prob: Tensor) -> Tensor:
    """Returns LUFFY's shaped ratio p / (p + 0.1), with the gradient through both."""
    return torch.sigmoid(_upcast_and_clamp(log_prob) - math.log(LUFFY_OFFSET))


def exploration_weight(log_prob: Tensor, gamma: float) -> Tensor:
    """Returns (1 - stopgrad(p))^gamma, which favours the tokens that the policy finds unlikely."""
    return (-torch.expm1(_upcast_and_clamp(log_prob).detach())).clamp(min=0) ** gamma


def own_token_loss(log_prob: Tensor, old_log_prob: Tensor, advantages: Tensor) -> Tensor:
    """Returns the unclipped policy loss on the policy's own tokens: -A p / p_old."""
    return -advantages * importance_ratio(log_prob, old_log_prob)


def ratio_loss(ratio: Tensor, log_prob: Tensor, advantages: Tensor, gamma: float) -> Tensor:
    """Returns the policy loss with the exploration weight, for any ratio: -A (1 - stopgrad(p))^gamma * ratio."""
    return -advantages * exploration_weight(log_prob, gamma) * ratio


def expert_token_loss(
    log_prob: Tensor,
    old_log_prob: Tensor,
    advantages: Tensor,
    *,
    gamma: float = 0.5,
    teacher_log_prob: Tensor | None = None,
) -> Tensor:
    """Returns RL-PLUS's loss on an expert's tokens: -A (1 - stopgrad(p))^gamma * 2 p / (p_old + p_ext)."""
    return ratio_loss(mis_ratio(log_prob, old_log_prob, teacher_log_prob), log_prob, advantages, gamma)


def supervised_token_loss(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """Returns -A log p, whose gradient does not vanish as p falls."""
    return -advantages * _upcast_and_clamp(log_prob)


def scale_gradient(values: Tensor, weights: Tensor) -> Tensor:
    """Returns the values unchanged, but multiplies their gradient by the weights in the backward pass."""
    values = _upcast_and_clamp(values)
    return values.detach() + weights * (values - values.detach())
