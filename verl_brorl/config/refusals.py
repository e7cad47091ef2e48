"""Refuses combinations of settings that cannot work, before Ray starts. Each message names the keys and the cure."""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo import core_algos
from verl.utils.import_utils import load_class_from_fqn

from verl_brorl.config.derived import (
    PIPELINE_GROUP_KEY,
    configured_estimator,
    expert_loss_name,
    filter_metric,
    has_deterministic_sglang,
    load_settings,
    obstacles_to_reference_reset,
    obstacles_to_row_weights,
    padded_stages_cause,
    pipeline_group_size,
    scores_after_sampling,
    setting_needing_rollout_log_probs,
    settings_needing_all_rows,
    uses_lora,
    virtual_pipeline_configs,
)
from verl_brorl.config.prompt_sharing import sharing_problems
from verl_brorl.config.recipes import method_values
from verl_brorl.config.scoring import require_scorable_rows, reward_problems, unique_values
from verl_brorl.config.settings import ExpertSettings, GrowSettings, RevisitSettings, Settings
from verl_brorl.config.storage import storage_problems
from verl_brorl.errors import UsageError, nearest
from verl_brorl.methods import CHOICES, ESTIMATORS, EXPERT_LOSSES, PLANS, AdaptivePlan, SkipStreaks
from verl_brorl.methods.estimators import checked_k_for_pass_at_k
from verl_brorl.methods.growth import SMALLEST_RETRY
from verl_brorl.text.cells import column_names, has_column, missing_column_message

MANAGER = "verl_brorl.rollout.LargeNRolloutManager"
MANAGER_KEY = "actor_rollout_ref.rollout.agent.agent_loop_manager_class"
OR_PLUGIN = "or use +recipe=plugin instead, which keeps your own method and adds the plugin's speed and safety."
_LOSS_KEY = "actor_rollout_ref.actor.policy_loss.loss_mode"
_METHOD_SWITCHES = {"adaptive": "brorl.grow.max_n", "rl_plus": "brorl.expert.key"}  # null ends the method
_SINGLE_TURN = "single_turn_agent"
_ONLY_SINGLE_TURN = f"Only {_SINGLE_TURN} can continue a prefix exactly. Use that, or set brorl.expert.use=whole."


def check_launch(config: DictConfig) -> None:
    """Raises unless verl will build the plugin's trainer, and that trainer can run with the settings."""
    if not config.trainer.use_v1:
        raise UsageError("trainer.use_v1=false selects verl's legacy trainer, which cannot run the plugin. Remove it.")
    # Unresolved, because resolving imports the trainer, which only Ray's driver actor needs.
    mode = OmegaConf.to_container(config.trainer.v1)["trainer_mode"]  # type: ignore[call-overload,index]
    if "brorl" not in mode:
        raise UsageError(
            f"trainer.v1.trainer_mode={mode} replaces the plugin's trainer, without which the plugin does nothing. "
            "Remove it, and choose sync, colocate_async or separate_async with brorl.mode."
        )
    check_settings(config)


def check_settings(config: DictConfig) -> Settings:
    """Returns the `brorl:` settings, or raises with every combination of settings that the trainer cannot run."""
    settings = load_settings(config)
    _refuse_overridden_method(config, settings)
    problems = [*_general_problems(config, settings), *reward_problems(config), *storage_problems(config)]
    problems += [*_expert_problems(config, settings), *pipeline_problems(config), *sharing_problems(config)]
    problems += [
        *_estimator_problems(config, settings),
        *weighting_problems(config, settings),
        *_prompt_record_problems(config, settings),
    ]
    if settings.expert.use == "prefix":
        problems += _prefix_problems(config, settings)
    if settings.reference_reset_every:
        problems += [
            f"The reference cannot be reset: {cause}. {cure}, or set brorl.reference_reset_every=null."
            for cause, cure in obstacles_to_reference_reset(config)
        ]
    if problems:
        raise UsageError("\n".join(problems))
    return settings


