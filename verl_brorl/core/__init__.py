"""The mathematics, one equation a function. It imports torch and numpy, and nothing of ours, of verl or of Ray."""

from verl_brorl.core.advantages import (
    batch_normalized,
    centered_rewards,
    expert_share_weights,
    graded_maxrl_advantages,
    group_std,
    maxrl_advantages,
    pass_at_k_advantages,
)
from verl_brorl.core.coverage import mixed_share, pass_at_k, powers_of_two
from verl_brorl.core.losses import (
    expert_token_loss,
    exploration_weight,
    luffy_ratio,
    mis_ratio,
    own_token_loss,
    scale_gradient,
    supervised_token_loss,
)
from verl_brorl.core.subsampling import inclusion_probabilities, systematic_sample

__all__ = [
    "batch_normalized",
    "centered_rewards",
    "expert_share_weights",
    "expert_token_loss",
    "exploration_weight",
    "graded_maxrl_advantages",
    "group_std",
    "inclusion_probabilities",
    "luffy_ratio",
    "maxrl_advantages",
    "mis_ratio",
    "mixed_share",
    "own_token_loss",
    "pass_at_k",
    "pass_at_k_advantages",
    "powers_of_two",
    "scale_gradient",
    "supervised_token_loss",
    "systematic_sample",
]
