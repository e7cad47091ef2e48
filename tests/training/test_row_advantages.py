"""One advantage a row, against verl's own stage on the padded batch."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.protocol import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_brorl.config import OUR_ESTIMATORS, ROW_ESTIMATORS, ExpertSettings
from verl_brorl.training.advantages import assign_advantages
from verl_brorl.training.store import TrainRow


def random_rows(rng, outputs):
    rows = []
    for uid in "abcd":
        for number in range(rng.integers(2, 9)):
            reward = float(rng.random())
            for output in range(count := rng.integers(1, outputs + 1)):
                length = int(rng.integers(1, 12))
                rows.append(TrainRow(f"{uid}_{number}_{output}", 1, length, length, 2, 1, 0, 0, reward=reward))
                rows[-1].policy_tokens, rows[-1].is_final = int(rng.integers(1, length + 1)), output == count - 1
    return [rows[index] for index in rng.permutation(len(rows))]


@pytest.mark.parametrize("estimator", ROW_ESTIMATORS)
@pytest.mark.parametrize("seed", range(4))
def test_advantages_equal_stock(estimator, seed):
    rows = random_rows(np.random.default_rng(seed), outputs=1 if estimator in OUR_ESTIMATORS else 1 + seed % 2)
    algorithm = OmegaConf.create({"adv_estimator": estimator, "norm_adv_by_std_in_grpo": seed < 2})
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
    assign_advantages(rows, algorithm, ExpertSettings())
    ours = torch.tensor([[row.advantage] for row in rows]) * mask
    torch.testing.assert_close(ours, stock.batch["advantages"].float(), rtol=1e-4, atol=1e-5)


def test_exploration_can_divide_by_the_deviation_and_counts_a_rollout_of_several_outputs_once():
    ours, grpo = (random_rows(np.random.default_rng(0), outputs=3) for _ in range(2))
    assign_advantages(ours, OmegaConf.create({"adv_estimator": "exploration"}), ExpertSettings(divide_by_std=True))
    assign_advantages(
        grpo, OmegaConf.create({"adv_estimator": "grpo", "norm_adv_by_std_in_grpo": True}), ExpertSettings()
    )
    assert [row.advantage for row in ours] == pytest.approx([row.advantage for row in grpo], abs=1e-5)
