"""Advantages of whole trajectories. Every argument has one entry a row, and `groups` numbers the prompts from 0.

A row of weight w counts as w copies of itself. Results are float64, so that a group of equal rewards leaves no
rounding error for a normalisation to magnify.
"""

import torch
from torch import Tensor

from verl_brorl.core.coverage import pass_at_k

EPSILON = 1e-6


def _group_sum(values: Tensor, groups: Tensor) -> Tensor:
    """Returns, for each row, the sum of the values over its group."""
    return torch.bincount(groups, weights=values.double())[groups]


def centered_rewards(rewards: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Returns each reward less its group's weighted mean: A_i = R_i - sum_j w_j R_j / sum_j w_j."""
    return rewards.double() - _group_sum(weights.double() * rewards, groups) / _group_sum(weights, groups)


def group_std(centered: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Returns, for each row, its group's weighted standard deviation: s_i = sqrt(sum_j w_j A_j^2 / (sum_j w_j - 1))."""
    degrees_of_freedom = (_group_sum(weights, groups) - 1).clamp(min=1)
    return (_group_sum(weights * centered.square(), groups) / degrees_of_freedom).sqrt()


def batch_normalized(advantages: Tensor, weights: Tensor, epsilon: float = EPSILON) -> Tensor:
    """Normalises the advantages over all rows of the batch: (A_i - mean(A)) / (std(A) + epsilon)."""
    one_group = torch.zeros_like(advantages, dtype=torch.long)
    centered = centered_rewards(advantages, one_group, weights)
    return centered / (group_std(centered, one_group, weights) + epsilon)


def expert_share_weights(is_expert: Tensor, groups: Tensor, share: float) -> Tensor:
    """Returns row weights that give a group's experts `share` of its total weight.

    Each of the E experts among G rows gets w = share G / E, and each other row (1 - share) G / (G - E). A group's
    weights sum to G. They are all 1 in a group without experts.
    """
    size = _group_sum(torch.ones_like(groups), groups)
    experts = _group_sum(is_expert, groups)
    weights = torch.where(is_expert, share * size / experts, (1 - share) * size / (size - experts))
    return torch.where((experts > 0) & (experts < size), weights, 1.0)


def maxrl_advantages(rewards: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Returns MaxRL's A_i = (R_i - mean) / (mean + epsilon), with the weighted mean of i's group, for R >= 0."""
    centered = centered_rewards(rewards, groups, weights)
    return centered / (rewards.double() - centered + EPSILON)


def graded_maxrl_advantages(is_right: Tensor, rewards: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Returns MaxRL's advantage of correctness (1 or 0), plus R_i less the mean of its group's equally correct rows.

    The second term is 0 wherever right rows earn one reward and wrong rows another.
    """
    kinds = 2 * groups + is_right.long()
    return maxrl_advantages(is_right.double(), groups, weights) + centered_rewards(rewards, kinds, weights)


def pass_at_k_advantages(is_right: Tensor, groups: Tensor, k: int) -> Tensor:
    """Returns the advantages that optimise each group's pass@k.

    With c right of n, rho = pass@k and sigma = sqrt(rho (1 - rho)), a right row gets (1 - rho) / sigma. A wrong one
    gets (1 - rho - C(n-c-1, k-1) / C(n-1, k-1)) / sigma, which is -c / (n - c) times that. All get 0 where sigma is 0,
    as in a group of no more than k rows.
    """
    counts = zip(torch.bincount(groups).tolist(), torch.bincount(groups, is_right.double()).tolist(), strict=True)
    rho = torch.tensor([pass_at_k(n, int(c), k) if n > k else 0.0 for n, c in counts], dtype=torch.float64)[groups]
    if_right = torch.where(rho > 0, (1 - rho) / rho, 0.0).sqrt()
    if_wrong = -if_right * _group_sum(is_right, groups) / _group_sum(~is_right, groups)
    return torch.where(is_right, if_right, if_wrong)
