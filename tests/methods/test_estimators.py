"""maxrl and pass_at_k against their definitions, through the plugin's stages and as drop-in flags."""

import itertools
from statistics import fmean, pstdev

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from verl_brorl.errors import UsageError
from verl_brorl.settings import ExpertSettings
from verl_brorl.training.row_advantages import advantages_of
from verl_brorl.training.store import TrainRow


def in_the_plugin(name, groups, right_above=0, **options):
    rows = [
        TrainRow(str(uid), number, 0, 1, 1, 1, 2, 1, 0, 0, reward=reward, correct=reward > right_above)
        for uid, rewards in enumerate(groups)
        for number, reward in enumerate(rewards)
    ]
    return advantages_of(rows, OmegaConf.create({"adv_estimator": name, **options}), ExpertSettings())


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
    groups = [[1] + [0] * 511, [0, 0, 0], [1, 1], [0.5, 2, 0.25, 0]]
    expected = [(reward - fmean(group)) / (fmean(group) + 1e-6) for group in groups for reward in group]
    assert advantages("maxrl", groups) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(UsageError, match=r"maxrl.* needs rewards of 0 or more, and one is -1\b"):
        advantages("maxrl", [[1, 0], [-1, -1]])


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


def test_pass_at_k_reads_acc_where_it_can_and_otherwise_refuses_partial_credit():
    assert in_the_plugin("pass_at_k", [[1, 0.1, 0]], right_above=0.5, pass_at_k=2) == pytest.approx(
        over_all_subsets([1, 0, 0], 2)
    )
    with pytest.raises(UsageError, match=r"reward of 0\.1 .* \+recipe=plugin"):
        as_a_drop_in("pass_at_k", [[1, 0.1, 0]], pass_at_k=2)


@pytest.mark.parametrize("k", [0, 4, 1.5, "2", True])
def test_a_drop_in_k_that_cannot_work_stops_the_run(k):
    with pytest.raises(UsageError, match=r"\+algorithm\.pass_at_k"):
        as_a_drop_in("pass_at_k", [[1, 0, 0, 0]], pass_at_k=k)