def check_data(config: DictConfig, settings: Settings, training: Any, validation: Any) -> None:
    """Raises if the loaded datasets are too small, cannot be scored, or lack what the expert settings need."""
    if config.data.train_batch_size > len(training):
        raise UsageError(
            f"data.train_batch_size={config.data.train_batch_size} is more than the {len(training)} "
            "prompts in data.train_files. Lower it."
        )
    require_scorable_rows(config, [training, validation])
    agents = set(unique_values(training, "agent_name")) if settings.expert.use == "prefix" else set()
    if agents and not agents & {None, "", _SINGLE_TURN}:
        raise UsageError(f"The column agent_name names only {', '.join(sorted(map(str, agents)))}. {_ONLY_SINGLE_TURN}")
    example = training[0]
    for setting in ("key", "log_probs_key"):
        column = getattr(settings.expert, setting)
        if column and not has_column(example, column):
            raise UsageError(missing_column_message(setting, column, column_names(example)))


def uses_our_manager(config: DictConfig) -> bool:
    """Returns whether the agent loop manager is the plugin's, or a subclass of it that can be imported."""
    name = OmegaConf.select(config, MANAGER_KEY)
    try:
        return name == MANAGER or (bool(name) and issubclass(load_class_from_fqn(name), load_class_from_fqn(MANAGER)))
    except (ImportError, AttributeError, ValueError):
        return False


def _refuse_overridden_method(config: DictConfig, settings: Settings) -> None:
    """Raises if a flag has replaced one of the values that define the recipe's method.

    Flags win over a recipe, and `adaptive` with GRPO's estimator pays for growth and gets GRPO's result.
    """
    if not settings.method:
        return
    for key, value in method_values(settings.method).items():
        wanted = settings.n if value == "${brorl.n}" else value
        given = OmegaConf.select(config, key)
        if key.startswith(("algorithm.", "actor_rollout_ref.")) and given != wanted:
            raise UsageError(
                f"{key}={given} replaces {wanted}, on which the gain of {settings.method} rests. Either remove that "
                f"flag, and the recipe's values apply, or write +method={settings.method} in place of the recipe, "
                "which sets the method over your flags and keeps your other settings."
            )


def _turn_off_advice(settings: Settings, switches: dict[str, str]) -> str:
    """Returns the end of a refusal, which advises setting these keys to their off values, or `+recipe=plugin`.

    It never advises turning off the switch that makes the chosen method what it is.
    """
    if _METHOD_SWITCHES.get(settings.method or "") in switches:
        return OR_PLUGIN
    flags = " ".join(f"{key}={off}" for key, off in switches.items())
    return f"or set {flags}, {OR_PLUGIN}" if settings.method else f"or set {flags}."


def _general_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each unusable choice of manager, estimator, loss, sampler, rollout server or mode."""
    if not uses_our_manager(config):
        yield (
            f"{MANAGER_KEY}={OmegaConf.select(config, MANAGER_KEY)} replaces the plugin's rollout manager, without "
            f"which the plugin does nothing. Remove it, or name a subclass of {MANAGER} that can be imported."
        )
    for key, registry in (
        ("algorithm.adv_estimator", core_algos.ADV_ESTIMATOR_REGISTRY | ESTIMATORS),
        (_LOSS_KEY, core_algos.POLICY_LOSS_REGISTRY),
    ):
        # A user's external_lib may register more names later.
        if OmegaConf.select(config, key) not in registry and not _has_user_external_lib(config):
            name = str(OmegaConf.select(config, key))
            choices = f"Did you mean {nearest(name, registry)}? Choose one of {', '.join(registry)}."
            yield f"{key}={name} is not registered. {choices}"
    if config.trainer.v1.sampler.custom_sampler.path:
        yield "trainer.v1.sampler.custom_sampler would replace the plugin's sampler and its fault handling. Remove it."
    if config.skip.rollout_tq.enable:
        yield "skip.rollout_tq.enable replays rows that the plugin's manager has not seen. Set it to false."
    for key, is_on in (
        ("length_term.weight", settings.length_term.weight),
        ("cut_off_is_wrong", settings.cut_off_is_wrong),
        ("rollout.reward_concurrency", settings.rollout.reward_concurrency),
    ):
        if is_on and scores_after_sampling(config):
            yield (
                f"brorl.{key} needs rewards during generation. "
                "Set reward.reward_model.enable_resource_pool=true, or turn it off."
            )
    rollout = config.actor_rollout_ref.rollout
    if rollout.full_determinism and rollout.name == "sglang" and not has_deterministic_sglang(config):
        yield (
            "SGLang ignores the seeds that actor_rollout_ref.rollout.full_determinism needs. Set it to false, or add "
            "+actor_rollout_ref.rollout.engine_kwargs.sglang.enable_deterministic_inference=true."
        )
    if (reader := setting_needing_rollout_log_probs(config)) and not rollout.calculate_log_probs:
        yield f"{reader} needs actor_rollout_ref.rollout.calculate_log_probs=true."
    if rollout.n == 1 and not config.trainer.val_only:
        yield from _single_rollout_problems(config, settings)
    if settings.mode == "separate_async":
        yield from _separate_async_problems(config)


def _single_rollout_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each setting that cannot work with one rollout a prompt."""
    if configured_estimator(config).needs_two_rollouts:
        yield (
            f"algorithm.adv_estimator={config.algorithm.adv_estimator} compares a prompt's rollouts, so with "
            "actor_rollout_ref.rollout.n=1 nothing would be learnt. Raise n"
        ) + (f", {OR_PLUGIN}" if settings.method else ".")
    if filter_metric(config):
        yield (
            "algorithm.filter_groups.enable drops every group of actor_rollout_ref.rollout.n=1, since its rewards "
            "are all equal. Raise n, or set it to false."
        )


