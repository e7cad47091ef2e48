"""Growing groups, the draw of rows, and experts for unsolved prompts, through main_ppo."""

import dataclasses
import math

import pytest
import torch

from support import adaptive
from support.adaptive import BARREN, METHOD, MIXED, TAUGHT, N, assert_growth, is_retry, save_steps
from support.launcher import read_lines
from support.oracle import PLAIN_SGD, Method, flat, model_after, token_entropy, tokens_in
from verl_brorl.cli import main
from verl_brorl.files.records import load_record
from verl_brorl.files.visits import Visits
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

ACTOR = "actor_rollout_ref.actor"
FLAGS = (*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr={METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4")


def test_gradient_with_grown_groups_and_experts_on_two_ranks(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", TAUGHT, BARREN, MIXED, MIXED)
    run = launch(tmp_path, "adaptive", *FLAGS, data, "trainer.n_gpus_per_node=2", "trainer.total_training_steps=4")
    for step in (1, 3, 4):
        assert_growth(run, step)
        print(f"step {step}: {METHOD.error(run, step, mini_batches=2, n=N):.1e}")
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4
    for wrong in ({"maxrl": False}, {"ratio": "mis"}, {"kl": 0}, {"entropy": 0}, {"whole_groups": False}):
        assert dataclasses.replace(METHOD, **wrong).error(run, 4, mini_batches=2, n=N) > 1e-3

    assert torch.equal(flat(model_after(run, 2)), flat(model_after(run, 1)))
    assert (run.metrics[2]["brorl/trained/row_share"], "actor/grad_norm" in run.metrics[2]) == (0, False)
    assert run.log.count("changed no weights") == 1
    assert "were not found in partition" not in run.log

    caps = [run.metrics[step]["brorl/grow/cap"] for step in (1, 2, 3, 4)]
    assert caps == [N + 1, 16, 64, 96]
    assert any(is_retry(group) and METHOD.trains_on(group) for group in run.groups(4))
    record = load_record(tmp_path / "global_step_4").rows
    solved = {row["input"] for step in run.metrics for row in run.rows(step) if row["correct"] > row["is_expert"]}
    assert (record["visits"].tolist(), record["solved_visits"].sum()) == ([1] * 32, len(solved))
    assert (record["recent"] == Visits.read(tmp_path).record().rows["recent"]).all()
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
def test_a_step_in_which_every_prompt_fails_generates_once_and_keeps_its_budget(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", *[["hopeless", "rescued"] * 4] * 3)
    manager = "actor_rollout_ref.rollout.agent.agent_loop_manager_class=support.watched_manager.WatchedManager"
    run = launch(
        tmp_path, "adaptive", *FLAGS, data, manager, "brorl.grow.budget=0.75", "trainer.total_training_steps=3"
    )
    jobs = read_lines(tmp_path / "jobs.jsonl")
    assert not any(job["waited"] for job in jobs)
    assert [sum(job["rollouts"] for job in jobs if job["step"] == step) for step in (1, 2, 3)] == [32, 56, 56]
    assert [metrics["brorl/rollout/accuracy"] for metrics in run.metrics.values()] == [0] * 3
    assert [metrics["brorl/grow/let_go"] for metrics in run.metrics.values()] == [2, 5, 5]
    assert [group[0]["input"] for group in run.groups(3) if is_retry(group)] == [f"{n}+1?" for n in range(8, 14)]
    assert max(METHOD.error(run, step, mini_batches=2, n=N) for step in (2, 3)) < 1e-4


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
    run = launch(tmp_path, None, *PLAIN_SGD, *flags, "+method=adaptive", "brorl.grow.budget=20")
    models = model_after(run, 1), model_after(run, 0)
    assert any(is_retry(group) and METHOD.trains_on(group) for group in run.groups(2))
    settings = {"maxrl": True, "whole_groups": True, "entropy": 0, "token_mean": True, "rate": 0.2}
    assert WithPenalty(**settings).error(run, 2, n=N) < 1e-4
    assert Method(**settings).error(run, 2, n=N) > 1e-3


@pytest.mark.slow
def test_a_resume_keeps_the_retries_and_the_schedule_after_a_step_with_no_update(launch, tmp_path):
    flags = (*adaptive.FLAGS, save_steps(tmp_path / "train.parquet", BARREN, MIXED, MIXED), "trainer.save_freq=1")
    flags += (f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.optim.lr_warmup_steps=10", f"{ACTOR}.strategy=fsdp")
    launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=1")
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=3")
    assert run.metrics[2]["brorl/grow/retried"] == 4
    assert_growth(run, 2)
    # verl logs the rate of the next update.
    assert run.metrics[3]["actor/lr"] == pytest.approx(3e-4)


@pytest.mark.slow
def test_with_the_filter_on_and_a_users_own_agent_loop(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", *[MIXED] * 20)
    flags = ("algorithm.filter_groups.enable=true", "actor_rollout_ref.rollout.agent.default_agent_loop=own")
    run = launch(tmp_path, "adaptive", *FLAGS, data, *flags)
    for step in (1, 2):
        assert all(map(METHOD.trains_on, run.groups(step)))
        assert sum(not is_retry(group) for group in run.groups(step)) == 8 == run.metrics[step]["brorl/sampling/kept"]
        assert any(map(is_retry, run.groups(step))) == (step == 2)
        taught = [group for group in run.groups(step) if group[0]["gts"] == "1234567"]
        assert {tuple(row["is_expert"] for row in group) for group in taught} == {(False,) * N + (True,)}
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_async_modes_and_their_resume(launch, tmp_path, mode):
    """verl starts two batches before the first step, so that step has nothing to train on."""
    flags = (*FLAGS, save_steps(tmp_path / "train.parquet", BARREN, BARREN, *[MIXED] * 12), f"brorl.mode={mode}")
    flags += (f"{ACTOR}.ppo_mini_batch_size=8", "algorithm.rollout_correction.rollout_is=null")
    if mode == "separate_async":
        flags += ("actor_rollout_ref.rollout.nnodes=1", f"{ACTOR}.ppo_mini_batch_size=4")
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=3")
    metrics = run.metrics
    # A retry queues behind the batch that verl keeps ahead, so each may take three steps.
    run = launch(tmp_path, "adaptive", *flags, "trainer.total_training_steps=9")
    metrics |= run.metrics
    adaptive.assert_growth_in_an_async_mode(run, metrics)
    retries = [group for step in metrics for group in run.groups(step) if is_retry(group)]
    assert len(retries) == sum(each["brorl/grow/retried"] for each in metrics.values())
    # The first batch's hopeless prompts come back, across the resume.
    assert {len(group) for group in retries if group[0]["input"] == "1+1?"} >= {12}
    assert 48 in map(len, retries)
    assert load_record(tmp_path / "global_step_9").rows["visits"].max() == 1
    assert metrics[1]["brorl/trained/row_share"] == 0 < metrics[5]["brorl/trained/row_share"]
    # The servers get the weights of a step that had no update, too.
    assert metrics[3]["training/off_policy/trajectory_staleness/min"] < 2
    for step in (step for step in metrics if metrics[step]["brorl/trained/row_share"]):
        # The first of separate_async's two updates has four new groups, and whichever retries had ended.
        sizes = range(4, len(run.groups(step)) - 3) if mode == "separate_async" else [None]
        assert min(dataclasses.replace(METHOD, first_update=size).error(run, step, n=N) for size in sizes) < 1e-4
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
