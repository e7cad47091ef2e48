"""Makes a relative path name the same place on every node. Ray's processes run where their node was started."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_brorl.input_paths import LAUNCH_FOLDER_VARIABLE

logger = logging.getLogger(__name__)

_FOLDERS = [
    f"trainer.{key}" for key in ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir")
]
# These may also be names on the Hub, URLs or modules, so they change only if they name a file.
_INPUTS = [
    *("data.train_files", "data.val_files", "data.custom_cls.path", "reward.custom_reward_function.path"),
    *(
        f"{model}.{key}"
        for model in ("actor_rollout_ref.model", "critic.model")
        for key in ("path", "tokenizer_path", "hf_config_path", "lora_adapter_path")
    ),
]


def agree_on_paths(config: DictConfig) -> None:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}]
    if len(nodes) < 2:
        return
    # If all nodes have one working folder, relative paths start from it, as in stock verl.
    if len(set(_on_each(nodes, os.getcwd))) > 1:
        base = os.getenv(LAUNCH_FOLDER_VARIABLE, os.getcwd())
        if changed := anchor_paths(config, base):
            logger.info("The nodes' working folders differ, so these start from %s: %s", base, ", ".join(changed))
    if not config.trainer.val_only:
        _warn_unless_shared(nodes, Path(config.trainer.default_local_dir).absolute())


def anchor_paths(config: DictConfig, base: str) -> list[str]:
    """Makes the relative paths start from `base`, and returns their keys."""

    def anchored(key: str, path: Any) -> Any:
        if OmegaConf.is_list(path):
            return [anchored(key, each) for each in path]
        if not isinstance(path, str) or not path or path.startswith("~"):
            return path
        joined = os.path.join(base, path)
        return joined if key in _FOLDERS or os.path.exists(joined) else path

    paths = {key: OmegaConf.select(config, key) for key in _FOLDERS + _INPUTS}
    changed = [key for key, path in paths.items() if anchored(key, path) != path]
    for key in changed:
        OmegaConf.update(config, key, anchored(key, paths[key]))
    return changed


def _warn_unless_shared(nodes: list[dict[str, Any]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        seen = _on_each(nodes, os.path.exists, probe.name)
    if blind := [node["NodeManagerHostname"] for node, sees in zip(nodes, seen, strict=True) if not sees]:
        logger.warning(
            "trainer.default_local_dir=%s is not shared with the nodes %s. Each rank saves on its own node, so the "
            "run may be unable to resume. Set it to a folder that all nodes share.",
            folder,
            ", ".join(blind),
        )


def _on_each(nodes: list[dict[str, Any]], function: Callable[..., Any], *arguments: Any) -> list[Any]:
    task = ray.remote(num_cpus=0)(lambda: function(*arguments))
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    return ray.get([task.options(scheduling_strategy=place).remote() for place in places])
