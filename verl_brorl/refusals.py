"""Refuses combinations of settings that cannot work, before Ray starts. Each message names the keys and the cure."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from ray.exceptions import RayTaskError
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils import device
from verl.utils.import_utils import load_class_from_fqn

from verl_brorl.config import (
    estimator_of,
    expert_loss_name,
    filter_metric,
    has_deterministic_sglang,
    load_settings,
    need_for_rollout_log_probs,
    scores_after_sampling,
    stock_path_cause,
    uses_lora,
)
from verl_brorl.errors import UsageError, nearest
from verl_brorl.input_paths import path_problems, record_launch
from verl_brorl.launch_summary import launch_summary
from verl_brorl.methods import ESTIMATORS, EXPERT_LOSSES
from verl_brorl.methods.estimators import k_of_pass_at_k
from verl_brorl.settings import Settings
from verl_brorl.virtual_pipeline import pipeline_problems
from verl_brorl.weighting_refusals import weighting_problems

MANAGER = "verl_brorl.rollout.LargeNRolloutManager"
_LOSS_KEY = "actor_rollout_ref.actor.policy_loss.loss_mode"
_MANAGER_KEY = "actor_rollout_ref.rollout.agent.agent_loop_manager_class"
_NO_GPU = (
    "verl-brorl: This machine has no GPU, so the run will hang or fail unless Ray joins a cluster. To try the command "
    "in miniature, add brorl.rehearse=true. To train on the CPU, put VERL_PLATFORM=cpu before the command and add the "
    "overlay, as in +recipe=[adaptive,cpu]."
)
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


class Preflight(Callback):
    """Hydra calls this before `main_ppo` does anything."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        record_launch(config)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            if not (rehearses := load_settings(config).rehearse):
                _check_platform(config)
            check_launch(config)
            if problems := list(path_problems(config)):
                raise UsageError("\n".join(problems))
        except UsageError as error:
            # Hydra turns a callback's exception into a warning, but lets it exit.
            sys.exit(f"verl-brorl: {error}")
        if _uses_our_manager(config):
            print(launch_summary(config), flush=True)
        # Not a refusal, because the head node of a cluster need not have a GPU.
        if not (rehearses or os.getenv("VERL_PLATFORM") or device.is_cuda_available or device.is_npu_available):
            print(_NO_GPU, flush=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """A refusal that came after Ray had started needs no traceback either."""
        if job_return.status != JobStatus.FAILED or os.getenv("HYDRA_FULL_ERROR"):
            return
        if isinstance(error := error_of(job_return), UsageError):
            sys.exit(f"verl-brorl: {error}")


def error_of(failed: JobReturn) -> BaseException:
    """As it was first raised. Ray wraps an error once for each process that it passes."""
    try:
        with redirect_stderr(io.StringIO()):
            return failed.return_value  # which prints all flags, and raises
    except Exception as wrapped:
        error: BaseException = wrapped
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def _check_platform(config: DictConfig) -> None:
    """Without the overlay, verl would wait for ever for the CPUs of a cluster."""
    if os.getenv("VERL_PLATFORM", "").strip().lower() == "cpu" and config.trainer.device != "cpu":
        raise UsageError("VERL_PLATFORM=cpu needs the overlay, as in +recipe=[rl_plus,cpu]. With GPUs, unset it.")


def check_launch(config: DictConfig) -> None:
    """`check_settings`, and that verl will build both our trainer and our manager."""
    settings = load_settings(config)
    if not config.trainer.use_v1:
        raise UsageError("trainer.use_v1=false selects verl's legacy trainer, which cannot run the plugin. Remove it.")
    # Unresolved, because resolving imports the trainer, which only Ray's driver actor needs.
    mode = OmegaConf.to_container(config.trainer.v1)["trainer_mode"]  # type: ignore[call-overload,index]
    our_trainer, our_manager = "brorl" in mode, _uses_our_manager(config)
    if not our_trainer and (our_manager or settings != Settings()):
        raise UsageError(
            f"trainer.v1.trainer_mode={mode} replaces the plugin's trainer, which the brorl: settings and the "
            f"plugin's rollout manager need. Remove it, and choose the mode with brorl.mode."
        )
    if our_trainer:
        check_settings(config)


def check_settings(config: DictConfig) -> Settings:
    """The settings, if the plugin's trainer can run with them."""
    settings = load_settings(config)
    problems = [*_general(config, settings), *_experts(config, settings), *pipeline_problems(config)]
    problems += [*_estimator(config, settings), *weighting_problems(config, settings)]
    if settings.reference_reset_every:
        problems += _reference_reset(config)
    if problems:
        raise UsageError("\n".join(problems))
    return settings


def _uses_our_manager(config: DictConfig) -> bool:
    name = OmegaConf.select(config, _MANAGER_KEY)
    return name == MANAGER or (bool(name) and issubclass(load_class_from_fqn(name), load_class_from_fqn(MANAGER)))


def _general(config: DictConfig, settings: Settings) -> Iterator[str]:
    if not _uses_our_manager(config):
        yield (
            f"{_MANAGER_KEY} replaces the plugin's rollout manager, which its trainer needs. Remove the flag or name "
            f"a subclass of {MANAGER}. To change the trainer's mode, use brorl.mode."
        )
    for key, registry in (
        ("algorithm.adv_estimator", core_algos.ADV_ESTIMATOR_REGISTRY | ESTIMATORS),
        (_LOSS_KEY, core_algos.POLICY_LOSS_REGISTRY),
    ):
        # A user's external_lib may register more names later.
        if OmegaConf.select(config, key) not in registry and not _has_own_library(config):
            name = str(OmegaConf.select(config, key))
            choices = f"Did you mean {nearest(name, registry)}? Choose one of {', '.join(registry)}."
            yield f"{key}={name} is not registered. {choices}"
    reward_file = (config.reward.custom_reward_function.path or "").removeprefix("file://")
    if reward_file.startswith("/") and not Path(reward_file).exists():  # Ray's working_dir may hold a relative one
        yield f"reward.custom_reward_function.path={reward_file} does not exist. Correct it."
    if config.trainer.v1.sampler.custom_sampler.path:
        yield "trainer.v1.sampler.custom_sampler would replace the plugin's sampler and its fault handling. Remove it."
    if config.skip.rollout_tq.enable:
        yield "skip.rollout_tq.enable replays rows that the plugin's manager has not seen. Set it to false."
    for key, is_on in (
        ("length_term.weight", settings.length_term.weight),
        ("cut_off_is_wrong", settings.cut_off_is_wrong),
    ):
        if is_on and scores_after_sampling(config):
            yield (
                f"brorl.{key} needs rewards during generation. "
                "Set reward.reward_model.enable_resource_pool=true, or turn it off."
            )
    rollout = config.actor_rollout_ref.rollout
    if rollout.name == "sglang" and rollout.full_determinism and not has_deterministic_sglang(config):
        yield (
            "SGLang ignores the seeds that actor_rollout_ref.rollout.full_determinism needs. Set it to false, or add "
            "+actor_rollout_ref.rollout.engine_kwargs.sglang.enable_deterministic_inference=true."
        )
    if (reader := need_for_rollout_log_probs(config)) and not rollout.calculate_log_probs:
        yield f"{reader} needs actor_rollout_ref.rollout.calculate_log_probs=true."
    if rollout.n == 1 and not config.trainer.val_only:
        yield from _groups_of_one(config)
    if settings.mode == "separate_async":
        yield from _separate_async(config)


def _groups_of_one(config: DictConfig) -> Iterator[str]:
    if estimator_of(config).needs_two_rollouts:
        yield (
            f"algorithm.adv_estimator={config.algorithm.adv_estimator} compares a prompt's rollouts, so with "
            "actor_rollout_ref.rollout.n=1 nothing would be learnt. Raise n."
        )
    if filter_metric(config):
        yield (
            "algorithm.filter_groups.enable drops every group of actor_rollout_ref.rollout.n=1, since its rewards "
            "are all equal. Raise n, or set it to false."
        )


def _estimator(config: DictConfig, settings: Settings) -> Iterator[str]:
    algorithm = config.algorithm
    additions = {
        "brorl.length_term.weight": settings.length_term.weight,
        "algorithm.use_kl_in_reward": algorithm.use_kl_in_reward,
    }
    for key, is_on in additions.items():
        # verl's own stages hand an estimator no verdict, so there maxrl reads it from the reward.
        reads_verdict = algorithm.adv_estimator == "maxrl" and stock_path_cause(config)
        if is_on and (estimator_of(config).needs_plain_rewards or reads_verdict):
            yield (
                f"{key} adds a term to the rewards, which algorithm.adv_estimator={algorithm.adv_estimator} cannot "
                "take. Turn it off, or choose another estimator, such as brorl."
            )
    if algorithm.adv_estimator == "pass_at_k":
        k_of_pass_at_k(algorithm, config.actor_rollout_ref.rollout.n)
    elif "pass_at_k" in algorithm and algorithm.adv_estimator in ESTIMATORS:
        yield "algorithm.pass_at_k applies to algorithm.adv_estimator=pass_at_k only. Choose that, or remove it."


def _has_own_library(config: DictConfig) -> bool:
    library = config.actor_rollout_ref.model.external_lib
    return library is not None and not str(library).startswith("verl_brorl.")


def _separate_async(config: DictConfig) -> Iterator[str]:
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


def _experts(config: DictConfig, settings: Settings) -> Iterator[str]:
    expert, rollout = settings.expert, config.actor_rollout_ref.rollout
    estimator, loss = config.algorithm.adv_estimator, OmegaConf.select(config, _LOSS_KEY)
    if expert.divide_by_std and not estimator_of(config).explores:
        yield "brorl.expert.divide_by_std applies to algorithm.adv_estimator=exploration only. Set it to false."
    if expert.key is None:
        if expert.log_probs_key:
            yield "brorl.expert.log_probs_key has no effect without experts. Set brorl.expert.key too."
        return
    cure = "or turn experts off with brorl.expert.key=null."
    if expert.per_prompt >= rollout.n and not settings.experts_wait:
        yield (
            f"brorl.expert.per_prompt={expert.per_prompt} leaves no rollout in a group of "
            f"actor_rollout_ref.rollout.n={rollout.n}. Raise n, {cure}"
        )
    if _bypasses_old_policy(config) or loss == "bypass_mode":
        yield (
            "algorithm.rollout_correction.bypass_mode leaves experts without the old policy's log-probabilities. "
            f"Set it to false, with an on-policy {_LOSS_KEY}, {cure}"
        )
    if key := _routing_replay_key(config):
        yield f"{key} turns on routing replay, and experts have no routes to replay. Turn it off, {cure}"
    if config.distillation.enabled:
        yield f"distillation.enabled and experts each replace verl's loss. Set it to false, {cure}"
    if cause := stock_path_cause(config):
        yield f"{cause} needs verl's padded stages, which give experts no advantage. Change it, {cure}"
    if expert.share is not None and not estimator_of(config).reads_weights:
        yield (
            f"brorl.expert.share weighs the baseline, which algorithm.adv_estimator={estimator} cannot do. "
            "Use exploration (with brorl.expert.gamma=0 for no exploration weight) or brorl, or set the share to null."
        )
    if loss == "luffy" and expert.ratio not in ("mis", "luffy"):
        yield f"{_LOSS_KEY}=luffy has a ratio of its own. Remove brorl.expert.ratio, or choose the loss mis."
    if expert.log_probs_key and not EXPERT_LOSSES[expert_loss_name(config, settings)].reads_teacher:
        yield "brorl.expert.log_probs_key is not used by this loss's ratio. Set it to null, or use the ratio mis."


def _bypasses_old_policy(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, "algorithm.rollout_correction.bypass_mode"))


