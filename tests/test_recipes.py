"""Recipes compose, and pass verl's own checks and ours, for a GPU cluster."""

import math
from dataclasses import asdict
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from verl_brorl.config.refusals import check_launch
from verl_brorl.config.settings import Settings
from verl_brorl.cpu import preflight

pytestmark = pytest.mark.costly

ROOT = Path(__file__).parents[1]
RECIPES = sorted(file.stem for file in (ROOT / "recipes").glob("*.yaml"))
METHODS = [name for name in RECIPES if name not in ("cpu", "megatron")]
# What `plugin`, which changes no hyper-parameter, leaves to the user.
USERS_OWN = ("algorithm.adv_estimator=grpo", "actor_rollout_ref.actor.use_dynamic_bsz=true")


def validate(config):
    check_launch(config)
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=False)
    node = config.actor_rollout_ref
    omega_conf_to_dataclass(node.rollout)
    omega_conf_to_dataclass(config.algorithm)
    assert node.actor.ppo_max_token_len_per_gpu >= config.data.max_prompt_length + config.data.max_response_length
    return omega_conf_to_dataclass(node.actor)


def flat(config):
    def walk(node, prefix):
        for key, value in node.items():
            yield from walk(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(walk(OmegaConf.to_container(config), ""))


@pytest.mark.parametrize("overlay", ["", ",megatron", ",cpu"])
@pytest.mark.parametrize("recipe", METHODS)
def test_every_recipe_composes_with_each_overlay(recipe_with, monkeypatch, recipe, overlay):
    flags = USERS_OWN if recipe == "plugin" else ()
    if overlay != ",cpu":
        flags += ("trainer.nnodes=8", "actor_rollout_ref.rollout.name=vllm")
    config = recipe_with(f"[{recipe}{overlay}]", *flags)
    assert type(validate(config)).__name__ == ("McoreActorConfig" if overlay == ",megatron" else "FSDPActorConfig")
    monkeypatch.setenv("VERL_PLATFORM", "cpu")
    assert (preflight.problems(config) == []) == (overlay == ",cpu")
    assert "reward_kwargs" not in config.reward.custom_reward_function
    assert not config.actor_rollout_ref.model.override_config


def test_plugin_changes_no_hyper_parameter_and_states_the_defaults(compose):
    stock, plugin = flat(compose()), compose("+recipe=plugin")
    assert {key for key, value in flat(plugin).items() if stock.get(key, ...) != value and "brorl." not in key} == {
        "trainer.v1.trainer_mode",
        "actor_rollout_ref.rollout.agent.agent_loop_manager_class",
        "transfer_queue.backend.SimpleStorage.total_storage_size",
    }
    assert OmegaConf.to_container(plugin.brorl) == asdict(Settings())
    assert compose("+recipe=brorl").transfer_queue.backend.SimpleStorage.total_storage_size > 20 * 128 * 512


@pytest.mark.parametrize(
    ("recipe", "flags", "rate", "mini_batch"),
    [
        ("brorl", "", 2.828e-6, 16),
        ("prorl", "", 1e-6, 64),
        ("[brorl,megatron]", "actor_rollout_ref.rollout.n=64", 1e-6, 16),
        ("brorl", "data.train_batch_size=32", 1.414e-6, 4),
        ("brorl", "data.train_batch_size=12", 1e-6 * math.sqrt(0.75), 2),
        ("brorl", "data.train_batch_size=1 actor_rollout_ref.rollout.n=2", 1e-6 / 64, 1),
        ("brorl", "actor_rollout_ref.actor.optim.lr=5e-7 actor_rollout_ref.actor.ppo_mini_batch_size=2", 5e-7, 2),
        ("rl_plus", "", 1e-6, 64),
        ("adaptive", "data.train_batch_size=32", 1e-6, 4),
    ],
)
def test_rate_and_mini_batches_follow_the_users_batch(recipe_with, recipe, flags, rate, mini_batch):
    actor = recipe_with(recipe, *flags.split()).actor_rollout_ref.actor
    assert (actor.optim.lr, actor.ppo_mini_batch_size) == (pytest.approx(rate, rel=1e-3), mini_batch)


@pytest.mark.parametrize(
    ("recipe", "flags", "of_actor", "of_reference"),
    [
        ("brorl", "", 20_480, 20_480),
        ("brorl", "actor.ulysses_sequence_parallel_size=4", 5120, 5120),
        ("rl_plus", "actor.ulysses_sequence_parallel_size=7", 1317, 1317),  # 7 x 1,316 is less than a row
        ("[brorl,megatron]", "actor.megatron.context_parallel_size=2", 10_240, 10_240),
        # The reference does not follow this key, and so must hold a whole row on one GPU.
        ("brorl", "actor.fsdp_config.ulysses_sequence_parallel_size=4", 5120, 16_384),
        ("rl_plus", "actor.ulysses_sequence_parallel_size=4 ref.ulysses_sequence_parallel_size=2", 2304, 4608),
        ("brorl", "actor.ulysses_sequence_parallel_size=4 actor.ppo_max_token_len_per_gpu=9000", 9000, 9000),
        ("brorl", "actor.ppo_max_token_len_per_gpu=64", 64, 64),
    ],
)
def test_gpus_that_share_rows_share_the_limit_on_tokens(recipe_with, recipe, flags, of_actor, of_reference):
    node = recipe_with(recipe, *(f"actor_rollout_ref.{flag}" for flag in flags.split())).actor_rollout_ref
    assert node.actor.ppo_max_token_len_per_gpu == node.rollout.log_prob_max_token_len_per_gpu == of_actor
    assert node.ref.log_prob_max_token_len_per_gpu == of_reference