def _estimator_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each reward term or option that the advantage estimator cannot take."""
    algorithm = config.algorithm
    additions = {
        "brorl.length_term.weight": settings.length_term.weight,
        "algorithm.use_kl_in_reward": algorithm.use_kl_in_reward,
    }
    for key, is_on in additions.items():
        # verl's own stages hand an estimator no verdict, so there maxrl reads it from the reward.
        reads_verdict = algorithm.adv_estimator == "maxrl" and padded_stages_cause(config)
        if is_on and (configured_estimator(config).needs_plain_rewards or reads_verdict):
            yield (
                f"{key} adds a term to the rewards, which algorithm.adv_estimator={algorithm.adv_estimator} cannot "
                "take. Turn it off, or choose another estimator, such as brorl."
            )
    if algorithm.adv_estimator == "pass_at_k":
        checked_k_for_pass_at_k(algorithm, config.actor_rollout_ref.rollout.n)
    elif "pass_at_k" in algorithm and algorithm.adv_estimator in ESTIMATORS:
        yield "algorithm.pass_at_k applies to algorithm.adv_estimator=pass_at_k only. Choose that, or remove it."


def _has_user_external_lib(config: DictConfig) -> bool:
    """Returns whether `model.external_lib` names a module of the user's, which may register more names."""
    library = config.actor_rollout_ref.model.external_lib
    return library is not None and not str(library).startswith("verl_brorl.")


