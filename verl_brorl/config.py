"""Reads and checks the `brorl:` node, and works out what follows from verl's own keys."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib import import_module
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_brorl.errors import UsageError, nearest
from verl_brorl.methods import ESTIMATORS, EXPERT_LOSSES, PLANS, Estimator
from verl_brorl.settings import Settings

MODES = ("sync", "colocate_async", "separate_async")
MAX_GROUP = 65_536
_OUR_REWARD = ("pkg://verl_brorl.rewards", "pkg://verl_brorl/rewards", "pkg://verl_brorl.rewards.scoring")
_TOKEN_LEVEL = Estimator(None, is_verls=True)


def load_settings(config: DictConfig) -> Settings:
    """The settings under `config.brorl`, each of a valid type and in its range. Imports `brorl.modules`."""
    if config.get("brorl") is None:
        raise UsageError("The brorl: settings are missing. Add +recipe=plugin, or a recipe that builds on it.")
    given = cast(dict[str, Any], OmegaConf.to_container(config.brorl, resolve=True))
    _refuse_unknown_keys(given)
    try:
        settings = cast(Settings, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), given)))
    except OmegaConfBaseException as error:
        raise UsageError(f"brorl.{error.full_key} has the wrong type: {str(error).splitlines()[0]}.") from None
    for name in settings.modules:  # they add methods to the tables
        try:
            import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"brorl.modules: cannot import {name} ({error}). Put it on PYTHONPATH.") from error
    _refuse_out_of_range(settings)
    return settings


def dotted_keys(node: Mapping[str, Any], prefix: str = "brorl") -> Iterator[str]:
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


def _refuse_out_of_range(settings: Settings) -> None:
    rollout, expert, length = settings.rollout, settings.expert, settings.length_term
    reset_every, grow = settings.reference_reset_every, settings.grow
    ranges = {
        "mode": (settings.mode in MODES, f"one of {', '.join(MODES)}"),
        "plan": (settings.plan in PLANS, f"one of {', '.join(PLANS)} (brorl.modules may add others)"),
        "train_fraction": (0 < settings.train_fraction <= 1, "above 0 and at most 1"),
        "right_at": (math.isfinite(settings.right_at), "a finite number"),
        "max_idle_steps": (settings.max_idle_steps >= 1, "at least 1"),
        "reference_reset_every": (reset_every is None or reset_every >= 1, "null or at least 1"),
        "rollout.max_in_flight": (rollout.max_in_flight is None or rollout.max_in_flight >= 1, "null or at least 1"),
        "rollout.retries": (rollout.retries >= 0, "0 or more"),
        "rollout.reward_timeout_s": (0 < rollout.reward_timeout_s <= 86_400, "above 0 and at most 86400"),
        "rollout.max_lost_share": (0 <= rollout.max_lost_share < 1, "0 or more, and below 1"),
        "rollout.max_prompts_factor": (rollout.max_prompts_factor >= 1, "at least 1"),
        "rollout.silence_timeout_s": (rollout.silence_timeout_s > 0, "above 0"),
        "grow.max_n": (grow.max_n is None or 2 <= grow.max_n <= MAX_GROUP, f"null, or from 2 to {MAX_GROUP}"),
        "grow.factor": (grow.factor >= 2, "at least 2"),
        "grow.budget": (0 < grow.budget < math.inf, "above 0 (brorl.grow.max_n=null turns growth off)"),
        "grow.train_rows": (grow.train_rows is None or grow.train_rows >= 1, "null or at least 1"),
        "expert.when": (expert.when in ("always", "unsolved"), "always or unsolved"),
        "expert.key": (expert.key != "", "null or a column's name"),
        "expert.per_prompt": (expert.per_prompt >= 1, "at least 1 (brorl.expert.key=null turns experts off)"),
        "expert.share": (expert.share is None or 0 < expert.share < 1, "null, or between 0 and 1"),
        "expert.gamma": (0 <= expert.gamma < math.inf, "0 or more"),
        "expert.ratio": (expert.ratio in EXPERT_LOSSES, f"one of {', '.join(EXPERT_LOSSES)}"),
        "length_term.weight": (0 <= length.weight < math.inf, "0 or more"),
        "length_term.eta_max": (0 <= length.eta_max - length.eta_min < math.inf, "at least eta_min"),
        "length_term.steps_on": (length.steps_on >= 1, "at least 1 (a weight of 0 turns the term off)"),
        "length_term.steps_off": (length.steps_off >= 0, "0 or more"),
    }
    for key, (valid, allowed) in ranges.items():
        if not valid:
            raise UsageError(f"brorl.{key} must be {allowed}.")


def estimator_of(config: DictConfig) -> Estimator:
    """A name that the table lacks is left to verl, and has none of the properties that the table records."""
    return ESTIMATORS.get(config.algorithm.adv_estimator, _TOKEN_LEVEL)


def expert_loss_name(config: DictConfig, settings: Settings) -> str:
    return "luffy" if config.actor_rollout_ref.actor.policy_loss.loss_mode == "luffy" else settings.expert.ratio


def uses_lora(config: DictConfig) -> bool:
    model = config.actor_rollout_ref.model
    return model.lora_rank > 0 or model.lora.rank > 0 or bool(model.lora_adapter_path)


def has_own_reference(config: DictConfig) -> bool:
    """Under LoRA, the reference is the actor without its adapter."""
    return (config.algorithm.use_kl_in_reward or config.actor_rollout_ref.actor.use_kl_loss) and not uses_lora(config)


def uses_our_reward(config: DictConfig) -> bool:
    function = config.reward.custom_reward_function
    return function.path in _OUR_REWARD and function.name == "compute_score"


def verls_scorer_service(config: DictConfig) -> bool | None:
    """Whether verl's own reward function gets the sandbox service. None if the run does not use that function."""
    reward, function = config.reward, config.reward.custom_reward_function
    if function.path:
        is_verls = function.path.replace("/", ".") == "pkg:..verl.utils.reward_score"
        return bool((function.get("reward_kwargs") or {}).get("sandbox_fusion_url")) if is_verls else None
    return None if reward.reward_model.enable else bool(reward.sandbox_fusion.url)


