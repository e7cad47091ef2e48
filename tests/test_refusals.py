from contextlib import nullcontext, suppress

import pytest
import torch
from verl.trainer.ppo.core_algos import get_adv_estimator_fn

from verl_brorl.config.preflight import Preflight
from verl_brorl.config.refusals import check_launch
from verl_brorl.config.settings import ExpertSettings
from verl_brorl.cpu import preflight
from verl_brorl.errors import UsageError
from verl_brorl.methods import ESTIMATORS, PLANS, AdaptivePlan, GroupPlan
from verl_brorl.rows import TrainRow
from verl_brorl.training.driver.update import compute_row_advantages

ACTOR, ROLLOUT, MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
STOCK_MANAGER = f"{ROLLOUT}.agent.agent_loop_manager_class=null"
RESET = "brorl.reference_reset_every=200"
ABLATION = "brorl.method=null"
HALF = "brorl.train_fraction=0.5"
OWN, PREFIX = "brorl.expert.own=true", "brorl.expert.use=prefix"


@pytest.mark.parametrize(
    ("recipe", "flags", "words"),
    [
        ("rl_plus", "algorithm.rollout_correction.bypass_mode=true", "bypass_mode brorl.expert.key=null"),
        ("rl_plus", f"{ROLLOUT}.enable_rollout_routing_replay=true", "enable_rollout_routing_replay"),
        ("[rl_plus,megatron]", f"{ACTOR}.megatron.router_replay.mode=R2", "router_replay.mode"),
        ("rl_plus", "distillation.enabled=true", "distillation.enabled"),
        ("rl_plus", "brorl.expert.per_prompt=8", "brorl.expert.per_prompt rollout.n"),
        ("rl_plus", "algorithm.adv_estimator=gae", "adv_estimator=gae"),
        ("rl_plus", "algorithm.adv_estimator=exploraton", "not registered exploration"),
        ("rl_plus", "+brorl.expert.gama=1", "brorl.expert.gama brorl.expert.gamma?"),
        ("rl_plus", "+brorl.experts.key=x", "brorl.expert.key?"),
        ("rl_plus", "brorl.rollout.retries=two", "brorl.rollout.retries type"),
        ("rl_plus", "brorl.expert.share=1", "brorl.expert.share between"),
        ("rl_plus", "brorl.train_fraction=nan", "brorl.train_fraction"),
        ("rl_plus", "brorl.train_fraction=0.125", "brorl.train_fraction 1/8"),
        ("rl_plus", "brorl.mode=async", "brorl.mode colocate_async"),
        ("rl_plus", "brorl.mode=separate_async", "rollout.nnodes backend=nccl"),
        ("rl_plus", "brorl.reference_reset_every=5", "use_kl_loss brorl.reference_reset_every=null"),
        ("plugin", "trainer.default_local_dir=s3://bucket/run", "trainer.default_local_dir URL checkpoint_callback"),
        ("plugin", "trainer.rollout_data_dir=hdfs://dumps", "trainer.rollout_data_dir URL"),
        ("plugin", "trainer.default_hdfs_dir=hdfs://run", "trainer.default_hdfs_dir null"),
        ("plugin", "trainer.resume_mode=resume_path", "trainer.resume_from_path global_step_N"),
        ("plugin", "trainer.resume_mode=resume", "trainer.resume_mode resume_path"),
        ("plugin", "brorl.save_every_min=0", "brorl.save_every_min null"),
        ("[rl_plus,megatron]", f"{ACTOR}.checkpoint.async_save=true", "checkpoint.async_save false"),
        ("rl_plus", "trainer.use_v1=false", "trainer.use_v1"),
        ("rl_plus", "trainer.v1.trainer_mode=colocate_async", "trainer_mode brorl.mode"),
        ("rl_plus", STOCK_MANAGER, "agent_loop_manager_class LargeNRolloutManager"),
        ("rl_plus", f"{STOCK_MANAGER} trainer.v1.trainer_mode=sync", "brorl.mode"),
        ("luffy", "brorl.expert.share=0.2", "brorl.expert.share exploration"),
        ("luffy", "brorl.expert.ratio=oracle", "brorl.expert.ratio"),
        ("grpo", "brorl.expert.log_probs_key=x", "brorl.expert.key"),
        ("adaptive", PREFIX, "brorl.expert.key brorl.expert.own"),
        ("rl_plus", PREFIX, "brorl.expert.when=unsolved"),
        ("adaptive", f"{OWN} {PREFIX} {ROLLOUT}.agent.default_agent_loop=tool_agent", "single_turn_agent use=whole"),
        ("grpo", f"{OWN} {PREFIX} {ROLLOUT}.n=1", "baseline rollout.n"),
        ("adaptive", f"{PREFIX} brorl.expert.key=t brorl.expert.log_probs_key=p", "log_probs_key prefix"),
        ("grpo", f"{OWN} {PREFIX} algorithm.adv_estimator=gae", "adv_estimator=gae brorl.expert.use=whole"),
        ("brorl", f"{OWN} {ACTOR}.shuffle=true", "shuffle brorl.expert.own=false"),
        ("brorl", f"{OWN} algorithm.rollout_correction.bypass_mode=true", "bypass_mode brorl.expert.own=false"),
        ("rl_plus", f"{OWN} {ROLLOUT}.calculate_log_probs=false", "brorl.expert.own calculate_log_probs=true"),
        ("brorl_plus", OWN, "brorl.expert.share brorl.expert.own"),
        ("adaptive", f"{OWN} brorl.expert.per_prompt=2", "per_prompt=1"),
        ("adaptive", f"{OWN} brorl.record.max_kept_mb=0", "max_kept_mb"),
        ("adaptive", "brorl.revisit.solved=1.5", "brorl.revisit.solved"),
        ("adaptive", "brorl.revisit.solved=0 brorl.revisit.floor=0", "brorl.revisit.floor 0.01"),
        ("adaptive", "brorl.revisit.floor=0.2", "brorl.revisit.floor effect"),
        ("adaptive", "brorl.revisit.solved=0.5 +data.gen_batch_size=64", "data.gen_batch_size"),
        ("grpo", "brorl.revisit.solved=0.5 reward.reward_model.enable=true", "revisit.solved enable_resource_pool"),
        ("adaptive", "brorl.choice=mine", "brorl.choice brorl.modules"),
        ("brorl", f"{MODEL}.lora_rank=8 {RESET}", "lora_rank brorl.reference_reset_every=null"),
        ("[brorl,megatron]", f"{MODEL}.lora.rank=8 {RESET}", "LoRA"),
        ("[brorl,megatron]", f"actor_rollout_ref.ref.megatron.tensor_model_parallel_size=2 {RESET}", "tensor_model"),
        ("brorl", f"{ACTOR}.fsdp_config.fsdp_size=4 {RESET}", "ref.fsdp_config.fsdp_size"),
        ("brorl", f"{HALF} {ACTOR}.policy_loss.loss_mode=clip_cov", "clip_cov brorl.train_fraction=1"),
        ("brorl", f"{HALF} {ACTOR}.policy_loss.loss_mode=kl_cov", "kl_cov"),
        ("brorl", f"{HALF} {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "loss_scale_factor"),
        ("brorl", f"{HALF} algorithm.use_kl_in_reward=true", "use_kl_in_reward"),
        ("brorl", f"{HALF} algorithm.adv_estimator=reinforce_plus_plus", "adv_estimator"),
        ("brorl", f"{ROLLOUT}.name=sglang {ROLLOUT}.full_determinism=true", "enable_deterministic_inference=true"),
        ("rl_plus", f"brorl.mode=separate_async {MODEL}.lora_rank=8", "lora.merge=true"),
        ("brorl", f"{ROLLOUT}.n=1", "rollout.n=1 adv_estimator=brorl filter_groups.enable"),
        ("brorl", f"{ROLLOUT}.calculate_log_probs=false", "rollout_is calculate_log_probs=true"),
        ("brorl", "brorl.rollout.silence_timeout_s=0", "brorl.rollout.silence_timeout_s above"),
        ("brorl", "brorl.plan=grow", "brorl.plan default brorl.modules"),
        ("adaptive", "brorl.grow.max_n=9", "brorl.grow.max_n=9 rollout.n=8 10"),
        ("adaptive", "brorl.grow.max_n=1000000", "brorl.grow.max_n 65536"),
        ("adaptive", "brorl.grow.factor=1", "brorl.grow.factor least"),
        ("adaptive", "brorl.grow.budget=0", "brorl.grow.budget brorl.grow.max_n=null"),
        ("adaptive", "brorl.grow.train_rows=0", "brorl.grow.train_rows"),
        ("adaptive", "brorl.expert.when=never", "brorl.expert.when unsolved"),
        ("adaptive", "brorl.expert.key=target brorl.expert.share=0.1", "brorl.expert.share brorl.expert.when=always"),
        ("prorl", "brorl.length_term.weight=0.1 algorithm.adv_estimator=pass_at_k", "length_term.weight pass_at_k"),
        ("adaptive", "algorithm.use_kl_in_reward=true", "use_kl_in_reward brorl.grow.train_rows=null"),
        ("adaptive", f"{ABLATION} algorithm.adv_estimator=gae", "gae brorl.grow.max_n=null"),
        ("prorl", "algorithm.adv_estimator=pass_at_k +algorithm.pass_at_k=16", "+algorithm.pass_at_k rollout.n=16"),
        ("adaptive", "+algorithm.pass_at_k=2", "adv_estimator=pass_at_k"),
        ("adaptive", "algorithm.rollout_correction.rollout_is_batch_normalize=true", "brorl.grow.train_rows=null"),
        ("adaptive", HALF, "brorl.train_fraction whole groups"),
        ("adaptive", f"{ACTOR}.shuffle=true", "actor.shuffle whole groups"),
        ("adaptive", f"{ACTOR}.policy_loss.loss_mode=geo_mean", "geo_mean +recipe=plugin"),
        ("prorl", "brorl.grow.max_n=64 brorl.mode=colocate_async", "max_off_policy_strategy=wait"),
        ("prorl", "brorl.grow.budget=2", "brorl.grow.budget brorl.grow.max_n"),
        ("grpo", f"brorl.grow.train_rows=4 {ROLLOUT}.n=1", "brorl.grow.train_rows Raise"),
        ("brorl", "brorl.modules=[no_such_module]", "brorl.modules no_such_module PYTHONPATH"),
        ("brorl", "trainer.v1.sampler.custom_sampler.path=x.py", "custom_sampler"),
        ("brorl", "reward.custom_reward_function.path=pkg://verl_brorl/rewards", "Write pkg://verl_brorl.rewards."),
        ("brorl", "brorl.rollout.retries=true", "brorl.rollout.retries type"),
        ("brorl", "brorl.length_term.eta_min=2", "brorl.length_term.eta_max eta_min"),
        ("brorl", "brorl.right_at=inf", "brorl.right_at finite"),
        ("brorl", "reward.custom_reward_function.path=/no/such.py", "reward.custom_reward_function"),
    ],
)
def test_refusal_names_the_key_and_the_cure(recipe_with, recipe, flags, words):
    with pytest.raises(UsageError) as refusal:
        check_launch(recipe_with(recipe, *flags.split()))
    assert [word for word in words.split() if word not in str(refusal.value)] == []


@pytest.mark.parametrize("flag", [f"{MODEL}.lora_rank=8", f"{MODEL}.lora_adapter_path=a", f"{ACTOR}.use_kl_loss=false"])
def test_a_recipe_resets_the_reference_only_where_there_is_one(recipe_with, flag):
    check_launch(config := recipe_with("adaptive", flag))
    assert (config.brorl.reference_reset_every, recipe_with("adaptive").brorl.reference_reset_every) == (None, 200)


def test_waiting_experts_need_a_plan_that_knows_them_and_growth_needs_none(recipe_with, monkeypatch):
    monkeypatch.setitem(PLANS, "derived", type("Derived", (AdaptivePlan,), {}))
    monkeypatch.setitem(PLANS, "plain", GroupPlan)
    check_launch(recipe_with("adaptive", "brorl.plan=derived", "brorl.expert.key=target"))
    check_launch(recipe_with("adaptive", "brorl.plan=plain"))
    with pytest.raises(UsageError, match=r"brorl\.plan=plain .* AdaptivePlan"):
        check_launch(recipe_with("adaptive", "brorl.plan=plain", "brorl.expert.key=target"))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_of_one_are_refused_just_where_they_would_teach_nothing(recipe_with, estimator):
    config = recipe_with("grpo", f"algorithm.adv_estimator={estimator}", f"{ROLLOUT}.n=1")
    rows = [TrainRow(str(group), 0, 0, 1, 1, 1, 2, 1, 0, 0, reward=group % 2, policy_tokens=1) for group in range(4)]
    advantages = []
    with suppress(ValueError):  # verl's own refusal, a step into the run
        advantages = compute_row_advantages(rows, config.algorithm, ExpertSettings())
    with nullcontext() if any(advantages) else pytest.raises(UsageError, match="Raise n"):
        check_launch(config)


@pytest.mark.parametrize("estimator", ["brorl", "exploration"])
def test_groups_of_one_stop_a_run_that_uses_only_the_drop_in_flag(estimator):
    mask = torch.tensor([[1.0], [1.0], [0.0], [0.0]])  # the last two are verl's padding
    with pytest.raises(UsageError, match=r"Raise actor_rollout_ref\.rollout\.n"):
        get_adv_estimator_fn(estimator)(token_level_rewards=mask, response_mask=mask, index=["a", "b", "pad", "pad"])


def test_the_cpu_platform_without_its_overlay_is_refused(recipe_with, monkeypatch):
    monkeypatch.setenv("VERL_PLATFORM", "cpu")
    monkeypatch.setenv("RAY_ADDRESS", "auto")  # so that verl's default paths need not exist
    Preflight().on_job_start(recipe_with("[brorl,cpu]"))
    with pytest.raises(SystemExit, match="needs the overlay"):
        Preflight().on_job_start(recipe_with("brorl"))


@pytest.mark.parametrize(
    ("platform", "recipe", "has_gpu", "told"),
    [("", "brorl", False, True), ("", "brorl", True, False), ("cpu", "[brorl,cpu]", False, False)],
)
def test_a_machine_without_a_gpu_is_told_of_the_overlay(
    recipe_with, monkeypatch, capsys, platform, recipe, has_gpu, told
):
    monkeypatch.setenv("VERL_PLATFORM", platform)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr("verl.utils.device.is_cuda_available", has_gpu)
    Preflight().on_job_start(recipe_with(recipe))
    assert ("has no GPU" in capsys.readouterr().out) == told


def test_a_refusal_ends_the_launch_although_hydra_swallows_exceptions(compose):
    with pytest.raises(SystemExit, match="use_v1"):
        Preflight().on_job_start(compose("+recipe=plugin", "trainer.use_v1=false"))


@pytest.mark.parametrize(
    ("platform", "recipe", "flags", "word"),
    [
        ("", "[brorl,cpu]", [], "VERL_PLATFORM=cpu"),
        ("cpu", "[cpu,brorl]", [], "put cpu last"),
        ("cpu", "[brorl,megatron,cpu]", [], "Megatron needs GPUs"),
        ("cpu", "[brorl,cpu]", [f"{ROLLOUT}.tensor_model_parallel_size=2"], "tensor_model_parallel_size"),
        ("cpu", "[brorl,cpu]", [f"{MODEL}.external_lib=mine"], "external_lib"),
        ("cpu", "cpu", [], "algorithm.adv_estimator"),
    ],
)
def test_cpu_refusals(recipe_with, monkeypatch, platform, recipe, flags, word):
    monkeypatch.setenv("VERL_PLATFORM", platform)
    with pytest.raises(SystemExit, match=word):
        preflight.CpuPreflight().on_job_start(recipe_with(recipe, *flags))
