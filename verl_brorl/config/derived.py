"""Reads the `brorl:` node, and works out what follows from verl's own keys."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import import_module
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from pydantic import ValidationError

from verl_brorl.config.settings import Settings, describe_validation_error
from verl_brorl.errors import UsageError, nearest
from verl_brorl.methods import CHOICES, ESTIMATORS, EXPERT_LOSSES, PLANS, Estimator

OUR_REWARD = "pkg://verl_brorl.rewards"
VERLS_PLACEHOLDER_MODEL = "~/models/deepseek-llm-7b-chat"
_TOKEN_LEVEL = Estimator(None, counts_each_output=True)
PIPELINE_GROUP_KEY = "microbatch_group_size_per_vp_stage"
# Each is a sum over rows with batch-wide denominators, so scaling a row's gradient weighs that row exactly.
ROW_SEPARABLE_LOSSES = ("mis", "luffy", "vanilla", "gspo", "cispo", "sapo", "gpg", "dppo_tv", "dppo_kl", "dro")
_SHARDING_KEYS = {
    "fsdp_config": ("fsdp_size", "wrap_policy", "use_orig_params"),
    "megatron": (
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
        "virtual_pipeline_model_parallel_size",
        "expert_model_parallel_size",
        "expert_tensor_parallel_size",
    ),
}
# By strategy, the size by which verl's engine multiplies a limit on each GPU's tokens.
_SEQUENCE_PARALLEL_KEYS = {
    "megatron": "megatron.context_parallel_size",
    "veomni": "veomni.ulysses_parallel_size",
    "torchtitan": "torchtitan.tensor_parallel_size",
}


def load_settings(config: DictConfig) -> Settings:
    """Returns the settings under `config.brorl`, with their types and ranges checked, and imports `brorl.modules`."""
    if config.get("brorl") is None:
        raise UsageError("The brorl: settings are missing. Add a method, or +recipe=plugin.")
    given = cast(dict[str, Any], OmegaConf.to_container(config.brorl, resolve=True))
    _refuse_unknown_keys(given)
    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise UsageError(describe_validation_error(error)) from None
    for name in settings.modules:  # they add methods to the tables
        try:
            import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"brorl.modules: cannot import {name} ({error}). Put it on PYTHONPATH.") from error
    for key, table in ("plan", PLANS), ("choice", CHOICES):
        if getattr(settings, key) not in table:
            raise UsageError(f"brorl.{key} must be one of {', '.join(table)} (brorl.modules may add others).")
    if settings.expert.ratio not in EXPERT_LOSSES:
        raise UsageError(f"brorl.expert.ratio must be one of {', '.join(EXPERT_LOSSES)}.")
    return settings


def dotted_keys(node: Mapping[str, Any], prefix: str = "brorl") -> Iterator[str]:
    """Yields the dotted key of each leaf of a nested mapping."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}"


def _refuse_unknown_keys(given: Mapping[str, Any]) -> None:
    known = list(dotted_keys(asdict(Settings())))
    for key in dotted_keys(given):
        if key not in known:
            raise UsageError(f"{key} is not a setting. Did you mean {nearest(key, known)}?")


def configured_estimator(config: DictConfig) -> Estimator:
    """Returns the `ESTIMATORS` entry of the run's advantage estimator, or a token-level one if only verl knows it."""
    return ESTIMATORS.get(config.algorithm.adv_estimator, _TOKEN_LEVEL)


def expert_loss_name(config: DictConfig, settings: Settings) -> str:
    """Returns the name of the loss that expert traces are trained with."""
    return "luffy" if config.actor_rollout_ref.actor.policy_loss.loss_mode == "luffy" else settings.expert.ratio


def uses_lora(config: DictConfig) -> bool:
    model = config.actor_rollout_ref.model
    return model.lora_rank > 0 or model.lora.rank > 0 or bool(model.lora_adapter_path)


def has_own_reference(config: DictConfig) -> bool:
    """Returns whether a separate reference model is loaded. Under LoRA it is the actor without its adapter."""
    return (config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss) and not uses_lora(config)


