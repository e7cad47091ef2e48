"""Both methods together through main_ppo: the experts' share, train_fraction, and the async modes."""

import numpy as np
import pytest
import torch

from support import tiny
from support.oracle import PLAIN_SGD, Method

pytestmark = pytest.mark.e2e

# Strong enough that a wrong weight on either term would show.
KL_AND_ENTROPY = ("actor_rollout_ref.actor.kl_loss_coef=0.05", "actor_rollout_ref.actor.entropy_coeff=0.05")
METHOD = {"share": 0.125, "clip": (0.8, 1.28), "kl": 0.05, "entropy": 0.05, "token_mean": True}


def test_share_at_a_large_n_over_two_workers(launch, tmp_path):
    # No rollout of 8 tokens will write this gold, so only the expert solves that prompt.
    hard = tiny.problem(0, reward_model={"ground_truth": "1234567", "style": "rule"}, target="1234567")
    run = launch(
        tmp_path,
        "brorl_plus",
        *PLAIN_SGD,
        *KL_AND_ENTROPY,
        f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', [hard, tiny.problem(1)])}",
        "data.shuffle=false",
        "data.train_batch_size=2",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.rollout.n=80",
        "actor_rollout_ref.rollout.agent.num_workers=2",
    )
    assert [len(group) for group in run.groups(1)] == [80, 80]
    assert run.metrics[1]["brorl/groups/expert_only"] == run.metrics[1]["brorl/groups/all_wrong"] == 0.5
    assert Method(**METHOD).error(run, 2, n=80) < 1e-4
    assert Method(**METHOD | {"share": None}).error(run, 2, n=80) > 1e-2


def chances(sizes, count):
    """Proportional to size, with a floor; whatever exceeds 1 is capped and the rest is spread again."""
    sizes, capped = np.maximum(sizes, 0.1 * np.mean(sizes)), np.zeros(len(sizes), bool)
    while True:
        result = np.where(capped, 1, sizes * (count - capped.sum()) / sizes[~capped].sum())
        if result.max() <= 1:
            return result
        capped |= result > 1


@pytest.mark.slow
def test_train_fraction_gives_a_gradient_whose_mean_is_the_full_one(launch, tmp_path):
    """Each drawn row's full-batch term, KL and entropy included, is divided by its chance of being drawn."""
    run = launch(
        tmp_path,
        "brorl_plus",
        *PLAIN_SGD,
        *KL_AND_ENTROPY,
        "brorl.train_fraction=0.5",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=128",
        "actor_rollout_ref.rollout.n=16",
        "trainer.n_gpus_per_node=2",
    )
    method = Method(**METHOD, subsampled=True)
    assert method.error(run, 2, n=16) < 1e-4
    assert Method(**METHOD | {"kl": 0}, subsampled=True).error(run, 2, n=16) > 1e-3
    assert Method(**METHOD | {"entropy": 0}, subsampled=True).error(run, 2, n=16) > 1e-3

    rows = run.rows(2)
    shares = np.concatenate([method.share_weights(group) for group in run.groups(2)])
    weights, own = np.array([row["weight"] for row in rows]), np.array([not row["is_expert"] for row in rows])
    assert (len(rows), np.count_nonzero(weights)) == (64, 32)
    assert weights[~own] == pytest.approx(shares[~own])
    expected = shares[own] / chances(np.abs([row["advantage"] for row in rows])[own] * shares[own], 28)
    assert weights[own][weights[own] > 0] == pytest.approx(expected[weights[own] > 0])
    assert run.metrics[2]["critic/score/mean"] == pytest.approx(np.mean([row["score"] for row in rows], where=own))


@pytest.mark.slow
def test_train_fraction_keeps_the_number_of_optimiser_steps(launch, tmp_path):
    run = launch(tmp_path, "brorl", "brorl.train_fraction=0.3", "trainer.save_freq=2")
    state = torch.load(tmp_path / "global_step_2/actor/optim_world_size_1_rank_0.pt", weights_only=False)["state"]
    assert {int(parameter["step"]) for parameter in state.values()} == {2 * 4}
    assert run.metrics[2]["brorl/trained/row_share"] == 12 / 32


def assert_trains_with_experts(run, steps):
    for step in steps:
        assert [sum(row["is_expert"] for row in group) for group in run.groups(step)] == [1] * 4
        assert run.metrics[step]["brorl/expert/loss"] < 0 < run.metrics[step]["actor/grad_norm"]


def test_colocate_async(launch, tmp_path):
    settings = ("brorl.mode=colocate_async", "trainer.total_training_steps=3", "trainer.test_freq=3")
    run = launch(tmp_path, "brorl_plus", *settings)
    assert_trains_with_experts(run, [1, 2, 3])
    assert max(metrics["training/off_policy/trajectory_staleness_worst/max"] for metrics in run.metrics.values()) > 0
    assert "val-core/single/acc/pass@16" in run.metrics[3]


@pytest.mark.slow
def test_separate_async_and_its_resume(launch, tmp_path):
    settings = ("brorl.mode=separate_async", "actor_rollout_ref.rollout.nnodes=1", "brorl.reference_reset_every=1")
    settings += ("trainer.save_freq=2", "actor_rollout_ref.actor.optim.lr=1e-3")
    run = launch(tmp_path, "brorl_plus", *settings)
    assert_trains_with_experts(run, [1, 2])
    run = launch(tmp_path, "brorl_plus", *settings, "trainer.total_training_steps=4", "trainer.test_freq=4")
    assert sorted(run.metrics) == [3, 4]
    assert_trains_with_experts(run, [3, 4])
    assert run.metrics[4]["brorl/reference_step"] == 3
