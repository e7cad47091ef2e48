"""maxrl and pass_at_k against their definitions, through the plugin's stages and as drop-in flags."""

import itertools
from statistics import fmean, pstdev

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from verl_brorl.config.settings import ExpertSettings
from verl_brorl.errors import UsageError
from verl_brorl.rows import TrainRow
from verl_brorl.training.driver.update import compute_row_advantages


def in_the_plugin(name, groups, right_at=1, **options):
    rows = [
        TrainRow(str(uid), number, 0, 1, 1, 1, 2, 1, 0, 0, reward=reward, correct=reward >= right_at)
        for uid, rewards in enumerate(groups)
        for number, reward in enumerate(rewards)
    ]
    return compute_row_advantages(rows, OmegaConf.create({"adv_estimator": name, **options}), ExpertSettings())


def as_a_drop_in(name, groups, **options):
    rewards = torch.tensor([[float(reward)] for rewards in groups for reward in rewards])
    uids = [str(uid) for uid, rewards in enumerate(groups) for _ in rewards]
    advantages, _ = get_adv_estimator_fn(name)(
        token_level_rewards=rewards,
        response_mask=torch.ones_like(rewards),
        index=uids,
        config=OmegaConf.create(options),
    )
    return advantages[:, 0].tolist()


@pytest.mark.parametrize("advantages", [in_the_plugin, as_a_drop_in])
def test_maxrl(advantages):
    groups = [[1] + [0] * 511, [0, 0, 0], [1, 1], [0, 1, 1, 0, 0]]
    expected = [(reward - fmean(group)) / (fmean(group) + 1e-6) for group in groups for reward in group]
    for wrong, right in (0, 1), (0.05, 1), (-1, 1), (0.3, 7):
        rewards = [[right if reward else wrong for reward in group] for group in groups]
        assert advantages("maxrl", rewards) == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("advantages", [in_the_plugin, as_a_drop_in])
def test_maxrl_also_ranks_the_rows_of_each_kind(advantages):
    groups = [[1.5, 1, 0.25, -0.75], [0.5, -2, 0]]
    assert advantages("maxrl", groups) == pytest.approx([1.25, 0.75, -0.5, -1.5, 1, -1.5, 0.5], abs=1e-5)


def over_all_subsets(rewards, k):
    """A subset of k rows earns its best reward, standardised. A row gets the mean over the subsets that hold it."""
    earned = {subset: max(rewards[row] for row in subset) for subset in itertools.combinations(range(len(rewards)), k)}
    if len(set(earned.values())) < 2:
        return [0] * len(rewards)
    mean, deviation = fmean(earned.values()), pstdev(earned.values())
    return [fmean((earned[each] - mean) / deviation for each in earned if row in each) for row in range(len(rewards))]


@pytest.mark.parametrize("advantages", [in_the_plugin, as_a_drop_in])
@pytest.mark.parametrize("k", [None, 1, 2, 7])
def test_pass_at_k(advantages, k):
    rng = np.random.default_rng(0)
    groups = [rng.permutation([1] * right + [0] * (n - right)).tolist() for n in (3, 4, 8) for right in range(n + 1)]
    expected = [value for group in groups for value in over_all_subsets(group, k or 4)]
    assert advantages("pass_at_k", groups, **{"pass_at_k": k} if k else {}) == pytest.approx(expected, abs=1e-6)


def test_without_a_verdict_a_reward_is_right_from_right_at_on():
    expected = pytest.approx(over_all_subsets([1, 0, 0], 2))
    assert as_a_drop_in("pass_at_k", [[1, 0.1, 0]], pass_at_k=2) == expected
    assert as_a_drop_in("pass_at_k", [[0.9, 0.8, 0]], pass_at_k=2, right_at=0.9) == expected
    with pytest.raises(UsageError, match=r"algorithm\.use_kl_in_reward.*use_kl_loss=true"):
        as_a_drop_in("maxrl", [[0.999, 0]], use_kl_in_reward=True)


@pytest.mark.parametrize("k", [0, 4, 1.5, "2", True])
def test_a_drop_in_k_that_cannot_work_stops_the_run(k):
    with pytest.raises(UsageError, match=r"\+algorithm\.pass_at_k"):
        as_a_drop_in("pass_at_k", [[1, 0, 0, 0]], pass_at_k=k)
