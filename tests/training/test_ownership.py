import json

import pytest

from verl_brorl.errors import UsageError
from verl_brorl.training.driver.step_log import likely_cause
from verl_brorl.training.state.checkpoints import identity, require_same_run

MODEL = "actor_rollout_ref.model.path"


@pytest.fixture
def resume(recipe_with, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "global_step_5").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    first = (f"trainer.default_local_dir={tmp_path}", f"{MODEL}=model")
    (tmp_path / "global_step_5/brorl.json").write_text(
        json.dumps({"identity": identity(recipe_with("rl_plus", *first))})
    )
    return lambda flags: require_same_run(recipe_with("rl_plus", *first, *flags.split()))


@pytest.mark.parametrize("flag", [f"{MODEL}=Qwen/Qwen3-4B", "brorl.expert.key=null", "algorithm.adv_estimator=grpo"])
def test_an_automatic_resume_under_another_model_or_method_stops(resume, flag):
    with pytest.raises(UsageError, match=f"{flag.partition('=')[0]} was"):
        resume(flag)
    resume(f"{flag} trainer.resume_mode=resume_path")


def test_the_same_model_by_another_path_and_another_n_resume(resume, tmp_path):
    assert resume(f"{MODEL}={tmp_path}/model actor_rollout_ref.rollout.n=64") is None


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"rollout/unfinished_share": 0.9, "groups/all_wrong": 1}, "90% of the responses were cut off"),
        ({"groups/all_right": 0.75, "groups/all_wrong": 0.25}, "75% of the groups were all right"),
    ],
)
def test_the_likely_cause_of_idle_steps(metrics, cause):
    assert cause in likely_cause([{f"brorl/{name}": value for name, value in metrics.items()}])
