"""A method sets its idea over a command and nothing else, and no flag of ours cancels one of the user's."""

import math
import os
import subprocess
from types import SimpleNamespace

import datasets
import pytest
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from support import tiny
from support.commands import ACTOR, GRPO, LORA, MODEL, OWN_POOL, REF, REWARD_MODEL, ROLLOUT, search_r1_row
from verl_brorl.config.paths import path_problems
from verl_brorl.config.recipes import flattened
from verl_brorl.config.refusals import check_launch
from verl_brorl.config.scoring import require_scorable_rows
from verl_brorl.errors import UsageError
from verl_brorl.local_ray import MAIN_PPO

pytestmark = pytest.mark.costly

ESTIMATOR, MODE, REWARD = "algorithm.adv_estimator", "trainer.v1.trainer_mode", "reward.custom_reward_function"
MANAGER, CAPACITY = (
    f"{ROLLOUT}.agent.agent_loop_manager_class",
    "transfer_queue.backend.SimpleStorage.total_storage_size",
)
OF_THE_PLUGIN = {MODE, MANAGER, CAPACITY}
DAPO = (
    f"{ACTOR}.clip_ratio_high=0.28",
    f"{ACTOR}.use_kl_loss=False",
    "algorithm.filter_groups.enable=True",
    "algorithm.filter_groups.metric=acc",
    "reward.reward_manager.name=dapo",
    "+reward.reward_kwargs.overlong_buffer_cfg.enable=False",
    f"{ROLLOUT}.val_kwargs.n=32",
)
# Each is added to GRPO, with what adaptive must change beside the estimator.
COMMANDS = {
    "grpo": ((), {}),
    "dapo": (DAPO, {}),
    "gspo on megatron": (
        (
            "model_engine=megatron",
            f"{ACTOR}.policy_loss.loss_mode=gspo",
            f"{REF}.megatron.tensor_model_parallel_size=4",
        ),
        {},
    ),
    "rloo with lora": ((f"{ESTIMATOR}=rloo", *LORA, "algorithm.rollout_correction.rollout_is=token"), {}),
    "a tool agent": ((f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.agent.default_agent_loop=tool_agent"), {}),
    "a reward model": ((*REWARD_MODEL, *OWN_POOL), {}),
    "dr. grpo": (
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "algorithm.norm_adv_by_std_in_grpo=False"),
        {f"{ACTOR}.loss_scale_factor": 2048},
    ),
    "async": ((f"{MODE}=colocate_async",), {"trainer.v1.sampler.max_off_policy_strategy": "wait"}),
}


def changes(stock, config):
    """Of verl's settings, apart from those that put the plugin in place."""
    config = config.copy()
    config.trainer.v1.trainer_mode = "sync"  # resolving ours would import the trainer
    before, after = (
        flattened({key: OmegaConf.to_container(each[key], resolve=True) for key in stock if key != "model_engine"})
        for each in (stock, config)
    )
    return {key: after[key] for key in before.keys() - OF_THE_PLUGIN if before[key] != after[key]}


def grpo_with(flags):
    return [flag for flag in GRPO if "model_engine=megatron" not in flags or "fsdp_config" not in flag] + list(flags)


@pytest.fixture
def own_yaml():
    """Stores a config of the user's that builds on verl's, and returns the argument that names it."""

    def own_yaml(*flags, defaults=()):
        node = OmegaConf.from_dotlist(list(flags))
        node.defaults = ["ppo_trainer", *defaults, "_self_"]
        ConfigStore.instance().store("mine", node)
        return {"config_name": "mine"}

    return own_yaml


@pytest.mark.parametrize("name", COMMANDS)
def test_adaptive_changes_only_its_own_settings(compose, launched, name):
    flags, needs = grpo_with(COMMANDS[name][0]), COMMANDS[name][1]
    config, summary = launched(*flags, "+method=adaptive")
    assert changes(compose(*flags), config) == {ESTIMATOR: "maxrl"} | needs
    assert (config.brorl.grow.max_n, config.brorl.grow.train_rows, config.brorl.cut_off_is_wrong) == (512, 2, False)
    assert config.brorl.mode == ("colocate_async" if name == "async" else "sync")
    assert [key for key in (ESTIMATOR, *needs) if f"{key}=" not in summary] == []
    assert len(summary.splitlines()) <= 10


def test_adaptive_trains_on_every_row_where_a_setting_needs_them_all(launched):
    flags = (*GRPO, "algorithm.use_kl_in_reward=True", "+method=adaptive")
    config, summary = launched(*flags)
    assert (config.brorl.grow.max_n, config.brorl.grow.train_rows) == (512, None)
    assert "algorithm.use_kl_in_reward" in summary
    with pytest.raises(UsageError, match=r"brorl\.grow\.train_rows=null"):
        launched(*flags, "brorl.grow.train_rows=2")


def test_brorl_sets_n_and_the_rate(compose, launched):
    for flags, n in ((), 512), (("brorl.n=20",), 20):
        config, summary = launched(*GRPO, "+method=brorl", *flags)
        assert changes(compose(*GRPO), config) == {
            **dict.fromkeys((f"{ROLLOUT}.n", f"{ACTOR}.rollout_n", f"{REF}.rollout_n", "critic.rollout_n"), n),
            f"{ACTOR}.optim.lr": pytest.approx(1e-6 * math.sqrt(n / 5)),
        }
        assert f"{ROLLOUT}.n={n} (you had 5)" in summary


def test_rl_plus_sets_the_estimator_the_loss_and_the_expert(compose, launched):
    flags = (*GRPO, f"{ACTOR}.policy_loss.loss_mode=gspo", f"{CAPACITY}=1000")
    config, summary = launched("+method=rl_plus", *flags)
    assert changes(compose(*flags), config) == {ESTIMATOR: "exploration", f"{ACTOR}.policy_loss.loss_mode": "mis"}
    assert (config.brorl.expert.key, "clips nothing" in summary) == ("target", True)
    assert OmegaConf.select(config, CAPACITY) > 1024 * 5


@pytest.mark.parametrize("order", [1, -1])
def test_a_method_goes_over_a_recipe_in_either_order(launched, order):
    config, _ = launched(*["+recipe=prorl", "+method=adaptive", "brorl.grow.budget=0.5"][::order])
    ours = config.brorl
    assert (config.algorithm.adv_estimator, config.actor_rollout_ref.rollout.n) == ("maxrl", 16)
    assert (ours.grow.max_n, ours.grow.budget, ours.cut_off_is_wrong, ours.reference_reset_every) == (
        512,
        0.5,
        True,
        200,
    )


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_method_reads_the_users_own_yaml(launched, own_yaml, by_flag):
    flags = (f"{ESTIMATOR}=grpo", f"{ROLLOUT}.n=8", f"{ACTOR}.optim.lr=2e-6", f"{MODE}=colocate_async")
    mine = own_yaml(*flags, defaults=[] if by_flag else [{"method": "brorl"}])
    config, _ = launched("+method=brorl", **mine) if by_flag else launched(**mine)
    assert (config.actor_rollout_ref.rollout.n, config.actor_rollout_ref.actor.optim.lr) == (512, pytest.approx(16e-6))
    assert config.brorl.mode == "colocate_async"


@pytest.mark.parametrize(
    ("method", "flags", "cause"),
    [
        ("adaptive", f"{ESTIMATOR}=gae", "critic"),
        ("rl_plus", "critic.enable=true", "critic.enable=true"),
        ("adaptive", f"{ROLLOUT}.n=1", "rollout.n=1"),
        ("adaptive", "distillation.enabled=true", "distillation.enabled"),
        ("adaptive", " ".join(REWARD_MODEL), "enable_resource_pool"),
        ("rl_plus", "algorithm.rollout_correction.bypass_mode=true", "bypass_mode"),
        ("brorl", "brorl.n=4", "brorl.n=4"),
    ],
)
def test_where_it_cannot_apply_the_cure_is_the_plugin_alone(launched, recipe_with, method, flags, cause):
    with pytest.raises(UsageError) as refusal:
        launched(*GRPO, *flags.split(), f"+method={method}")
    assert cause in str(refusal.value)
    assert "+recipe=plugin" in str(refusal.value)
    assert "=null" not in str(refusal.value)
    check_launch(recipe_with("plugin", *GRPO, *flags.split()))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("+recipe=adaptive", "adv_estimator=grpo remove +method=adaptive"),
        ("+recipe=plugin brorl.method=adaptive", "+method=adaptive"),
        ("+recipe=prorl brorl.n=64", "brorl.n rollout.n"),
        (f"+method=adaptive {MODE}=colocate_async brorl.mode=sync", "trainer_mode brorl.mode"),
        (f"+method=adaptive {MODE}=mine", "trainer_mode=mine"),
        (f"+recipe=plugin {MODE}=sync {MANAGER}=mine.Manager", "mine.Manager LargeNRolloutManager"),
        (f"+recipe=plugin custom_reward_function.path=a.py {REWARD}.path=b.py", "a.py b.py"),
        ("+method=adaptive reward_model.reward_manager=prime", "prime dapo"),
        (f"+recipe=plugin {' '.join(REWARD_MODEL)} {REWARD}.path=pkg://verl_brorl.rewards", "never called"),
        (f"+recipe=prorl {' '.join(REWARD_MODEL + OWN_POOL)}", "filter_groups.metric=reward"),
    ],
)
def test_what_would_be_cancelled_is_refused(launched, flags, words):
    with pytest.raises(UsageError) as refusal:
        launched(*GRPO, *flags.split())
    assert [word for word in words.split() if word not in str(refusal.value)] == []


