"""`adaptive` with rewards that are not 0 or 1, and with its own rule for responses that are cut off."""

import dataclasses
import re

import pytest

from support import adaptive, tiny
from support.adaptive import METHOD, N
from support.launcher import RESPONSE_LENGTH, SUPPORT
from support.oracle import PLAIN_SGD, flat, model_after
from verl_brorl.run_log import read_history

pytestmark = pytest.mark.e2e

ACTOR, FUNCTION = "actor_rollout_ref.actor", "reward.custom_reward_function"
FLAGS = (*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr={METHOD.rate}", f"{ACTOR}.ppo_mini_batch_size=4")
FLAGS += (f"{FUNCTION}.path={SUPPORT}/graded_reward.py", "brorl.cut_off_is_wrong=true")


@pytest.fixture
def data(tmp_path):
    kinds = [("3", None), ("1234567", None), ("1234567", "1234567"), (r"\d", None)] * 4
    rows = [
        tiny.problem(number, reward_model={"ground_truth": gold, "style": "rule"}, target=trace)
        for number, (gold, trace) in enumerate(kinds)
    ]
    return f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', rows)}"


@pytest.mark.slow
def test_any_reward_of_two_values_gives_the_same_update_and_accuracy(launch, tmp_path, data):
    flags = (*FLAGS, data, f"{FUNCTION}.name=two_values", "actor_rollout_ref.rollout.full_determinism=true")
    flags += ("trainer.total_training_steps=1", "trainer.val_before_train=true")
    runs = [
        launch(tmp_path / str(wrong), "adaptive", *flags, f"+{FUNCTION}.reward_kwargs.wrong={wrong}")
        for wrong in (0.0, 0.1, -1.0)
    ]
    first, *others = (flat(model_after(run, 1)) - flat(model_after(run, 0)) for run in runs)
    errors = [((other - first).norm() / first.norm()).item() for other in others]
    print(f"differences: {errors}")
    assert max(errors) < 1e-6
    assert [sorted({row["score"] for row in run.rows(1)}) for run in runs] == [[0, 1], [0.1, 1], [-1, 1]]
    for step, name in (1, "brorl/rollout/accuracy"), (1, "brorl/reward/acc"), (0, "val-core/single/acc/mean@16"):
        (accuracy,) = {run.metrics[step][name] for run in runs}
        assert 0 < accuracy < 1
    assert all(read_history(run.folder).validations == read_history(runs[0].folder).validations for run in runs)


def test_graded_scores_match_the_oracle(launch, tmp_path, data):
    run = launch(tmp_path, "adaptive", *FLAGS, data, f"{FUNCTION}.name=graded")
    for step in (1, 2):
        print(f"step {step}: {METHOD.error(run, step, mini_batches=2, n=N):.1e}")
        assert METHOD.error(run, step, mini_batches=2, n=N) < 1e-4
    assert dataclasses.replace(METHOD, maxrl=False).error(run, 2, mini_batches=2, n=N) > 1e-3
    hopeless = [group for step in (1, 2) for group in run.groups(step) if not any(row["correct"] for row in group)]
    assert any(row["weight"] and row["advantage"] for group in hopeless for row in group)
    cut_off = [row for row in run.rows(1) if len(row["output"]) == RESPONSE_LENGTH]
    assert any(re.search(row["gts"], row["output"]) for row in cut_off)
    assert {(row["score"], row["correct"]) for row in cut_off} == {(-1, False)}
    assert run.metrics[1]["brorl/rollout/unfinished_share"] == len(cut_off) / run.metrics[1]["brorl/rollout/count"]