def _separate_async_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each setting that the mode `separate_async` cannot work with."""
    rollout, actor = config.actor_rollout_ref.rollout, config.actor_rollout_ref.actor
    updates = config.trainer.v1.separate_async.parameter_sync_step
    if config.data.train_batch_size != updates * actor.ppo_mini_batch_size:
        yield (
            f"brorl.mode=separate_async needs trainer.v1.separate_async.parameter_sync_step ({updates}) x "
            f"actor_rollout_ref.actor.ppo_mini_batch_size ({actor.ppo_mini_batch_size}) to equal "
            f"data.train_batch_size ({config.data.train_batch_size}). Change one of them."
        )
    if rollout.nnodes < 1:
        yield "brorl.mode=separate_async generates on nodes of its own. Set actor_rollout_ref.rollout.nnodes."
    if rollout.checkpoint_engine.backend == "naive":
        yield (
            "brorl.mode=separate_async sends weights between nodes. "
            "Set actor_rollout_ref.rollout.checkpoint_engine.backend=nccl."
        )
    if uses_lora(config) and not config.actor_rollout_ref.model.lora.merge:
        yield (
            "brorl.mode=separate_async sends its servers no LoRA adapter, so they would never follow the training. "
            "Set actor_rollout_ref.model.lora.merge=true."
        )


def _expert_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each setting that conflicts with training on expert traces, or does nothing without it."""
    expert, rollout = settings.expert, config.actor_rollout_ref.rollout
    estimator, loss = config.algorithm.adv_estimator, OmegaConf.select(config, _LOSS_KEY)
    if expert.divide_by_std and not configured_estimator(config).explores:
        yield "brorl.expert.divide_by_std applies to algorithm.adv_estimator=exploration only. Set it to false."
    if expert.key is None and expert.log_probs_key:
        yield "brorl.expert.log_probs_key has no effect without experts. Set brorl.expert.key too."
    if not settings.trains_on_experts:
        return
    switches = {"brorl.expert.key": "null"} if expert.key else {}
    cure = _turn_off_advice(settings, switches | ({"brorl.expert.own": "false"} if expert.own else {}))
    if expert.key is None and expert.per_prompt > 1:
        yield "brorl.expert.own keeps one success of a prompt. Set brorl.expert.per_prompt=1."
    if expert.key and expert.per_prompt >= rollout.n and expert.when == "always":
        yield (
            f"brorl.expert.per_prompt={expert.per_prompt} leaves no rollout in a group of "
            f"actor_rollout_ref.rollout.n={rollout.n}. Raise n, {cure}"
        )
    if OmegaConf.select(config, "algorithm.rollout_correction.bypass_mode") or loss == "bypass_mode":
        yield (
            "algorithm.rollout_correction.bypass_mode leaves experts without the old policy's log-probabilities. "
            f"Set it to false, with an on-policy {_LOSS_KEY}, {cure}"
        )
    if key := _routing_replay_key(config):
        yield f"{key} turns on routing replay, and experts have no routes to replay. Turn it off, {cure}"
    if config.distillation.enabled:
        yield f"distillation.enabled and experts each replace verl's loss. Set it to false, {cure}"
    if cause := padded_stages_cause(config):
        yield f"{cause} needs verl's padded stages, which give experts no advantage. Change it, {cure}"
    if expert.share is not None and not configured_estimator(config).reads_weights:
        yield (
            f"brorl.expert.share weighs the baseline, which algorithm.adv_estimator={estimator} cannot do. "
            "Use exploration (with brorl.expert.gamma=0 for no exploration weight) or brorl, or set the share to null."
        )
    if loss == "luffy" and expert.ratio not in ("mis", "luffy"):
        yield f"{_LOSS_KEY}=luffy has a ratio of its own. Remove brorl.expert.ratio, or choose the loss mis."
    if expert.log_probs_key and not EXPERT_LOSSES[expert_loss_name(config, settings)].reads_teacher:
        yield "brorl.expert.log_probs_key is not used by this loss's ratio. Set it to null, or use the ratio mis."


def _prefix_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each setting that conflicts with rollouts that continue the start of an expert trace."""
    expert, rollout, cure = settings.expert, config.actor_rollout_ref.rollout, "or set brorl.expert.use=whole."
    if not expert.has_traces:
        yield f"brorl.expert.use=prefix needs traces. Set brorl.expert.key or brorl.expert.own=true, {cure}"
    if expert.key and expert.when == "always":
        yield f"brorl.expert.use=prefix helps only a group that has failed. Set brorl.expert.when=unsolved, {cure}"
    if (agent := rollout.agent.default_agent_loop) != _SINGLE_TURN:
        yield f"actor_rollout_ref.rollout.agent.default_agent_loop is {agent}. {_ONLY_SINGLE_TURN}"
    if rollout.n == 1:
        yield f"Rollouts from a prefix need a baseline of their own. Raise actor_rollout_ref.rollout.n, {cure}"
    for key in ("log_probs_key", "per_prompt"):
        if getattr(expert, key) != getattr(ExpertSettings, key):
            yield f"brorl.expert.{key} has no effect on a prefix, which is not trained on. Remove it, {cure}"


def _prompt_record_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each setting that conflicts with tracking prompts' results, or skipping prompts by them."""
    revisit, record = settings.revisit, settings.record
    readers = {"choice": settings.choice != "default", "record.start_from": record.start_from}
    readers |= {"revisit.solved": revisit.solved < 1, "revisit.unsolved": revisit.unsolved < 1}
    if scores_after_sampling(config) and (key := next((key for key in readers if readers[key]), None)):
        yield (
            f"brorl.{key} needs the record of prompts, which needs rewards during generation. "
            "Set reward.reward_model.enable_resource_pool=true, or remove it."
        )
    if settings.expert.own and not record.max_kept_mb:
        yield "brorl.expert.own needs the successes that brorl.record.max_kept_mb=0 does not keep. Raise that."
    if not settings.skips_prompts and revisit.floor != RevisitSettings.floor:
        yield "brorl.revisit.floor has no effect while no prompt is skipped. Lower brorl.revisit.solved or unsolved."
    if not issubclass(CHOICES[settings.choice], SkipStreaks) and min(revisit.solved, revisit.unsolved) < 1:
        yield f"brorl.choice={settings.choice} ignores brorl.revisit.solved and unsolved. Derive it from SkipStreaks."
    # Under dynamic sampling and in the async modes, verl itself sets it to 1, and says so.
    verl_overrides_it = filter_metric(config) or settings.mode != "sync"
    if settings.skips_prompts and config.data.get("gen_batch_size") not in (None, 1) and not verl_overrides_it:
        yield "Under brorl.revisit and brorl.choice, prompts are drawn one at a time. Remove data.gen_batch_size."


