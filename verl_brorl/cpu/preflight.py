"""Refuses what the CPU back end cannot do, before Ray starts."""

import os
import sys
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import VERLS_PLACEHOLDER_MODEL, uses_critic

_ENGINE_MODULE = "verl_brorl.cpu.engine"
_REQUIRED_VALUES = {
    "trainer.nnodes": 1,
    "reward.reward_model.enable": False,
    "distillation.enabled": False,
    "actor_rollout_ref.actor.ulysses_sequence_parallel_size": 1,
    "actor_rollout_ref.model.use_fused_kernels": False,
    "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
    "actor_rollout_ref.rollout.data_parallel_size": 1,
    "actor_rollout_ref.rollout.quantization": None,
    "actor_rollout_ref.rollout.enable_rollout_routing_replay": False,
    "actor_rollout_ref.rollout.logprobs_mode": "processed_logprobs",
}
_REQUIRED_OF_A_CRITIC = {
    "critic.ulysses_sequence_parallel_size": 1,
    "critic.fsdp.ulysses_sequence_parallel_size": 1,
    "critic.model.use_fused_kernels": False,
}


def problems(config: DictConfig) -> list[str]:
    """Returns a message for each setting that the CPU back end cannot run with."""
    if os.getenv("VERL_PLATFORM", "").strip().lower() != "cpu":
        return ["+recipe=cpu needs the environment variable VERL_PLATFORM=cpu. Put it before the command."]
    if config.get("model_engine") == "megatron":
        return ["Megatron needs GPUs. Choose one of the overlays cpu and megatron."]
    has_critic = uses_critic(config)
    messages = [
        f"The CPU back end cannot run with {key}={OmegaConf.select(config, key)}. Set it to {value}."
        for key, value in (_REQUIRED_VALUES | (_REQUIRED_OF_A_CRITIC if has_critic else {})).items()
        if OmegaConf.select(config, key) != value
    ]
    for role in ["actor_rollout_ref.actor", "critic"] if has_critic else ["actor_rollout_ref.actor"]:
        if OmegaConf.select(config, role).strategy not in ("fsdp", "fsdp2"):
            messages.append(f"The CPU back end trains with FSDP only. Set {role}.strategy to fsdp or fsdp2.")
    if config.actor_rollout_ref.rollout.name in ("vllm", "sglang", "trtllm"):
        messages.append(
            "actor_rollout_ref.rollout.name names a GPU server. Remove the flag, and put cpu last in +recipe."
        )
    if _ENGINE_MODULE not in (config.actor_rollout_ref.model.external_lib or ()):
        messages.append(f"actor_rollout_ref.model.external_lib must hold {_ENGINE_MODULE}. Give a list of both.")
    if has_critic and config.critic.model.path == VERLS_PLACEHOLDER_MODEL:
        cause = "critic.enable=true" if config.critic.enable else "algorithm.adv_estimator=gae, verl's default,"
        messages.append(
            f"{cause} starts a critic. Name its model in critic.model.path, or choose a method without one."
        )
    return messages


class CpuPreflight(Callback):
    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Exits if the CPU back end cannot run this config."""
        if messages := problems(config):
            # Hydra turns a callback's exception into a warning, but lets it exit.
            sys.exit("verl-brorl: " + "\n".join(messages))
