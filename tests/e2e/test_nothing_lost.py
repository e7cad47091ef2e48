"""A run keeps its weights, its folder and its log to itself, and stops when it has long learnt nothing."""

import fcntl
import json

import pytest

from support import adaptive, tiny
from support.adaptive import BARREN, TAUGHT, save_steps
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def checkpoints(folder):
    return sorted(path.parent.name for path in folder.glob("global_step_*/actor"))


def test_a_run_ends_with_its_weights_and_no_other_takes_them_unasked(launch, tmp_path):
    data = f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', [tiny.problem(n) for n in range(8)])}"
    flags = (data, "trainer.total_training_steps=9", "trainer.total_epochs=1", "trainer.test_freq=1")
    launch(tmp_path, "rl_plus", *flags, "trainer.val_before_train=true")
    assert checkpoints(tmp_path) == ["global_step_2"]

    log = launch(tmp_path, "grpo", *flags, fails=True).log
    assert "is another run's checkpoint: the recipe was rl_plus and is now grpo" in log
    assert all(cure in log for cure in ("trainer.experiment_name", "trainer.resume_mode=resume_path"))
    assert "Loading weights" not in log

    explicit = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_2")
    assert sorted(launch(tmp_path, "grpo", *flags, *explicit, "trainer.total_epochs=2").metrics) == [3, 4]
    assert checkpoints(tmp_path) == ["global_step_2", "global_step_4"]

    before = read_history(tmp_path)
    with (tmp_path / "brorl.lock").open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert "Another trainer is running in" in launch(tmp_path, "grpo", *flags, fails=True).log
        only = ("trainer.val_only=true", "actor_rollout_ref.rollout.val_kwargs.n=3")
        assert sorted(launch(tmp_path, "grpo", *flags, *explicit, *only, "trainer.total_epochs=2").metrics) == [2]
    after = read_history(tmp_path)
    assert (after.steps, after.validations) == (before.steps, before.validations)
    assert list(after.steps) == [1, 2, 3, 4]


def test_a_run_that_has_long_learnt_nothing_saves_and_stops(launch, tmp_path):
    data = save_steps(tmp_path / "train.parquet", BARREN, TAUGHT, *[["hopeless"] * 8] * 6)
    flags = (data, "brorl.max_idle_steps=2", "trainer.total_training_steps=8")
    run = launch(tmp_path, "adaptive", *adaptive.FLAGS, *flags, fails=True)
    assert "verl-brorl: The last 2 steps had nothing to learn from" in run.log
    assert "100% of the groups were all wrong" in run.log
    assert (checkpoints(tmp_path), "To resume" in run.log) == (["global_step_4"], False)


def test_a_resume_takes_the_critics_new_rate_and_keeps_the_kl_coefficient(launch, inputs, tmp_path):
    flags = ["algorithm.adv_estimator=gae", f"critic.model.path={inputs}/model", "algorithm.use_kl_in_reward=true"]
    flags += ["algorithm.kl_ctrl.type=adaptive", "algorithm.kl_ctrl.horizon=32"]
    flags += ["actor_rollout_ref.actor.ppo_mini_batch_size=4"]
    first = launch(tmp_path, "plugin", *flags, "critic.optim.lr=1e-3").metrics
    resumed = launch(tmp_path, "plugin", *flags, "critic.optim.lr=2e-4", "trainer.total_training_steps=3").metrics
    assert (first[2]["critic/lr"], resumed[3]["critic/lr"]) == pytest.approx((1e-3, 2e-4))
    # Far below its target, the KL lowers the coefficient by a fifth in each step of 32 rows.
    coefficients = [metrics["actor/reward_kl_penalty_coeff"] for metrics in (first[1], first[2], resumed[3])]
    assert coefficients == pytest.approx([1e-3, 8e-4, 6.4e-4])
    assert json.loads((tmp_path / "global_step_3/brorl.json").read_text())["version"] == 1
