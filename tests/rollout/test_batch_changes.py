"""Nothing changes what a batch holds without a word."""

import math

import numpy as np
import pytest
import torch

from verl_brorl.config.derived import load_settings
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.messages import Turn, checked_reward
from verl_brorl.rollout.trajectories import RowFinalizer, Trajectory
from verl_brorl.rows import TRAIN, VALIDATION, Group, Outcome, Row

CORRECTION = "algorithm.rollout_correction"
SOUND = {"rollout_log_probs": torch.zeros(2)}
UNSOUND = [{}, {"rollout_log_probs": torch.zeros(1)}, {"rollout_log_probs": torch.tensor([0, math.nan])}]


def finalize(config, all_fields, partition=TRAIN, loss_tokens=None):
    """The outcome of rollouts of two tokens with these fields, and the fields that are stored."""
    turn, outcome = Turn(np.ones(1), np.ones(2), 1, {}), Outcome()
    trajectories = [
        Trajectory([Row("uid", number, 0, 1, 2, 2, 1, 1, 0, 0)], [dict(fields)], [turn], checked_reward(1, {"acc": 1}))
        for number, fields in enumerate(all_fields)
    ]
    for trajectory, count in zip(trajectories, loss_tokens or (), strict=False):
        trajectory.rows[0].loss_tokens = count
    job = Job("uid", partition, 1, 1, {}, range(len(all_fields)))
    return outcome, RowFinalizer(config, load_settings(config)).finalize(job, trajectories, outcome)


@pytest.mark.parametrize(
    "flag",
    [
        f"{CORRECTION}.rollout_is=token",
        f"{CORRECTION}.rollout_rs=token_k1",
        f"{CORRECTION}.bypass_mode=true",
        "brorl.expert.log_probs_key=teacher",
    ],
)
def test_a_row_without_the_log_probabilities_that_the_update_reads_is_lost(recipe_with, flag):
    outcome, stored = finalize(recipe_with("grpo", flag), [SOUND, *UNSOUND, SOUND])
    assert ["rollout_log_probs" in fields for fields in stored] == [True, True]
    assert outcome.lost == {"agent_loop": 3}
    assert flag.partition("=")[0] in outcome.first_fault
    assert not finalize(recipe_with("grpo", flag), UNSOUND, VALIDATION)[0].lost


def test_where_only_metrics_read_them_the_row_stays_with_one_warning(recipe_with, caplog):
    outcome, stored = finalize(recipe_with("grpo"), [SOUND, *UNSOUND])
    assert ["rollout_log_probs" in fields for fields in stored] == [True, False, False, False]
    assert (outcome.lost, caplog.text.count("response_logprobs")) == ({}, 1)


@pytest.mark.parametrize("loss_tokens", [(2, 2), (2, 1)])
def test_masks_are_stored_for_all_rows_of_a_job_if_one_needs_its_own(recipe_with, loss_tokens):
    _, stored = finalize(recipe_with("grpo"), [SOUND | {"loss_mask": torch.ones(2)}] * 2, loss_tokens=loss_tokens)
    assert ["loss_mask" in fields for fields in stored] == [1 in loss_tokens] * 2


@pytest.mark.parametrize("shown", [0, 3])
def test_validation_stores_tokens_only_to_show_them(recipe_with, shown):
    outcome, stored = finalize(recipe_with("grpo", f"trainer.log_val_generations={shown}"), [SOUND], VALIDATION)
    assert (len(outcome.rows), len(stored)) == (1, bool(shown))


def test_a_row_without_routes_to_replay_is_lost(recipe_with):
    config = recipe_with("grpo", "actor_rollout_ref.rollout.enable_rollout_routing_replay=true")
    outcome, stored = finalize(config, [SOUND | {"routed_experts": torch.zeros(3, 1, 1)}, SOUND])
    assert (len(stored), outcome.lost) == (1, {"agent_loop": 1})


@pytest.mark.parametrize(("prompts", "filters", "warns"), [(16, True, True), (125, True, False), (16, False, False)])
def test_a_batch_of_repeats_is_counted_and_warned_of(caplog, prompts, filters, warns):
    kept = [Group(str(number), TRAIN, 8, "sums", str(number % prompts)) for number in range(128)]
    assert group_metrics.count_distinct_prompts(kept, filters) == prompts
    assert (
        all(part in caplog.text for part in ("128 groups", f" {prompts} different", "data.train_batch_size")) == warns
    )
