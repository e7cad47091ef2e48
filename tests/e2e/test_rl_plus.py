"""RL-PLUS and its controls through main_ppo, against a step in plain torch."""

import math
from statistics import fmean

import pytest
import torch

from support import tiny
from support.oracle import PLAIN_SGD, Method, model_after, token_statistics

pytestmark = pytest.mark.e2e

ONE_UPDATE = "actor_rollout_ref.actor.ppo_mini_batch_size=4"
# 32 rows of up to 14 tokens make four or more micro-batches on one rank, and two or more on each of two.
SMALL_MICRO_BATCHES = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=64"


def message(text):
    return [{"role": "assistant", "content": text}]


@pytest.fixture(scope="module", params=[1, 2], ids=["one_rank", "two_ranks"])
def run(request, launch, tmp_path_factory):
    """Step 1 has four sound experts. Step 2 has one, and one each that is missing, too long and wrong."""
    folder = tmp_path_factory.mktemp("rl_plus")
    targets = [message(f"#### {number + 1}") for number in range(5)] + [None, message("#### 7    "), message("#### 0")]
    rows = [tiny.problem(number, target=target) for number, target in enumerate(targets)]
    return launch(
        folder,
        "rl_plus",
        *PLAIN_SGD,
        ONE_UPDATE,
        SMALL_MICRO_BATCHES,
        f"data.train_files={tiny.save_rows(folder / 'train.parquet', rows)}",
        "data.shuffle=false",
        "trainer.total_training_steps=3",
        f"trainer.n_gpus_per_node={request.param}",
        "trainer.test_freq=3",
        f"trainer.validation_data_dir={folder}/val",
    )


@pytest.mark.parametrize("step", [1, 2, 3])
def test_gradient_equals_plain_torch(run, step):
    assert Method().error(run, step) < 1e-4


def test_gradient_needs_the_exploration_weight_and_the_mis_ratio(run):
    assert Method(gamma=0).error(run, 1) > 1e-3
    assert Method(ratio="none").error(run, 1) > 1e-3


def test_server_follows_the_weights(run):
    moved = (
        token_statistics(model_after(run, 1), run.rows(2)[1])[0]
        - token_statistics(model_after(run, 0), run.rows(2)[1])[0]
    )
    assert moved.abs().max() > 1e-4
    assert all(metrics["training/rollout_probs_diff_max"] < 1e-6 for metrics in run.metrics.values())


def test_unusable_experts_leave_their_places_to_rollouts(run):
    assert [len(group) for group in run.groups(2)] == [8] * 4
    assert [sum(row["is_expert"] for row in group) for group in run.groups(2)] == [1, 0, 0, 0]
    counts = {kind: run.metrics[2][f"brorl/expert/{kind}"] for kind in ("used", "missing", "too_long", "unrewarded")}
    assert counts == {"used": 1, "missing": 1, "too_long": 1, "unrewarded": 1}
    assert run.log.count("experts are in use") == 1
    assert "Only 1 of this step's 4 experts are in use" in run.log
    assert "raise data.max_response_length" in run.log


def test_policy_metrics_leave_experts_out(run):
    rollouts = [row for row in run.rows(1) if not row["is_expert"]]
    assert len(rollouts) == 28
    assert run.metrics[1]["critic/score/mean"] == pytest.approx(fmean(row["score"] for row in rollouts))
    lengths = [min(8, len(row["output"]) + 1) for row in rollouts]
    assert run.metrics[1]["response_length/mean"] == pytest.approx(fmean(lengths))
    assert run.metrics[1]["brorl/rollout/generated_tokens"] == sum(lengths)


def test_validation_has_no_experts(run):
    rows = run.rows(3, "val")
    assert len(rows) == 11
    assert not any(row["output"].startswith("#### ") for row in rows)


def test_expert_diagnostics_follow_from_the_rollouts(run):
    experts = [row for row in run.rows(1) if row["is_expert"]]
    p = torch.cat([token_statistics(model_after(run, 0), row)[0] for row in experts]).detach()
    assert run.metrics[1]["brorl/expert/ratio"] == pytest.approx((4 * p / (3 * p + 1)).mean().item(), rel=1e-4)
    assert run.metrics[1]["brorl/expert/exploration_weight"] == pytest.approx((1 - p).sqrt().mean().item(), rel=1e-4)
    assert run.metrics[1]["brorl/expert/unlikely_share"] == (p < 1e-3).double().mean().item()
    for step, metrics in run.metrics.items():
        only_expert = [[row["is_expert"] for row in group if row["correct"]] == [True] for group in run.groups(step)]
        assert metrics["brorl/groups/expert_only"] == fmean(only_expert)


