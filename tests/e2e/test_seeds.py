"""`brorl.seed` makes the continuations of one checkpoint independent, and a run with it still resumes as itself."""

import pytest

from support import tiny

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_continuations_differ_by_their_seed_alone(launch, tmp_path):
    data = tiny.save_rows(tmp_path / "train.parquet", [tiny.problem(number) for number in range(64)])
    flags = (f"data.train_files={data}", "data.shuffle=true", "data.seed=7", "trainer.save_freq=1")
    flags += ("actor_rollout_ref.rollout.full_determinism=true", "actor_rollout_ref.actor.optim.lr=0")
    launch(tmp_path / "parent", "grpo", *flags, "trainer.total_training_steps=1")
    flags += ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/parent/global_step_1")

    def continued(name, seed, last_step):
        steps = f"trainer.total_training_steps={last_step}"
        validates = "trainer.test_freq=1", f"trainer.validation_data_dir={tmp_path / name}/val"
        return launch(tmp_path / name, "grpo", *flags, f"brorl.seed={seed}", steps, *validates)

    def column(run, step, name, kind="train"):
        return [row[name] for row in run.rows(step, kind)]

    first, other = continued("first", 1, 3), continued("other", 2, 2)
    assert set(column(first, 2, "input")) != set(column(other, 2, "input"))
    assert column(first, 2, "input", "val") == column(other, 2, "input", "val")
    assert column(first, 2, "output", "val") != column(other, 2, "output", "val")
    continued("twin", 1, 2)
    twin = continued("twin", 1, 3)
    assert all(column(twin, step, name) == column(first, step, name) for step in (2, 3) for name in ("input", "output"))
