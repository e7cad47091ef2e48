"""One advantage a row, against verl's own stage on the padded batch."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_brorl.config.settings import ExpertSettings
from verl_brorl.methods import ESTIMATORS, Estimator
from verl_brorl.rows import TrainRow
from verl_brorl.training.driver.update import compute_row_advantages


def random_rows(rng, outputs):
    rows = []
    for uid in "abcd":
        for number in range(rng.integers(2, 9)):
            reward = float(rng.random())
            for output in range(count := rng.integers(1, outputs + 1)):
                length = int(rng.integers(1, 12))
                rows.append(TrainRow(uid, number, output, 1, length, length, 2, 1, 0, 0, reward=reward))
                rows[-1].policy_tokens, rows[-1].is_final = int(rng.integers(1, length + 1)), output == count - 1
    return [rows[index] for index in rng.permutation(len(rows))]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("seed", range(4))
def test_advantages_equal_stock(estimator, seed):
    rows = random_rows(np.random.default_rng(seed), outputs=1 + seed % 2 * ESTIMATORS[estimator].counts_each_output)
    algorithm = OmegaConf.create({"adv_estimator": estimator, "norm_adv_by_std_in_grpo": seed < 2})
    for row in rows if estimator == "pass_at_k" else ():
        row.correct, row.reward = row.reward > 0.7, float(row.reward > 0.7)
    mask = torch.tensor([[position < row.policy_tokens for position in range(12)] for row in rows]).long()
    rewards = torch.tensor(
        [[row.reward * (position == row.response_len - 1) for position in range(12)] for row in rows]
    )
    data = DataProto.from_dict(
        {"token_level_rewards": rewards, "response_mask": mask},
        {"uid": np.array([row.uid for row in rows], dtype=object)},
    )
    stock = compute_advantage_for_multi_trajectories(
        data, [row.key for row in rows], estimator, norm_adv_by_std_in_grpo=seed < 2, config=algorithm
    )
    ours = torch.tensor(compute_row_advantages(rows, algorithm, ExpertSettings()))[:, None] * mask
    torch.testing.assert_close(ours, stock.batch["advantages"].float(), rtol=1e-4, atol=1e-5)


def test_exploration_can_divide_by_the_deviation_and_counts_a_rollout_of_several_outputs_once():
    rows = random_rows(np.random.default_rng(0), outputs=3)
    ours = compute_row_advantages(
        rows, OmegaConf.create({"adv_estimator": "exploration"}), ExpertSettings(divide_by_std=True)
    )
    grpo = OmegaConf.create({"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": True})
    assert ours == pytest.approx(compute_row_advantages(rows, grpo, ExpertSettings()), abs=1e-5)


def test_a_rollout_of_two_outputs_counts_once_in_our_stages_and_twice_in_verls():
    rows = [
        TrainRow("a", number, output, 1, 1, 1, 2, 1, 0, 0, reward=reward, is_final=is_final)
        for number, output, reward, is_final in [(0, 0, 1.0, False), (0, 1, 1.0, True), (1, 0, 0.0, True)]
    ]
    assert compute_row_advantages(rows, OmegaConf.create({"adv_estimator": "exploration"}), ExpertSettings()) == [
        0.5,
        0.5,
        -0.5,
    ]
    stock, _ = get_adv_estimator_fn("exploration")(
        token_level_rewards=torch.tensor([[1.0], [1.0], [0.0]]), response_mask=torch.ones(3, 1), index=["a"] * 3
    )
    assert stock[:, 0].tolist() == pytest.approx([1 / 3, 1 / 3, -2 / 3])


@pytest.mark.parametrize("function", [lambda scores: scores.rewards / 0, lambda scores: scores.rewards[:, None]])
def test_an_added_estimator_that_gives_no_usable_numbers_is_named(monkeypatch, function):
    monkeypatch.setitem(ESTIMATORS, "mine", Estimator(function))
    with pytest.raises(ValueError, match="adv_estimator=mine must give"):
        compute_row_advantages(
            random_rows(np.random.default_rng(0), 1), OmegaConf.create({"adv_estimator": "mine"}), ExpertSettings()
        )