def _routing_replay_key(config: DictConfig) -> str | None:
    """Returns the key, if any, that turns on the replay of an MoE's routing."""
    keys = [f"actor_rollout_ref.actor.{engine}.router_replay.mode" for engine in ("megatron", "veomni")]
    keys.append("actor_rollout_ref.rollout.enable_rollout_routing_replay")
    return next((key for key in keys if OmegaConf.select(config, key) not in (None, False, "disabled")), None)


def pipeline_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each setting that Megatron's virtual pipeline would fail on.

    It runs micro-batches in groups, and fails on a pass that ends with part of one.
    """
    engines = virtual_pipeline_configs(config)
    for role, engine in engines.items():
        if pipeline_group_size(engine) < engine.pipeline_model_parallel_size:
            yield (
                f"actor_rollout_ref.{role}.megatron.override_transformer_config.{PIPELINE_GROUP_KEY}="
                f"{pipeline_group_size(engine)} is less than pipeline_model_parallel_size="
                f"{engine.pipeline_model_parallel_size}. Raise it, or remove it."
            )
    if "actor" in engines and (cause := padded_stages_cause(config)):
        yield from _virtual_pipeline_batch_problems(config, engines["actor"], cause)


def _virtual_pipeline_batch_problems(config: DictConfig, engine: DictConfig, cause: str) -> Iterator[str]:
    """Yields a message if a mini-batch does not divide into the virtual pipeline's groups of micro-batches.

    The plugin's own stages pad each mini-batch to whole groups, but verl's do not.
    """
    actor, n = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
    replica = engine.tensor_model_parallel_size * engine.pipeline_model_parallel_size * engine.context_parallel_size
    ranks = max(1, config.trainer.nnodes * config.trainer.n_gpus_per_node // replica)
    micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu or 1
    rows, multiple = actor.ppo_mini_batch_size * n, ranks * micro_batch * pipeline_group_size(engine)
    # With dynamic sizes, verl can pack any larger number of rows into whole groups, if they are short enough.
    if rows < multiple or (rows % multiple and not actor.use_dynamic_bsz):
        yield (
            f"{cause} needs verl's own stages, which do not pad a mini-batch for Megatron's virtual pipeline. Make "
            f"actor_rollout_ref.actor.ppo_mini_batch_size x actor_rollout_ref.rollout.n, now {rows}, a multiple of "
            f"{multiple}, or set actor_rollout_ref.actor.megatron.virtual_pipeline_model_parallel_size=null."
        )


def weighting_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each setting under which growth, subsampling or row weights give an inexact gradient."""
    grow, expert = settings.grow, settings.expert
    # Each holds its key, with the value that turns it off, if it is on.
    fraction = {"brorl.train_fraction": "1"} if settings.train_fraction < 1 else {}
    train_rows = {"brorl.grow.train_rows": "null"} if grow.train_rows else {}
    growth = {"brorl.grow.max_n": "null"} if grow.max_n else {}
    unsolved = {"brorl.expert.when": "always"} if expert.key and expert.when == "unsolved" else {}
    unsolved |= {"brorl.expert.own": "false"} if expert.own else {}
    unsolved |= {"brorl.expert.use": "whole"} if expert.use == "prefix" else {}
    share = {"brorl.expert.share": "null"} if expert.key and expert.share else {}
    for keys, problems in (
        (fraction | train_rows | growth | unsolved | share, _row_weight_problems(config)),
        (fraction | train_rows, _subsampling_problems(config)),
        (train_rows | growth | unsolved, _whole_group_problems(config, settings)),
        (unsolved, _plan_problems(settings)),
    ):
        if keys:
            cure = _turn_off_advice(settings, keys)
            yield from (f"Under {' and '.join(keys)}, {problem}, {cure}" for problem in problems)
    yield from _growth_problems(config, settings)
    n, experts = config.actor_rollout_ref.rollout.n, expert.per_prompt
    if expert.key and settings.train_fraction < 1 and settings.train_fraction * n <= experts:
        yield (
            f"brorl.train_fraction={settings.train_fraction} leaves no room beside the experts, which always stay. "
            f"Raise it above {experts}/{n}."
        )
    if expert.own and expert.share is not None:
        yield "brorl.expert.share is for an expert in every group, and brorl.expert.own has few. Set the share to null."
    elif settings.adds_traces_after_failure and expert.share is not None:
        yield (
            "brorl.expert.share is for an expert in every group, and brorl.expert.when=unsolved adds one only to small "
            "groups that failed. Set the share to null, or brorl.expert.when=always."
        )