def filter_metric(config: DictConfig) -> str | None:
    """What dynamic sampling compares within a group, or None if it is off."""
    filter_groups = config.algorithm.get("filter_groups")
    return filter_groups.metric if filter_groups and filter_groups.enable else None


def scores_after_sampling(config: DictConfig) -> bool:
    """Whether a reward model shares the GPUs, and so scores only once generation has stopped."""
    return config.reward.reward_model.enable and not config.reward.reward_model.enable_resource_pool


def has_deterministic_sglang(config: DictConfig) -> bool:
    """Only then does SGLang read a request's seed, and it gives one seed to all requests that bring none."""
    rollout = config.actor_rollout_ref.rollout
    flag = OmegaConf.select(rollout, "engine_kwargs.sglang.enable_deterministic_inference")
    return rollout.name == "sglang" and bool(flag)


def stock_path_cause(config: DictConfig) -> str | None:
    """The setting, if any, that needs the whole batch token by token, and so verl's own padded stages."""
    if config.algorithm.adv_estimator not in ESTIMATORS:
        return f"algorithm.adv_estimator={config.algorithm.adv_estimator}"
    if config.critic.enable:
        return "critic.enable=true"
    if scores_after_sampling(config):
        return "reward.reward_model.enable_resource_pool=false"
    if config.actor_rollout_ref.rollout.moe_load_balance_metrics_interval > 0:
        return "actor_rollout_ref.rollout.moe_load_balance_metrics_interval"
    return None


def shows_validation(config: DictConfig) -> bool:
    return bool(config.trainer.validation_data_dir or config.trainer.log_val_generations)


def need_for_rollout_log_probs(config: DictConfig) -> str | None:
    """The setting, if any, under which the update reads the log-probabilities that the server gave."""
    keys = [f"algorithm.rollout_correction.{name}" for name in ("rollout_is", "rollout_rs", "bypass_mode")]
    return next((key for key in (*keys, "brorl.expert.log_probs_key") if OmegaConf.select(config, key)), None)