def test_a_recipe_keeps_the_reward_and_refuses_the_manager_of_the_users_yaml(launched, own_yaml):
    config, _ = launched("+recipe=adaptive", **own_yaml(f"{REWARD}.path=mine.py", f"{REWARD}.name=score"))
    assert dict(config.reward.custom_reward_function) == {"path": "mine.py", "name": "score"}
    with pytest.raises(UsageError, match=r"mine\.Manager"):
        launched("+recipe=adaptive", **own_yaml(f"{MANAGER}=mine.Manager"))


def test_a_recipe_leaves_a_reward_model_to_score(launched):
    config, summary = launched("+recipe=adaptive", *REWARD_MODEL, *OWN_POOL)
    assert config.reward.custom_reward_function.path is None
    assert "some/judge" in summary
    assert "brorl.right_at=1" in summary


@pytest.mark.parametrize("ours", ["+method=adaptive", "+recipe=prorl"])
def test_the_old_reward_keys_are_honoured(launched, ours):
    old = ("custom_reward_function.path=mine.py", "reward_model.reward_manager=dapo", "sandbox_fusion.url=http://a")
    config, summary = launched(*GRPO, *old, "+reward_model.reward_kwargs.max_resp_len=9", ours)
    reward = config.reward
    assert dict(reward.custom_reward_function) == {"path": "mine.py", "name": "compute_score"}
    assert (reward.reward_manager.name, reward.reward_kwargs.max_resp_len) == ("dapo", 9)
    assert (reward.sandbox_fusion.url, reward.sandbox_fusion.max_concurrent) == ("http://a", 64)
    assert "reward.reward_manager.name=dapo" in summary