def _row_weight_problems(config: DictConfig) -> Iterator[str]:
    """Yields each reason why the loss cannot give rows different weights, with its cure."""
    yield from obstacles_to_row_weights(config.actor_rollout_ref)
    if config.distillation.enabled:
        yield "the plugin's loss would replace that of distillation.enabled. Turn it off"
    if cause := padded_stages_cause(config):
        yield f"rows have weights, and {cause} needs verl's padded stages, which have none. Change that"


def _subsampling_problems(config: DictConfig) -> Iterator[str]:
    """Yields each reason why training cannot use only a sample of the rows, with its cure."""
    for cause in settings_needing_all_rows(config):
        yield f"some rows skip the model's passes, and {cause} needs all of them there. Change that"


def _whole_group_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields each setting that would split a prompt's group across mini-batches, with its cure."""
    if config.actor_rollout_ref.actor.shuffle:
        yield "mini-batches hold whole groups, which actor_rollout_ref.actor.shuffle would break up. Set it to false"
    if settings.train_fraction < 1:
        yield "mini-batches hold whole groups, which brorl.train_fraction would break up. Set it to 1"


def _plan_problems(settings: Settings) -> Iterator[str]:
    """Yields a reason and its cure if `brorl.plan` cannot add experts or prefixes after a failed first round."""
    if not issubclass(PLANS[settings.plan], AdaptivePlan):
        yield f"groups need later rounds that brorl.plan={settings.plan} does not know. Derive it from AdaptivePlan"


def _growth_problems(config: DictConfig, settings: Settings) -> Iterator[str]:
    """Yields a message for each `brorl.grow` setting, for more rollouts on unsolved prompts, that cannot work."""
    grow, n, sampler = settings.grow, config.actor_rollout_ref.rollout.n, config.trainer.v1.sampler
    cure = _turn_off_advice(settings, {"brorl.grow.max_n": "null"})
    if grow.train_rows and n == 1 and not (grow.max_n or settings.adds_traces_after_failure):
        yield "brorl.grow.train_rows trains on no group of actor_rollout_ref.rollout.n=1. Raise n, or set it to null."
    if grow.max_n is None:
        for key in ("factor", "budget"):
            if getattr(grow, key) != getattr(GrowSettings, key):
                yield f"brorl.grow.{key} has no effect while groups do not grow. Set brorl.grow.max_n too."
        return
    if grow.max_n < n + SMALLEST_RETRY:
        yield (
            f"brorl.grow.max_n={grow.max_n} leaves no room for a retry after actor_rollout_ref.rollout.n={n}. "
            f"Raise it to at least {n + SMALLEST_RETRY}, {cure}"
        )
    drops = sampler.max_off_policy_strategy == "drop" and sampler.max_off_policy_threshold is not None
    if drops and settings.mode != "sync":
        yield (
            f"brorl.mode={settings.mode} would drop the oldest groups, and those are most often the large retries. "
            f"Set trainer.v1.sampler.max_off_policy_strategy=wait, {cure}"
        )
