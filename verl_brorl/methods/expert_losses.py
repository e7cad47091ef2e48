"""The losses on an expert's tokens, by the value of `brorl.expert.ratio`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_brorl import core
from verl_brorl.core.losses import importance_ratio, ratio_loss


@dataclass(frozen=True)
class ExpertTokens:
    """Each tensor has one entry a token. Only `log_prob` carries a gradient."""

    log_prob: Tensor
    old_log_prob: Tensor
    teacher_log_prob: Tensor  # RL-PLUS's estimate where the data has none
    advantages: Tensor
    gamma: float  # 0 unless the estimator explores


@dataclass(frozen=True)
class ExpertLoss:
    """A per-token loss on experts, with what it reads."""

    loss: Callable[[ExpertTokens], Tensor]
    ratio: Callable[[ExpertTokens], Tensor]  # only for the metric brorl/expert/ratio
    reads_teacher: bool = False
    reads_gamma: bool = True


def _mis_loss(t: ExpertTokens) -> Tensor:
    """Returns RL-PLUS's loss on each expert token, with the multiple importance sampling (MIS) ratio."""
    return core.expert_token_loss(
        t.log_prob, t.old_log_prob, t.advantages, gamma=t.gamma, teacher_log_prob=t.teacher_log_prob
    )


def _loss_with_ratio(ratio: Callable[[ExpertTokens], Tensor], reads_teacher: bool = False) -> ExpertLoss:
    """Returns RL-PLUS's expert loss with another importance ratio in place of MIS."""
    return ExpertLoss(lambda t: ratio_loss(ratio(t), t.log_prob, t.advantages, t.gamma), ratio, reads_teacher)


EXPERT_LOSSES: dict[str, ExpertLoss] = {
    "mis": ExpertLoss(
        _mis_loss, lambda t: core.mis_ratio(t.log_prob, t.old_log_prob, t.teacher_log_prob), reads_teacher=True
    ),
    "old_policy": _loss_with_ratio(lambda t: importance_ratio(t.log_prob, t.old_log_prob)),
    "teacher": _loss_with_ratio(lambda t: importance_ratio(t.log_prob, t.teacher_log_prob), reads_teacher=True),
    "oracle": _loss_with_ratio(lambda t: importance_ratio(t.log_prob, torch.zeros_like(t.old_log_prob))),
    "luffy": _loss_with_ratio(lambda t: core.luffy_ratio(t.log_prob)),
    "supervised": ExpertLoss(
        lambda t: core.supervised_token_loss(t.log_prob, t.advantages),
        lambda t: torch.ones_like(t.log_prob),
        reads_gamma=False,
    ),
}