def obstacles_to_reference_reset(config: DictConfig) -> Iterator[tuple[str, str]]:
    """Yields each reason why the reference model cannot be reset to the actor's weights, with its cure."""
    node = config.actor_rollout_ref
    if uses_lora(config):
        keys = "actor_rollout_ref.model.lora_rank, lora.rank or lora_adapter_path"
        yield f"under LoRA ({keys}) it is the frozen base model", "Train all weights"
    elif not has_own_reference(config):
        yield "there is none without KL", "Set actor_rollout_ref.actor.use_kl_loss=true"
    if config.brorl.mode == "separate_async" and not node.hybrid_engine:
        yield "actor_rollout_ref.hybrid_engine=false parts it from the actor", "Set that to true"
    if node.actor.strategy not in ("fsdp", "fsdp2", "megatron") or OmegaConf.select(
        node, "actor.megatron.use_megatron_fsdp"
    ):
        yield "that needs actor_rollout_ref.actor.strategy fsdp, fsdp2 or plain megatron", "Use one"
    for key in ("strategy", *(f"{engine}.{name}" for engine, names in _SHARDING_KEYS.items() for name in names)):
        if OmegaConf.select(node.ref, key) != OmegaConf.select(node.actor, key):
            differs = f"actor_rollout_ref.ref.{key} differs from the actor's"
            yield f"a reset copies shard to shard, and {differs}", "Make them equal"


def uses_critic(config: DictConfig) -> bool:
    """Returns whether the run has a critic, as verl's `need_critic` does, but without its warning."""
    return config.algorithm.adv_estimator == "gae" if config.critic.enable is None else config.critic.enable


def uses_our_reward(config: DictConfig) -> bool:
    """Returns whether the reward function is this package's `compute_score`."""
    function = config.reward.custom_reward_function
    return function.path == OUR_REWARD and function.name == "compute_score"


def verl_reward_uses_sandbox(config: DictConfig) -> bool | None:
    """Returns whether verl's default reward function has a sandbox service, or None if the run does not use it."""
    reward, function = config.reward, config.reward.custom_reward_function
    if function.path:
        is_verls = function.path.replace("/", ".") == "pkg:..verl.utils.reward_score"
        return bool((function.get("reward_kwargs") or {}).get("sandbox_fusion_url")) if is_verls else None
    return None if reward.reward_model.enable else bool(reward.sandbox_fusion.url)


def filter_metric(config: DictConfig) -> str | None:
    """Returns the metric that dynamic sampling compares within a group, or None if dynamic sampling is off."""
    filter_groups = config.algorithm.get("filter_groups")
    return filter_groups.metric if filter_groups and filter_groups.enable else None


def scores_after_sampling(config: DictConfig) -> bool:
    """Returns whether a reward model shares the GPUs, and so scores only once generation has stopped."""
    return config.reward.reward_model.enable and not config.reward.reward_model.enable_resource_pool


def has_deterministic_sglang(config: DictConfig) -> bool:
    """Returns whether the rollout server is SGLang with deterministic inference.

    Only then does SGLang read a request's seed, and it gives one seed to all requests that bring none.
    """
    rollout = config.actor_rollout_ref.rollout
    flag = OmegaConf.select(rollout, "engine_kwargs.sglang.enable_deterministic_inference")
    return bool(flag) and rollout.name == "sglang"


def padded_stages_cause(config: DictConfig) -> str | None:
    """Returns the setting, if any, that needs the whole padded batch on the driver, and so verl's own stages."""
    if config.algorithm.adv_estimator not in ESTIMATORS:
        return f"algorithm.adv_estimator={config.algorithm.adv_estimator}"
    if config.critic.enable:
        return "critic.enable=true"
    if scores_after_sampling(config):
        return "reward.reward_model.enable_resource_pool=false"
    if config.actor_rollout_ref.rollout.moe_load_balance_metrics_interval > 0:
        return "actor_rollout_ref.rollout.moe_load_balance_metrics_interval"
    return None


def logs_validation_samples(config: DictConfig) -> bool:
    """Returns whether validation responses are dumped to files or sent to the logger."""
    return bool(config.trainer.validation_data_dir or config.trainer.log_val_generations)


def setting_needing_rollout_log_probs(config: DictConfig) -> str | None:
    """Returns the setting, if any, under which the update reads the rollout server's log-probabilities."""
    keys = [f"algorithm.rollout_correction.{name}" for name in ("rollout_is", "rollout_rs", "bypass_mode")]
    keys.append("brorl.expert.log_probs_key")
    expert = config.brorl.expert
    if expert.own and expert.use == "whole" and EXPERT_LOSSES[expert_loss_name(config, config.brorl)].reads_teacher:
        keys.append("brorl.expert.own")
    return next((key for key in keys if OmegaConf.select(config, key)), None)


