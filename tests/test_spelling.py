"""A misspelt recipe or key is refused with the nearest right one."""

import os
import subprocess
from pathlib import Path

import pytest
import verl

from verl_brorl.config.spelling import misspellings
from verl_brorl.local_ray import MAIN_PPO

CONFIGS = Path(verl.__file__).parent / "trainer/config"
ACTOR = "actor_rollout_ref.actor"


def mistakes(flags):
    return misspellings(flags.split(), CONFIGS, "ppo_trainer")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("+recipe=adaptiv", "Did you mean adaptive?"),
        ("+recipe=RL-PLUS", "Did you mean rl_plus?"),
        ("+recipe=[brorl,megatorn]", "Did you mean megatron?"),
        ("+recipes=adaptive", "Did you mean +recipe=adaptive?"),
        ("+Recipe=[rl_plus,cpu]", "Did you mean +recipe=[rl_plus,cpu]?"),
        ("+brorl.rehearse=true", "Add +method="),
        ("+method=adaptiv", "Did you mean adaptive?"),
        ("+method=plugin", "Did you mean +recipe=plugin?"),
        ("+methods=brorl", "Did you mean +method=brorl?"),
        ("+method=[adaptive,cpu]", "+method=adaptive +recipe=megatron"),
    ],
)
def test_a_wrong_recipe(flags, advice):
    (mistake,) = mistakes(flags)
    assert advice in mistake


@pytest.mark.costly
def test_wrong_keys():
    right = {
        "brorl.rehearsal": "brorl.rehearse",
        "borl.expert.key": "brorl.expert.key",
        "trainer.save_feq": "trainer.save_freq",
        f"{ACTOR}.lr": f"{ACTOR}.optim.lr",
        "+trainer.save_frq": "trainer.save_freq",
        "+trainer.tset_freq": "trainer.test_freq",
        "+data.Max-Prompt-Length": "data.max_prompt_length",
        "+trainr.nnodes": "trainer.nnodes",
        "rollout.n": "actor_rollout_ref.rollout.n",
        "+actor_rollout_ref.rollout.temprature": "actor_rollout_ref.rollout.temperature",
    }
    found = mistakes("+recipe=adaptive data.seed=1 " + " ".join(f"{key}=1" for key in right))
    for line, (key, meant) in zip(found, right.items(), strict=True):
        assert line.startswith(f"{key.lstrip('+')} ")
        assert f" {meant}?" in line


@pytest.mark.costly
@pytest.mark.parametrize(
    "flags",
    [
        "trainer.save_feq=1 +recipes=soup",  # no recipe of ours, so none of our business
        f"+recipe=[brorl,megatron] {ACTOR}.megatron.param_offload=true hydra.run.dir=x ~hydra.callbacks",
        "+recipe=brorl +algorithm.pass_at_k=2 +data.mine={a:{b:1}} data.mine.a.b=2 +data.x.y=1 data.x={y:2}"
        f" +{ACTOR}.fsdp_config.mixed_precision.param_dtype=bf16 +actor_rollout_ref.rollout.limit_images=3"
        " +actor_rollout_ref.rollout.engine_kwargs.vllm.block_size=16 trainer.logger.0=file",
        "+method=adaptive +data.min_prompt_length=1 +algorithm.gamma2=1 +algorithm.tau=1 ++data.prompt_keys=[a]"
        " +reward.reward_kwargs={a:1} +reward.custom_reward_function.reward_kwargs.a=1",
        f"+recipe=brorl model_engine=megatron {ACTOR}.megatron.param_offload=true",
    ],
)
def test_what_hydra_takes_is_left_alone(flags):
    assert mistakes(flags) == []


@pytest.mark.costly
def test_main_ppo_says_so_in_one_line(tmp_path):
    command = [*MAIN_PPO, "+recipe=adaptive", "brorl.grow.budgt=2"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert "verl-brorl: brorl.grow.budgt " in last_line
    assert "brorl.grow.budget?" in last_line
