"""The record, skipping, own successes and prefixes, through main_ppo."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
import torch

from support import adaptive, remembering, tiny
from support.adaptive import METHOD, N
from support.launcher import Run
from support.oracle import flat, model_after
from support.remembering import ACTOR, OWN, PREFIX, largest_error
from verl_brorl.cli import main
from verl_brorl.files import records
from verl_brorl.files.visits import Visits

pytestmark = pytest.mark.e2e

TWO_RANKS = "trainer.n_gpus_per_node=2"
SKIPPING = ("brorl.revisit.solved=0.3", "brorl.revisit.unsolved=0.7")


def assert_log_gives_the_record(folder, step):
    record = Visits.read_up_to(folder / f"global_step_{step}").record()
    saved = records.load_record(folder / f"global_step_{step}")
    for name in set(saved.rows.dtype.names) - {"prefix", "streak"}:  # which traces change
        assert np.array_equal(saved.rows[name], record.rows[name]), name


def test_gradient_with_own_successes_on_two_ranks(launch, tmp_path):
    run = launch(tmp_path, "adaptive", *remembering.flags(tmp_path), *OWN, TWO_RANKS, "trainer.test_freq=3")
    remembering.assert_own_successes(run)
    method = remembering.with_sampled_probabilities(run)
    print(f"own successes: {(error := largest_error(run, method)):.1e}")
    assert error < 1e-4 < 1e-3 < largest_error(run, dataclasses.replace(method, teacher=None))

    assert_log_gives_the_record(tmp_path, 3)
    solved = {row["input"] for _, row in remembering.all_rows(run) if row["correct"] and not row["is_expert"]}
    assert run.metrics[3]["brorl/prompts/never_solved"] == 1 - len(solved) / 8
    names = [(name.partition, name.number, name.text) for name in records.read_names(tmp_path)]
    assert sorted(names) == [(partition, n, f"{n}+1") for partition in ("train", "val") for n in range(8)]
    assert main(["report", str(tmp_path), "--out", f"{tmp_path}/r.html", "--prompts", f"{tmp_path}/prompts.csv"]) == 0
    assert "6+1" in (tmp_path / "prompts.csv").read_text()


def test_gradient_with_prefixes_on_two_ranks(launch, tmp_path):
    run = launch(tmp_path, "adaptive", *remembering.flags(tmp_path), *PREFIX, TWO_RANKS)
    remembering.assert_prefixes(run)
    print(f"prefixes: {(error := largest_error(run, METHOD)):.1e}")
    assert error < 1e-4 < 1e-3 < largest_error(run, dataclasses.replace(METHOD, trains_prefix=True))
    for step, metrics in run.metrics.items():
        prefixed = [group for group in run.groups(step) if group[0]["prefix_len"]]
        plain = [group for group in run.groups(step) if not group[0]["prefix_len"]]
        assert [len(group) for group in prefixed] == [N] * metrics["brorl/prefix/groups"]
        assert metrics["brorl/prefix/mixed"] == sum(0 < sum(row["correct"] for row in g) < N for g in prefixed)
        accuracy = np.mean([row["correct"] for group in plain for row in group if not row["is_later"]])
        assert metrics["brorl/rollout/accuracy"] == pytest.approx(accuracy) == metrics["critic/score/mean"]
        generated = [min(8, len(row["output"]) + 1) - row["prefix_len"] for row in run.rows(step)]
        assert (metrics["brorl/rollout/count"], metrics["brorl/rollout/generated_tokens"]) == (
            len(generated),
            sum(generated),
        )
        assert metrics["brorl/expert/gives_away"] >= 1
        retried = {group[0]["input"] for group in plain if adaptive.is_retry(group)}
        assert ("6+1?" in retried) == (step > 1)  # there was no prefix to be had
    for prompt in ("4+1?", "5+1?"):
        length = 4
        for step in (1, 2, 3):
            rows = [row for row in run.rows(step) if row["input"] == prompt and row["prefix_len"]]
            assert {row["prefix_len"] for row in rows} == {length}
            right = sum(row["correct"] for row in rows)
            length += (right == 0) - (right > N / 2)
    assert_log_gives_the_record(tmp_path, 3)
    assert run.metrics[3]["brorl/prompts/never_solved"] >= 4 / 8  # a success after a prefix solves nothing


@pytest.mark.slow
@pytest.mark.parametrize(("use", "mark"), [("prefix", "prefix_len"), ("whole", "is_expert")])
def test_gradient_with_graded_and_negative_scores(launch, tmp_path, use, mark):
    flags = (*remembering.flags(tmp_path), "brorl.expert.own=true", f"brorl.expert.use={use}")
    run = launch(tmp_path, "adaptive", *flags, "reward.custom_reward_function.name=graded")
    print(f"graded, {use}: {(error := largest_error(run, METHOD)):.1e}")
    assert error < 1e-4 < 1e-3 < largest_error(run, dataclasses.replace(METHOD, maxrl=False))
    rows = [row for _, row in remembering.all_rows(run) if row[mark]]
    assert any(row["gts"] == "first" and row["weight"] for row in rows)
    for row in rows:  # a prefix's digits count in the score
        digits = sum(map(str.isdigit, row["output"])) / 10
        assert row["score"] == pytest.approx(1.5 - digits / 2 if row["correct"] else digits - 1)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["prefix", "whole"])
def test_a_deterministic_run_equals_itself_with_a_resume(launch, tmp_path, use):
    golds = ["", "3", "12", "23", "34", "555...3", "1234567"] * 2
    rows = [
        tiny.problem(n, reward_model={"ground_truth": gold, "style": "rule"}, target=None)
        for n, gold in enumerate(golds)
    ]
    rows[5]["target"] = remembering.TRACE
    flags = (*remembering.flags(tmp_path), f"data.train_files={tiny.save_rows(tmp_path / 'pool.parquet', rows)}")
    flags += (*SKIPPING, "brorl.expert.own=true", f"brorl.expert.use={use}", "brorl.grow.max_n=32", "data.shuffle=true")
    flags += ("actor_rollout_ref.rollout.full_determinism=true", "trainer.total_training_steps=8", "data.seed=1")
    flags += ("algorithm.rollout_correction.rollout_is=null",)  # a server's last digits follow from its batches
    whole = launch(tmp_path / "whole", "adaptive", *flags)
    metrics = launch(tmp_path / "resumed", "adaptive", *flags, "trainer.total_training_steps=4").metrics
    resumed = launch(tmp_path / "resumed", "adaptive", *flags)
    metrics |= resumed.metrics

    def seen(run, step):
        return [(row["input"], row["output"], row["prefix_len"], row["weight"]) for row in run.rows(step)]

    for step in range(1, 9):
        assert seen(whole, step) == seen(resumed, step)
        for name in (
            name
            for name in metrics[step]
            if name.startswith(("brorl/prompts", "brorl/prefix", "brorl/sampl", "brorl/grow"))
        ):
            assert metrics[step][name] == whole.metrics[step][name], name
    assert torch.equal(flat(model_after(whole, 8)), flat(model_after(resumed, 8)))
    for name in ("sampling/skipped", "expert/own", "grow/retried", *["prefix/groups"] * (use == "prefix")):
        assert sum(metrics[step][f"brorl/{name}"] for step in range(5, 9)) > 0
    ends = [run.folder / "global_step_8" for run in (whole, resumed)]
    assert len({(end / records.TABLE_FILE).read_bytes() for end in ends}) == 1
    kept = [[(problem, each.token_ids.tolist()) for problem, each in records.read_successes(end)] for end in ends]
    assert kept[0] == kept[1] != []
    assert_log_gives_the_record(resumed.folder, 8)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async", "separate_async"])
def test_skipping_and_prefixes_under_dynamic_sampling(launch, tmp_path, mode):
    """Half of the prompts are always right, so that each of their groups is wasted."""
    golds = ["", "", "3", "555...3"] * 4
    rows = [
        tiny.problem(n, reward_model={"ground_truth": gold, "style": "rule"}, target=remembering.TRACE)
        for n, gold in enumerate(golds)
    ]
    flags = (*remembering.flags(tmp_path, mode), f"data.train_files={tiny.save_rows(tmp_path / 'pool.parquet', rows)}")
    flags += ("brorl.revisit.solved=0.1", "brorl.expert.use=prefix", "brorl.expert.when=unsolved")
    flags += ("brorl.grow.max_n=null", "brorl.grow.factor=8", "brorl.grow.budget=0.25", "brorl.grow.train_rows=null")
    run = launch(tmp_path, "brorl", *flags, "algorithm.adv_estimator=maxrl", "trainer.total_training_steps=5")
    for step in range(1, 6):
        assert [0 < sum(row["correct"] for row in group) < N for group in run.groups(step)] == [True] * 8
    assert any(row["prefix_len"] for _, row in remembering.all_rows(run))
    record = records.load_record(tmp_path / "global_step_5")
    visits = {name.number: record.history(name.problem).visits for name in records.read_names(tmp_path)}
    always_right, failing = ([visits[n] for n, gold in enumerate(golds) if gold == kind] for kind in ("", "555...3"))
    assert 2 * np.mean(always_right) < np.mean(failing)
    assert run.metrics[5]["brorl/sampling/skipped"] > 0 == run.metrics[1]["brorl/sampling/skipped"]
    assert run.metrics[5]["brorl/prompts/accuracy"] >= 0.5  # as it is for the data set, whatever was drawn
    if mode == "sync":
        method = dataclasses.replace(METHOD, train_rows=None)
        assert max(method.error(run, step, mini_batches=2, n=N) for step in (1, 5)) < 1e-4


@pytest.mark.slow
def test_the_record_starts_from_an_evaluation_and_outlives_other_data_and_ranks(launch, tmp_path):
    flags, first = remembering.flags(tmp_path), Run(tmp_path / "first", launch.inputs / "model")
    rows = pd.read_parquet(tmp_path / "train.parquet").to_dict("records")
    for row in rows[:4]:
        row["reward_model"] = {"ground_truth": "3", "style": "rule"}
    data = tiny.save_rows(tmp_path / "train.parquet", rows)
    (scorer := tmp_path / "scorer.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return float(ground_truth in solution_str and len(solution_str) < 8)\n"
    )
    options = ["--samples", "32", "--max-tokens", "8", "--temperature", "1", "--top-p", "1", "--engine", "cpu"]
    options += ["--reward-kwargs", json.dumps({"scorers": {"*": f"{scorer}:compute_score"}})]
    assert main(["evaluate", str(first.model), str(data), "--out", f"{tmp_path}/evaluated", *options]) == 0
    flags += [f"brorl.record.start_from={tmp_path}/evaluated", "brorl.revisit.unsolved=0", "brorl.expert.own=true"]
    first = launch(
        first.folder, "adaptive", *flags, "trainer.total_training_steps=2", "brorl.expert.key=null", TWO_RANKS
    )
    assert first.metrics[1]["brorl/sampling/skipped"] >= 3
    rates = pd.read_parquet(tmp_path / "evaluated/pass_rates.parquet")["pass_rate"]
    assert first.metrics[1]["brorl/prompts/kept"] >= rates.between(0, 0.25, "right").sum() > 0
    assert_log_gives_the_record(first.folder, 2)
    before = records.load_record(first.folder / "global_step_2")

    fewer = tiny.save_rows(tmp_path / "fewer.parquet", [rows[7], rows[2], rows[1], rows[0]])
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={first.folder}/global_step_2"]
    resume += [f"data.train_files={fewer}", "data.train_batch_size=4", "brorl.revisit.unsolved=1"]
    second = launch(tmp_path / "second", "adaptive", *flags, *resume, f"{ACTOR}.ppo_mini_batch_size=2", TWO_RANKS)
    after = records.load_record(second.folder / "global_step_3")
    assert sorted(after.rows["visits"] - before.rows["visits"]) == [0] * 4 + [1] * 4
    assert second.metrics[3]["brorl/prompts/visited"] == 4
    assert {name.text for name in records.read_names(second.folder)} >= {f"{n}+1" for n in (0, 1, 2, 3, 7)}

    flags += [f"brorl.record.start_from={second.folder}/global_step_3", "brorl.revisit.unsolved=1"]
    third = launch(tmp_path / "third", "adaptive", *flags, "trainer.total_training_steps=1")  # on one rank
    assert (records.load_record(third.folder / "global_step_1").rows["visits"] == after.rows["visits"] + 1).all()
    assert third.metrics[1]["brorl/prompts/kept"] >= second.metrics[3]["brorl/prompts/kept"]
    assert_log_gives_the_record(third.folder, 1)
    assert main(["prepare", str(data), "--traces-from", str(third.folder), "--out", f"{tmp_path}/taught.parquet"]) == 0
    traces = [
        cell[0]["content"] for cell in pd.read_parquet(tmp_path / "taught.parquet")["target"][:4] if cell is not None
    ]
    assert traces
    assert all("3" in trace for trace in traces)

    other = tiny.save_rows(tmp_path / "other.parquet", [tiny.problem(number) for number in range(50, 60)])
    refused = launch(tmp_path / "refused", "adaptive", *flags, f"data.train_files={other}", fails=True)
    assert "holds none of the problems in data.train_files" in refused.log