@pytest.mark.slow
def test_share_of_one_eighth_is_rl_plus_over_two_mini_batches(launch, tmp_path):
    run = launch(tmp_path, "rl_plus", *PLAIN_SGD, SMALL_MICRO_BATCHES, "brorl.expert.share=0.125")
    assert Method().error(run, 2, mini_batches=2) < 1e-4
    assert Method().error(run, 2, mini_batches=1) > 1e-4


@pytest.mark.slow
def test_luffy(launch, tmp_path):
    run = launch(tmp_path, "luffy", *PLAIN_SGD)
    assert Method(ratio="luffy", gamma=0).error(run, 2, mini_batches=2) < 1e-4


@pytest.mark.slow
def test_grpo_with_fixed_micro_batches_and_deterministic_rollouts(launch, tmp_path):
    run = launch(
        tmp_path,
        "grpo",
        *PLAIN_SGD,
        "actor_rollout_ref.actor.use_dynamic_bsz=false",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=12",
        "actor_rollout_ref.rollout.full_determinism=true",
    )
    assert not any(row["is_expert"] for row in run.rows(2))
    assert Method(clip=(0.8, 1.2)).error(run, 2, mini_batches=2) < 1e-4
    # Stock verl would give all of a prompt's rollouts one seed.
    assert all(len({row["output"] for row in group}) >= 6 for group in run.groups(1))


def test_drop_in_flags_with_two_experts_and_a_teacher(launch, tmp_path):
    teacher = {"#1": [0.9, 0.5, 0.2], "= 2": [0.3, 0.4, 0.6, 1.0]}
    logs = {text: [math.log(p) for p in probabilities] for text, probabilities in teacher.items()}
    rows = [
        tiny.problem(0, traces=["#1", "1"], logs=[logs["#1"], None]),
        tiny.problem(1, traces=["9", "= 2", "22", "222"], logs=[None, logs["= 2"]]),
        tiny.problem(2, traces=["3"], logs=[[-1.0]]),
        tiny.problem(3, traces=None, logs=None),
    ]
    run = launch(
        tmp_path,
        "plugin",
        *PLAIN_SGD,
        ONE_UPDATE,
        f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', rows)}",
        "data.shuffle=false",
        "brorl.expert.key=traces",
        "brorl.expert.log_probs_key=logs",
        "brorl.expert.per_prompt=2",
        "algorithm.adv_estimator=exploration",
        "actor_rollout_ref.actor.policy_loss.loss_mode=mis",
    )
    experts = [[row["output"] for row in group if row["is_expert"]] for group in run.groups(1)]
    assert experts == [["#1", "1"], ["= 2", "22"], [], []]
    assert (run.metrics[1]["brorl/expert/bad_log_probs"], run.metrics[1]["brorl/expert/missing"]) == (1, 3)
    known = {text: torch.tensor(probabilities, dtype=torch.float64) for text, probabilities in teacher.items()}
    assert Method(teacher=known, token_mean=True, entropy=0).error(run, 1) < 1e-4
    assert Method(token_mean=True, entropy=0).error(run, 1) > 1e-3


@pytest.mark.slow
def test_without_the_plugin_recipe_it_trains_on_policy_and_warns_once(launch, tmp_path):
    run = launch(
        tmp_path,
        None,
        ONE_UPDATE,
        "algorithm.adv_estimator=exploration",
        "actor_rollout_ref.actor.policy_loss.loss_mode=mis",
    )
    assert run.log.count("No experts are in use") == 1
    assert run.metrics[2]["actor/grad_norm"] > 0


@pytest.mark.slow
def test_a_missing_column_of_a_dataset_class_is_refused_before_the_model_loads(launch, tmp_path):
    own_class = ("data.custom_cls.path=pkg://verl.utils.dataset.rl_dataset", "data.custom_cls.name=RLHFDataset")
    run = launch(tmp_path, "rl_plus", "brorl.expert.key=solution", *own_class, fails=True)
    assert "\nverl-brorl: brorl.expert.key=solution names no column" in run.log
    assert "Traceback" not in run.log
    assert "Loading weights" not in run.log