def test_a_reset_that_nobody_asked_for_refuses_nothing(launched):
    config, summary = launched("+recipe=adaptive", f"{ACTOR}.fsdp_config.fsdp_size=4")
    assert config.brorl.reference_reset_every is None
    assert "never reset" in summary
    assert f"{REF}.fsdp_config.fsdp_size" in summary


def require_scorable(config, rows):
    require_scorable_rows(config, [SimpleNamespace(dataframe=datasets.Dataset.from_list(rows))])


@pytest.mark.parametrize("gold", [{"target": ["Paris"]}, '{"target": ["Paris"]}', "{'target': 24}", "", None])
def test_a_source_with_no_gold_that_our_reward_reads_is_refused(recipe_with, gold):
    rows = [tiny.problem(number, "searchR1_nq", reward_model={"ground_truth": gold}) for number in range(3)]
    with pytest.raises(UsageError, match=r"no gold of searchR1_nq.*\+method="):
        require_scorable(recipe_with("adaptive"), rows)
    require_scorable(recipe_with("plugin"), rows)
    require_scorable(recipe_with("adaptive", f"{REWARD}.reward_kwargs.scorers.search*=verl"), rows)
    require_scorable(recipe_with("adaptive"), [row | {"agent_name": "scores_itself"} for row in rows])


def test_one_bad_gold_stops_no_run_and_dicts_stop_it_before_ray_starts(recipe_with, tmp_path):
    require_scorable(recipe_with("adaptive"), [tiny.problem(0, reward_model={"ground_truth": ""}), tiny.problem(1)])
    data = tiny.save_rows(tmp_path / "search.parquet", [search_r1_row(number) for number in range(3)])
    files = (f"data.train_files={data}", f"data.val_files={data}", f"{MODEL}.path={tiny.save_model(tmp_path / 'm')}")
    assert list(path_problems(recipe_with("plugin", *files, f"{ESTIMATOR}=grpo"))) == []
    with pytest.raises(UsageError, match="no gold of searchR1_nq"):
        list(path_problems(recipe_with("adaptive", *files)))


@pytest.mark.slow
def test_main_ppo_applies_a_method_over_a_config_file_of_the_users(tmp_path):
    mine = {"defaults": ["ppo_trainer", "_self_"], "hydra": {"searchpath": ["pkg://verl.trainer.config"]}}
    OmegaConf.save(
        OmegaConf.merge(mine, OmegaConf.from_dotlist([f"{ESTIMATOR}=gae", "critic.model.path=a/b"])),
        tmp_path / "mine.yaml",
    )
    command = [*MAIN_PPO, f"--config-path={tmp_path}", "--config-name=mine", "+method=adaptive", "trainer.use_v1=false"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True, timeout=300)
    assert (result.returncode, "baseline from a critic" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_sweep_is_refused_where_the_method_could_not_be_applied(tmp_path):
    command = [*MAIN_PPO, "--multirun", *GRPO, "+method=brorl", "trainer.use_v1=false"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "--multirun" in result.stderr
    assert f"{ACTOR}.optim.lr, {ROLLOUT}.n" in result.stderr
