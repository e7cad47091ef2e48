import numpy as np
import pytest
import torch

from verl_brorl import core


@pytest.mark.parametrize("seed", range(10))
def test_a_weight_counts_as_copies_of_the_row(seed):
    rng = np.random.default_rng(seed)
    rewards, groups, copies = rng.random(30), rng.permutation(30) % 4, rng.integers(1, 4, 30)
    means = np.array([np.repeat(rewards, copies)[np.repeat(groups, copies) == group].mean() for group in range(4)])
    expected = rewards - means[groups]
    stds = np.array([np.repeat(expected, copies)[np.repeat(groups, copies) == group].std(ddof=1) for group in range(4)])
    group_numbers, weights = torch.tensor(groups), torch.tensor(copies)
    centered = core.centered_rewards(torch.tensor(rewards), group_numbers, weights)
    assert centered.numpy() == pytest.approx(expected)
    assert core.group_std(centered, group_numbers, weights).numpy() == pytest.approx(stds[groups])
    normalized = expected / np.repeat(expected, copies).std(ddof=1)
    assert core.batch_normalized(centered, weights).numpy() == pytest.approx(normalized, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 7, 512])
def test_equal_rewards_give_no_advantage(dtype, size):
    rewards, weights = torch.full((size,), 0.1, dtype=dtype), torch.ones(size)
    centered = core.centered_rewards(rewards, torch.zeros(size, dtype=torch.long), weights)
    assert core.batch_normalized(centered, weights).abs().max() < 1e-9


def test_share_weights():
    groups = torch.tensor([0] * 8 + [1] * 16 + [2] * 3)
    is_expert = torch.zeros(27, dtype=torch.bool).index_fill(0, torch.tensor([0, 8]), True)
    weights = core.expert_share_weights(is_expert, groups, 1 / 8).tolist()
    assert weights == pytest.approx([1] * 8 + [2] + [14 / 15] * 15 + [1] * 3)
