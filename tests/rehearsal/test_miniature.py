"""What a rehearsal does to a command, and what it concludes, without Ray."""

import pytest
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from verl_brorl.cpu import preflight
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal import Rehearsal
from verl_brorl.rehearsal.miniature import Miniature
from verl_brorl.rehearsal.observations import RewardTrial, shorten_error
from verl_brorl.rehearsal.rewards import judge_reward, right_answers

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))


@pytest.mark.costly
def test_the_method_stays_and_nothing_reaches_outside(recipe_with, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_PLATFORM", "cpu")
    monkeypatch.setenv("HOME", "/home/me")
    outside = {
        "trainer.default_local_dir": "/outside/a",
        "trainer.rollout_data_dir": "/outside/b",
        "trainer.default_hdfs_dir": "hdfs://outside",
        "trainer.checkpoint_callback_class": "outside.Upload",
        "trainer.resume_from_path": "/outside/global_step_3",
        "ray_kwargs.ray_init.address": "outside:6379",
        f"{ROLLOUT}.trace.backend": "outside",
        "trainer.logger": "[outside]",
    }
    flags = [f"{ACTOR}.megatron.tensor_model_parallel_size=4", f"{MODEL}.external_lib=mine", f"{MODEL}.lora.rank=64"]
    flags += [f"{ACTOR}.policy_loss.loss_mode=cispo", "data.train_files=~/a.parquet", "trainer.nnodes=8"]
    flags += [
        "brorl.method=null",
        "algorithm.adv_estimator=pass_at_k",
        "algorithm.pass_at_k=6",
        "ray_kwargs.ray_init.runtime_env.env_vars.KEY=k",
    ]
    real = recipe_with("[adaptive,megatron]", *flags, *(f"{key}={value}" for key, value in outside.items()))
    miniature = Miniature(real, tmp_path)
    config = miniature.config
    assert "outside" not in OmegaConf.to_yaml(config)
    assert preflight.problems(config) == []
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    assert (type(actor).__name__, actor.policy_loss.loss_mode, actor.clip_ratio_high) == (
        "FSDPActorConfig",
        "cispo",
        0.28,
    )
    assert (config.actor_rollout_ref.rollout.n, config.brorl.grow.max_n) == (8, 16)  # k must stay below n
    assert (config.data.train_files, config.actor_rollout_ref.model.lora_rank) == ("/home/me/a.parquet", 8)
    assert ("mine" in config.actor_rollout_ref.model.external_lib, miniature.environment["KEY"]) == (True, "k")
    assert "trainer.checkpoint_callback_class" in miniature.replaced[0]


@pytest.mark.costly
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{ACTOR}.ppo_max_token_len_per_gpu=4096", "ppo_max_token_len_per_gpu=4096 .*Raise it to 9216"),
        (f"{ACTOR}.use_dynamic_bsz=false", "verl refuses the command: .*ppo_micro_batch_size"),
        ("trainer.resume_mode=resume_path trainer.resume_from_path=none/global_step_1", "holds no actor"),
        (f"{MODEL}.path=hdfs://models/qwen", "would be copied whole"),
        (f"{MODEL}.override_config=null", "failed on the error above"),
    ],
)
def test_a_failure_never_lets_the_real_run_start(recipe_with, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        Rehearsal().on_job_start(recipe_with("rl_plus", "brorl.rehearse=true", *flags.split()))


@pytest.mark.parametrize(
    ("trials", "said"),
    [
        ([RewardTrial("a", -1, gold=-1), RewardTrial("a", -1, gold=1)], "pays a right answer of a (1, against -1"),
        ([RewardTrial("a", 0.1, True, gold=1)], "Raise brorl.right_at"),
        ([RewardTrial("a", 0, trace=1, gold=0), RewardTrial("b", 0, gold=0)], "scores b without an error, but"),
        ([RewardTrial("code", 0)], "no right answer to try"),
        ([RewardTrial("game", None)], "game, whose agent loop scores its own"),
    ],
)
def test_what_is_said_of_a_reward(trials, said):
    assert said in " ".join(judge_reward(trials))


@pytest.mark.parametrize(
    "trials",
    [
        [RewardTrial("b", 0, gold=0)],
        [RewardTrial("b", 1, True, trace=1, gold=1)],
        [RewardTrial("a", 0, gold=1), RewardTrial("b", 0, gold=0)],
        [RewardTrial("a", 0, trace=1, gold=0), RewardTrial("b", 0, trace=0, gold=0)],
    ],
)
def test_a_source_whose_right_answers_earn_no_more_than_wrong_ones_fails(trials):
    with pytest.raises(UsageError, match="pays no right answer of b:"):
        judge_reward(trials)


def test_only_a_gold_that_is_an_answer_is_written_out():
    assert "#### 7" in right_answers("any", ["7", "seven"])
    assert right_answers("taco", '{"inputs": ["1"], "outputs": ["2"]}') == right_answers("any", {"a": 1}) == []


def test_a_traceback_shrinks_to_its_error_and_place():
    text = (
        'it failed:\nTraceback (most recent call last):\n  File "verl.py", line 1, in f\n    g()\n'
        '  File "mine.py", line 2, in g\n    x["a"]\nKeyError: \'a\'\n\nThe above exception was the direct cause\n\n'
        'Traceback (most recent call last):\n  File "ours.py", line 3, in h\nRuntimeError: its thread raised KeyError\n'
    )
    assert shorten_error(text) == "it failed:\nKeyError: 'a' (at mine.py:2)"