def settings_needing_all_rows(config: DictConfig) -> list[str]:
    """Returns the active settings that need the model's forward passes on every row, so that none may be dropped."""
    correction = config.algorithm.get("rollout_correction") or {}
    needs = {
        "algorithm.use_kl_in_reward": config.algorithm.use_kl_in_reward,
        "algorithm.rollout_correction.rollout_is_batch_normalize": correction.get("rollout_is_batch_normalize"),
        f"algorithm.rollout_correction.rollout_rs with {config.algorithm.adv_estimator}": correction.get("rollout_rs")
        and configured_estimator(config).reads_tokens,
    }
    return [cause for cause, applies in needs.items() if applies]


def sequence_parallel_size(role: DictConfig) -> int:
    """Returns the number of GPUs that share each sequence. `role` is the actor's or the reference's config."""
    if (older := role.get("ulysses_sequence_parallel_size") or 1) > 1:  # verl's older key wins under FSDP
        return older
    key = _SEQUENCE_PARALLEL_KEYS.get(role.strategy, "fsdp_config.ulysses_sequence_parallel_size")
    return OmegaConf.select(role, key) or 1


def tokens_per_gpu(tokens: int, role: DictConfig) -> int:
    """Returns the smallest per-GPU token limit under which a micro-batch holds that many tokens."""
    return math.ceil(tokens / sequence_parallel_size(role))


def reference_tokens_per_gpu(config: DictConfig) -> int:
    """Returns the reference model's per-GPU token limit for a micro-batch.

    It is the actor's, as in verl, unless fewer GPUs share the reference's rows and the longest would not fit.
    """
    node, row = config.actor_rollout_ref, config.data.max_prompt_length + config.data.max_response_length
    limit = node.actor.ppo_max_token_len_per_gpu
    return max(limit, tokens_per_gpu(min(row, limit * sequence_parallel_size(node.actor)), node.ref))


def virtual_pipeline_configs(config: DictConfig) -> dict[str, DictConfig]:
    """Returns the Megatron config of each of the actor and the reference that has virtual pipeline stages."""
    engines: dict[str, Any] = {role: config.actor_rollout_ref[role].get("megatron") or {} for role in ("actor", "ref")}
    return {role: node for role, node in engines.items() if (node.get("virtual_pipeline_model_parallel_size") or 1) > 1}


def pipeline_group_size(engine: DictConfig) -> int:
    """Returns the number of micro-batches that Megatron's virtual pipeline runs as one group."""
    return engine.override_transformer_config.get(PIPELINE_GROUP_KEY) or engine.pipeline_model_parallel_size


def micro_batch_group(config: DictConfig) -> int:
    """Returns the number of which each rank's count of micro-batches must be a multiple: 1 without virtual stages.

    One number serves the actor and the reference, because Megatron keeps one parallel layout for a process.
    """
    return math.lcm(*map(pipeline_group_size, virtual_pipeline_configs(config).values()))


def loss_sums_over_rows(actor_rollout_ref: DictConfig) -> bool:
    """Returns whether the gradient is the same however the rows are packed into micro-batches."""
    return not any(obstacles_to_row_weights(actor_rollout_ref))


def obstacles_to_row_weights(actor_rollout_ref: DictConfig) -> Iterator[str]:
    """Yields each reason why weighting single rows would not give the exact gradient, with its cure."""
    actor = actor_rollout_ref.actor
    if actor.policy_loss.loss_mode not in ROW_SEPARABLE_LOSSES:
        yield (
            "rows have weights, which are not exact for actor_rollout_ref.actor.policy_loss.loss_mode="
            f"{actor.policy_loss.loss_mode}. Use one of {', '.join(ROW_SEPARABLE_LOSSES)}"
        )
    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        yield (
            "the loss needs a fixed denominator, and seq-mean-token-sum-norm divides by each micro-batch's width. "
            "Set actor_rollout_ref.actor.loss_scale_factor"
        )
    if actor_rollout_ref.model.mtp.enable_train:
        yield "rows have weights, which the loss of actor_rollout_ref.model.mtp.enable_train ignores. Turn it off"