def _routing_replay_key(config: DictConfig) -> str | None:
    keys = [f"actor_rollout_ref.actor.{engine}.router_replay.mode" for engine in ("megatron", "veomni")]
    keys.append("actor_rollout_ref.rollout.enable_rollout_routing_replay")
    return next((key for key in keys if OmegaConf.select(config, key) not in (None, False, "disabled")), None)


def _reference_reset(config: DictConfig) -> Iterator[str]:
    node, cure = config.actor_rollout_ref, "or set brorl.reference_reset_every=null."
    if not need_reference_policy(config):
        yield f"There is no reference to reset. Set actor_rollout_ref.actor.use_kl_loss=true, {cure}"
    if uses_lora(config):
        yield (
            "Under LoRA (actor_rollout_ref.model.lora_rank, lora.rank or lora_adapter_path) the reference is the "
            f"frozen base model, which cannot be reset. Train all weights, {cure}"
        )
    if config.brorl.mode == "separate_async" and not node.hybrid_engine:
        yield f"actor_rollout_ref.hybrid_engine=false parts the reference from the actor. Set it to true, {cure}"
    if node.actor.strategy not in ("fsdp", "fsdp2", "megatron") or OmegaConf.select(
        node, "actor.megatron.use_megatron_fsdp"
    ):
        yield f"The reference can be reset under actor.strategy fsdp, fsdp2 or plain megatron. Use one, {cure}"
    for key in ("strategy", *(f"{engine}.{name}" for engine, names in _SHARDING_KEYS.items() for name in names)):
        if OmegaConf.select(node.ref, key) != OmegaConf.select(node.actor, key):
            yield (
                f"A reset copies shard to shard, so actor_rollout_ref.ref.{key} must equal "
                f"actor_rollout_ref.actor.{key}. Make them equal, {cure}"
            )
