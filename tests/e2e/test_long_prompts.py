"""Prompts over data.max_prompt_length are dropped by a recipe, cut under a user's own setting, and counted by both."""

import pytest

from support import tiny

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

FITS, TOO_LONG = 10**12, 10**13  # with "+1?", 16 and 17 tokens


@pytest.fixture
def flags(tmp_path):
    rows = tiny.save_rows(tmp_path / "rows.parquet", [tiny.problem(number) for number in (1, TOO_LONG, FITS, 2, 3)])
    return f"data.train_files={rows}", f"data.val_files={rows}", "data.shuffle=false", "trainer.total_training_steps=1"


def test_a_recipe_drops_and_counts_them(launch, tmp_path, flags):
    run = launch(tmp_path, "grpo", *flags)
    assert {row["input"] for row in run.rows(1)} == {f"{number}+1?" for number in (1, FITS, 2, 3)}
    assert all(f"dropped 1 of the 5 prompts in data.{name}_files" in run.log for name in ("train", "val"))
    refused = launch(tmp_path / "none", "grpo", *flags, "data.max_prompt_length=2", fails=True)
    assert "verl-brorl: data.filter_overlong_prompts has dropped 5 of the 5" in refused.log


def test_a_method_keeps_the_users_setting_and_counts_those_that_are_cut(launch, tmp_path, flags):
    own = ("actor_rollout_ref.actor.ppo_mini_batch_size=4", "algorithm.adv_estimator=grpo", "trainer.test_freq=1")
    run = launch(tmp_path, None, *flags, *own, "+method=adaptive", "brorl.grow.max_n=16")
    assert f"{str(TOO_LONG)[1:]}+1?" in {row["input"] for row in run.rows(1)}
    assert run.metrics[1]["brorl/rollout/cut_prompts"] == 1
    assert all(f"1 of {total} prompts lost their start" in run.log for total in ("this step's 4", "validation's 5"))
