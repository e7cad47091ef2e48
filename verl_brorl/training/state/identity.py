"""What makes a run another run, and what a resume may change. Every checkpoint records both."""

import ast
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError
from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import uses_critic
from verl_brorl.config.paths import RECIPE_KEY
from verl_brorl.config.recipes import flattened
from verl_brorl.config.summary import format_flag_value
from verl_brorl.files.digests import sampled_digest
from verl_brorl.text.identity import fingerprint

logger = logging.getLogger(__name__)

_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
# Patterns of keys. One that is in neither list only places or paces the work, or says how long it goes on.
_TUNING = (
    *(f"{_ROLLOUT}.n", f"{_ACTOR}.optim.*", "critic.optim.*", f"{_ACTOR}.kl_loss_coef", "algorithm.kl_ctrl.kl_coef"),
    *("data.train_batch_size", f"{_ACTOR}.ppo_mini_batch_size", "data.max_prompt_length", "data.max_response_length"),
    "brorl.expert.own",
)
_IDENTITY = (
    *("brorl.seed", "data.seed", f"{_ROLLOUT}.seed", f"{_ACTOR}.*seed"),
    *("reward.custom_reward_function.path", "reward.custom_reward_function.name", "reward.reward_manager.*"),
    *("reward.reward_model.enable", "brorl.right_at", "brorl.cut_off_is_wrong", "brorl.length_term.*"),
    *("algorithm.*", f"{_ACTOR}.policy_loss.*", f"{_ACTOR}.clip_ratio*", f"{_ACTOR}.tau_*", f"{_ACTOR}.loss_agg_mode"),
    *(f"{_ACTOR}.{name}" for name in ("entropy_coeff", "use_kl_loss", "kl_loss_type", "ppo_epochs")),
    *(f"{_ROLLOUT}.{name}" for name in ("temperature", "top_p", "top_k", "agent.default_agent_loop")),
    *("actor_rollout_ref.model.lora_alpha", "distillation.enabled"),
    *(f"brorl.{name}" for name in ("plan", "choice", "train_fraction", "reference_reset_every")),
    *(f"brorl.{node}.*" for node in ("grow", "expert", "revisit")),
)
_DERIVED = ("*._target_", "*.total_training_steps", "algorithm.right_at", "algorithm.filter_groups.max_*")
_REWARD_OPTIONS = ("reward.custom_reward_function.reward_kwargs", "reward.reward_kwargs")
# A judge's address and secret may be new in each job, and how it is called changes no score.
_CONNECTION_OPTION = re.compile(
    r"(^|[._])(urls?|address|hosts?|ports?|endpoints?|api_base|api_keys?|token|secret|password|timeout|retries|workers"
    r"|concurren\w+|sandbox_fusion|unconfined_code)($|[._])"
)

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_BLOCKS_PER_MODEL = 1024


def describe_run(config: DictConfig) -> dict[str, Any]:
    """Returns the run's `models`, the `identity` settings that define it, and the `tuning` that a resume may change."""
    nodes = {name: OmegaConf.select(config, name) for name in ("data", "actor_rollout_ref", "algorithm", "reward")}
    nodes |= {name: config[name] for name in ("brorl", "distillation")}
    if uses_critic(config):
        nodes["critic"] = config["critic"]
    values = flattened({name: OmegaConf.to_container(node, resolve=True) for name, node in nodes.items()})
    settings = {key: value for key, value in values.items() if not _matches(key, _DERIVED)}
    tuning = {key: value for key, value in settings.items() if _matches(key, _TUNING)}
    identity = {"the recipe": OmegaConf.select(config, RECIPE_KEY) or None}
    identity |= {
        key: _digest_if_code(settings[key]) for key in settings if _matches(key, _IDENTITY) and key not in tuning
    }
    identity |= {key: _reward_options(values, f"{key}.") for key in _REWARD_OPTIONS}
    keys = ["actor_rollout_ref.model.path", "actor_rollout_ref.model.lora_adapter_path", "critic.model.path"]
    if config.reward.reward_model.enable:
        keys.append("reward.reward_model.model_path")
    models = {key: _describe_model(str(values[key])) for key in keys if values.get(key)}
    return json.loads(json.dumps({"models": models, "identity": identity, "tuning": tuning}, default=str))


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    """Returns True if the key matches any of the glob patterns."""
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _digest_if_code(value: Any) -> Any:
    """Replaces the path of a Python file with a digest of its code, in which comments and layout do not count."""
    path, suffix, function = str(value).removeprefix("file://").partition(".py")
    if isinstance(value, str) and suffix and (file := Path(path + suffix).expanduser()).is_file():
        with suppress(SyntaxError):  # verl reports it
            return f"the code {fingerprint(ast.unparse(ast.parse(file.read_bytes())))}{function}"
    return value


def _reward_options(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Returns the reward's keyword arguments under `prefix`, without those that only say how to reach a judge.

    It keeps only a digest of any text, which may be a secret.
    """
    options = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {
        name: value if isinstance(value, int | float | None) else fingerprint(str(_digest_if_code(value)))
        for name, value in options.items()
        if not (_CONNECTION_OPTION.search(name.lower()) or str(value).startswith(("http://", "https://")))
    }


def _describe_model(name: str) -> dict[str, str | None]:
    """Returns a model's resolved path or Hub name, and a digest of its weights if this machine has them."""
    folder = os.path.expanduser(name)
    return {"path": os.path.realpath(folder) if os.path.exists(folder) else name, "digest": _digest_weights(folder)}


def _digest_weights(model: str) -> str | None:
    """Returns a sampled digest of a model's weight files, or None unless a folder or the Hub's cache has them all."""

    def find(name: str) -> Path | None:
        if os.path.isdir(model):
            return Path(model, name) if Path(model, name).is_file() else None
        with suppress(HFValidationError):
            if isinstance(cached := hub.try_to_load_from_cache(model, name), str):
                return Path(cached)
        return None

    for name in _WEIGHTS:
        index = find(f"{name}.index.json")
        names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else [name]
        if len(files := [file for each in names if (file := find(each))]) == len(names):
            return sampled_digest(files, _BLOCKS_PER_MODEL)
    return None


def describe_changes(saved: Mapping[str, Any], now: Mapping[str, Any], *parts: str) -> list[str]:
    """Returns a phrase for each setting or model that differs in these parts of two `describe_run` results.

    What only one of them records does not count.
    """
    changes = []
    for part in parts:
        for key in (key for key in saved[part] if key in now[part]):
            old, new = saved[part][key], now[part][key]
            if part != "models" and old != new:
                changes.append(f"{key} was {_format_value(old)} and is now {_format_value(new)}")
            elif part == "models" and not _is_same_model(old, new):
                changes.append(
                    f"{key} was {old['path']} and is now {new['path']}, which is not known to hold those weights"
                )
    return changes


def _format_value(value: Any) -> str:
    """Formats a setting's value for a message, with floats in full."""
    return str(value) if isinstance(value, float) else format_flag_value(value)


def _is_same_model(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Returns True if two described models have the same weights, going by path or name where a digest is missing."""
    if old["path"] == new["path"] and not (old["digest"] and new["digest"]):
        return True
    if digest := old["digest"] or _digest_weights(old["path"]):
        return digest == new["digest"]
    # The checkpoint has no digest, and its model is gone: only the name is left to go by.
    if Path(old["path"]).name != Path(new["path"]).name:
        return False
    logger.warning("%s is gone, and %s is taken for the same model by its name.", old["path"], new["path"])
    return True
