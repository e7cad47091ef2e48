"""BroRL through main_ppo: dynamic sampling, the reference reset, resuming, and the diagnostics."""

import math
import os
from collections import defaultdict
from fractions import Fraction
from itertools import combinations
from statistics import fmean, stdev

import pytest

from verl_brorl.cli import main
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

RESET_EVERY_3 = (
    "brorl.reference_reset_every=3",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.optim.lr=1e-3",
    "trainer.total_training_steps=7",
)
VALIDATE = ("trainer.val_before_train=true", "trainer.test_freq=7", "actor_rollout_ref.rollout.val_kwargs.n=4")


def assert_kl_restarts_at_steps_1_4_and_7(metrics):
    for step, values in metrics.items():
        if step in (1, 4, 7):
            assert values["actor/kl_loss"] < 1e-10, step
        elif step:
            assert values["actor/kl_loss"] > 1e-6, step


@pytest.fixture(scope="module")
def run(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("brorl")
    return launch(
        folder,
        "brorl",
        *RESET_EVERY_3,
        *VALIDATE,
        f"trainer.validation_data_dir={folder}/val",
        "actor_rollout_ref.rollout.n=4",
        "brorl.length_term.weight=0.5",
        "brorl.length_term.steps_on=2",
        "brorl.length_term.steps_off=3",
        "algorithm.filter_groups.metric=reward",
    )


def test_reference_reset(run):
    assert sorted(run.metrics) == list(range(8))
    assert_kl_restarts_at_steps_1_4_and_7(run.metrics)


def test_only_mixed_groups_are_trained_on_despite_the_length_term(run):
    for step in range(1, 8):
        assert [0 < sum(row["correct"] for row in group) < 4 for group in run.groups(step)] == [True] * 4
    assert sum(run.metrics[step].get("training/filter_groups/evicted_samples", 0) for step in range(1, 8)) > 0


def test_length_term_follows_its_cycle(run):
    for step in range(1, 8):
        for row in run.rows(step):
            length = min(8, len(row["output"]) + 1)
            term = 0.5 * (1 + math.cos(math.pi * length / 8)) / 2 if step in (1, 2, 6, 7) else 0
            assert row["score"] == pytest.approx(row["correct"] + term)
    assert {row["score"] for row in run.rows(7, "val")} == {0, 1}


def test_advantages_are_centred_by_group_and_normalised_over_the_batch(run):
    centred = [row["score"] - fmean(other["score"] for other in group) for group in run.groups(1) for row in group]
    assert [row["advantage"] for row in run.rows(1)] == pytest.approx([a / stdev(centred) for a in centred], abs=1e-4)
    assert run.metrics[1]["rollout_corr/rollout_is_mean"] == pytest.approx(1, abs=1e-4)


def test_group_shares_count_the_groups_that_the_filter_dropped(run):
    for step in range(1, 8):
        metrics = run.metrics[step]
        judged = 4 + metrics.get("training/filter_groups/evicted_samples", 0)
        assert metrics["brorl/groups/mixed"] == pytest.approx(4 / judged)
        assert metrics["brorl/groups/all_wrong"] + metrics["brorl/groups/all_right"] == pytest.approx(1 - 4 / judged)
        right = sum(row["correct"] for row in run.rows(step)) + 4 * judged * metrics["brorl/groups/all_right"]
        assert metrics["brorl/rollout/accuracy"] == pytest.approx(right / (4 * judged))
        pairs = [pair for group in run.groups(step) for pair in combinations(group, 2)]
        mixed_pairs = sum(first["correct"] != second["correct"] for first, second in pairs)
        assert metrics["brorl/groups/mixed@2"] == pytest.approx(mixed_pairs / (6 * judged))


@pytest.mark.parametrize("step", [0, 7])
def test_pass_at_k_follows_from_the_validation_rollouts(run, step):
    verdicts = defaultdict(list)
    for row in run.rows(step, "val"):
        verdicts[row["input"]].append(row["acc"] > 0)
    expected = {}
    for source, samples in (("repeated", 8), ("single", 4)):
        problems = [values for values in verdicts.values() if len(values) == samples]
        assert len(problems) == (3 if source == "repeated" else 5)
        for k in (k for k in (1, 2, 4, 8) if k <= samples):
            chances = [Fraction(sum(map(any, combinations(values, k))), math.comb(samples, k)) for values in problems]
            expected[f"val-core/{source}/acc/pass@{k}"] = float(sum(chances) / len(chances))
    assert {name: value for name, value in run.metrics[step].items() if "pass@" in name} == pytest.approx(expected)
    logged = sorted((count.samples, count.correct) for count in read_history(run.folder).validations[step])
    assert logged == sorted((len(values), sum(values)) for values in verdicts.values())


def test_the_run_has_a_report(run, tmp_path, capsys):
    assert main(["report", str(run.folder), "--details", "--out", str(tmp_path / "report.html")]) == 0
    assert "repeated" in capsys.readouterr().out
    assert "<svg" in (page := (tmp_path / "report.html").read_text()) or "data:image" in page


def test_two_ranks_resume_after_a_kill_while_saving_and_another_during_a_step(launch, tmp_path):
    settings = (*RESET_EVERY_3, *VALIDATE, "trainer.n_gpus_per_node=2", "trainer.max_actor_ckpt_to_keep=1")
    # Opening a pipe blocks, so the save of step 5 stops after the weights and before the data position.
    pipe = tmp_path / "global_step_5/data.pt"
    pipe.parent.mkdir()
    os.mkfifo(pipe)
    saving = "global_step_5/actor/huggingface"
    first = launch(tmp_path, "brorl", *settings, "trainer.save_freq=1", kill_when=lambda run: saving in run.log)
    before, seen = first.metrics, {row["input"] for step in range(1, 5) for row in first.rows(step)}
    assert sorted(before) == [0, 1, 2, 3, 4]
    assert not (tmp_path / "global_step_3/actor").exists()
    pipe.unlink()

    second = launch(
        tmp_path, "brorl", *settings, "trainer.total_training_steps=99", kill_when=lambda run: 5 in run.metrics
    )
    interrupted = second.metrics
    last = launch(tmp_path, "brorl", *settings, "trainer.save_freq=5")
    assert sorted(last.metrics) == [4, 5, 6, 7]
    assert min(interrupted) == 4
    assert_kl_restarts_at_steps_1_4_and_7(before | {step: last.metrics[step] for step in (5, 6, 7)})
    # One step from the restored reference; from the original model it would be four.
    assert last.metrics[5]["actor/kl_loss"] < before[3]["actor/kl_loss"]
    assert not seen & {row["input"] for step in (5, 6, 7) for row in last.rows(step)}
    history = read_history(tmp_path)
    assert (sorted(history.steps), sorted(history.validations)) == ([1, 2, 3, 4, 5, 6, 7], [0, 4, 7])


@pytest.mark.slow
def test_prorl_takes_a_step_for_each_mini_batch_at_the_scaled_rate(launch, tmp_path):
    run = launch(tmp_path, "prorl", "actor_rollout_ref.rollout.n=16")
    assert run.metrics[2]["actor/lr"] == pytest.approx(1e-6 * math.sqrt(4 * 16 / 8192))
    assert run.metrics[2]["actor/ppo_kl"] != 0
    assert len(run.rows(2)) == 64
