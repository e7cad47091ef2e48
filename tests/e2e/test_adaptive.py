"""Growing groups, the draw of rows, and experts for unsolved prompts, through main_ppo."""

import dataclasses
import json
import math

import pytest
import torch

from support import adaptive
from support.adaptive import BARREN, METHOD, MIXED, N, assert_mixed_step, save_steps
from support.oracle import PLAIN_SGD, Method, flat, model_after, token_entropy, tokens_in
from verl_brorl.cli import main
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

ACTOR = "actor_rollout_ref.actor"
FLAGS = (*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr={METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4")


def next_cap(metrics):
    ratio = math.sqrt((1 + 20) / (1 + metrics["brorl/grow/extra_share"]))
    return min(metrics["brorl/grow/cap"] * min(ratio, 2), 96)


@pytest.mark.recipe("adaptive")
def test_gradient_with_grown_groups_and_experts_on_two_ranks(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", MIXED, BARREN, MIXED, MIXED)
    run = launch(tmp_path, "adaptive", *FLAGS, data, "trainer.n_gpus_per_node=2", "trainer.total_training_steps=4")
    for step in (1, 3, 4):
        assert_mixed_step(run, step)
        print(f"step {step}: {METHOD.error(run, step, mini_batches=2, n=N):.1e}")
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4
    for wrong in ({"maxrl": False}, {"ratio": "mis"}, {"kl": 0}, {"entropy": 0}, {"whole_groups": False}):
        assert dataclasses.replace(METHOD, **wrong).error(run, 4, mini_batches=2, n=N) > 1e-3

    assert torch.equal(flat(model_after(run, 2)), flat(model_after(run, 1)))
    assert (run.metrics[2]["brorl/trained/row_share"], "actor/grad_norm" in run.metrics[2]) == (0, False)
    assert run.log.count("changed no weights") == 1
    assert "were not found in partition" not in run.log

    caps = [run.metrics[step]["brorl/grow/cap"] for step in (1, 2, 3, 4)]
    assert caps == pytest.approx([2 * N, *(next_cap(run.metrics[step]) for step in (1, 2, 3))])
    assert [step.cap for step in read_history(tmp_path).steps.values()] == caps
    logged = read_history(tmp_path).steps
    assert (sum(logged[2].trained_tokens.values()), logged[2].token_entropy) == (0, None)
    for step in (1, 3, 4):
        drawn = [row for row in run.rows(step) if row["weight"]]
        assert tokens_in(drawn) < tokens_in(run.rows(step))
        passes = ("old_log_probs", "reference", "update")
        assert logged[step].trained_tokens == dict.fromkeys(passes, tokens_in(drawn))
        assert logged[step].token_entropy == pytest.approx(token_entropy(run, step), rel=1e-5)
        assert logged[step].groups["mixed"] == run.metrics[step]["brorl/groups/mixed"]
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report.html")]) == 0
    assert "Growing groups" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_method_over_a_command_with_kl_in_the_reward(launch, tmp_path):
    class WithPenalty(Method):
        def advantage(self, row, group, baseline):
            def penalised(row):
                old, reference = (self.statistics(model, row)[0].log().sum().item() for model in models)
                return row | {"score": row["score"] - 0.5 * (old - reference)}

            return super().advantage(penalised(row), list(map(penalised, group)), baseline)

    flags = ["algorithm.adv_estimator=rloo", "algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.kl_coef=0.5"]
    flags += [f"actor_rollout_ref.rollout.n={N}", "data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=8"]
    flags += [save_steps(tmp_path / "train.parquet", MIXED, MIXED), "data.shuffle=false", f"{ACTOR}.optim.lr=0.2"]
    run = launch(tmp_path, None, *PLAIN_SGD, *flags, "+method=adaptive")
    models = model_after(run, 1), model_after(run, 0)
    assert max(map(len, run.groups(2))) > N
    settings = {"maxrl": True, "whole_groups": True, "entropy": 0, "token_mean": True, "rate": 0.2}
    assert WithPenalty(**settings).error(run, 2, n=N) < 1e-4
    assert Method(**settings).error(run, 2, n=N) > 1e-3


@pytest.mark.slow
def test_a_resume_keeps_the_cap_and_the_schedule_after_a_step_with_no_update(launch, tmp_path):
    flags = (*adaptive.FLAGS, save_steps(tmp_path / "train.parquet", BARREN, MIXED, MIXED), "trainer.save_freq=1")
    flags += (f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.optim.lr_warmup_steps=10", f"{ACTOR}.strategy=fsdp")
    first = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=1").metrics[1]
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=3")
    assert run.metrics[2]["brorl/grow/cap"] == pytest.approx(next_cap(first)) != first["brorl/grow/cap"]
    assert_mixed_step(run, 2)
    # verl logs the rate of the next update.
    assert run.metrics[3]["actor/lr"] == pytest.approx(3e-4)


@pytest.mark.slow
def test_with_the_filter_on_and_a_users_own_agent_loop(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", *[MIXED] * 20)
    flags = ("algorithm.filter_groups.enable=true", "actor_rollout_ref.rollout.agent.default_agent_loop=own")
    run = launch(tmp_path, "adaptive", *FLAGS, data, *flags)
    for step in (1, 2):
        assert [METHOD.trains_on(group) for group in run.groups(step)] == [True] * 8
        taught = [group for group in run.groups(step) if group[0]["gts"] == "1234567"]
        assert {tuple(row["is_expert"] for row in group) for group in taught} == {(False,) * N + (True,)}
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_async_modes_and_their_resume(launch, tmp_path, mode):
    """verl starts two batches before the first step, so that step has nothing to train on."""
    flags = (*FLAGS, save_steps(tmp_path / "train.parquet", BARREN, BARREN, *[MIXED] * 9), f"brorl.mode={mode}")
    flags += (f"{ACTOR}.ppo_mini_batch_size=8", "algorithm.rollout_correction.rollout_is=null")
    if mode == "separate_async":
        flags += ("actor_rollout_ref.rollout.nnodes=1", f"{ACTOR}.ppo_mini_batch_size=4")
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=3")
    metrics, saved = run.metrics, json.loads((tmp_path / "global_step_3/brorl.json").read_text())
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=5")
    metrics |= run.metrics
    assert metrics[4]["brorl/grow/cap"] == saved["sampler"]["plans"]["default"]["cap"] > 2 * N
    assert metrics[1]["brorl/trained/row_share"] == 0 < metrics[5]["brorl/trained/row_share"]
    # The servers get the weights of a step that had no update, too.
    assert metrics[3]["training/off_policy/trajectory_staleness/min"] < 2
    groups = [group for step in metrics for group in run.groups(step)]
    assert len(groups) == 5 * 8
    assert {N, N + 1, 2 * N} < {len(group) for group in groups}
    for step in (step for step in metrics if metrics[step]["brorl/trained/row_share"]):
        method = dataclasses.replace(METHOD, deals_first=True)
        assert method.error(run, step, mini_batches=1 + (mode == "separate_async"), n=N) < 1e-4
    assert metrics[5]["training/off_policy/trajectory_staleness/min"] < 3


@pytest.mark.slow
def test_rl_plus_with_a_supervised_expert_only_where_the_policy_fails(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", *[["taught", "hopeless", "ordinary", "always right"]] * 2)
    flags = ("brorl.expert.when=unsolved", "brorl.expert.ratio=supervised", "data.shuffle=false")
    run = launch(tmp_path, "rl_plus", *PLAIN_SGD, data, *flags)
    assert [len(group) for group in run.groups(2)] == [9, 8, 8, 8]
    assert Method(ratio="supervised", gamma=0, whole_groups=True).error(run, 2, mini_batches=2) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["maxrl", "pass_at_k"])
def test_drop_in_estimators_train_in_stock_verl(launch, tmp_path, estimator):
    flags = (f"algorithm.adv_estimator={estimator}", f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.clip_ratio_c=1e9")
    run = launch(tmp_path, None, *PLAIN_SGD, *flags, *["+algorithm.pass_at_k=2"] * (estimator == "pass_at_k"))
    assert run.metrics[1]["actor/grad_norm"] > 0
    scores = {}
    for row in run.rows(1):
        scores.setdefault(row["input"], []).append(row["score"])
    rarest = min(sum(group) for group in scores.values() if any(group))
    missed = math.comb(8 - int(rarest), 2) / math.comb(8, 2)
    expected = 8 / rarest - 1 if estimator == "maxrl" else math.sqrt(missed / (1 - missed))
    assert run.metrics[1]["critic/advantages/max"] == pytest.approx(expected, rel=1e-4)
