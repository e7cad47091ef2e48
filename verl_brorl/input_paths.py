"""Finds a mistyped model, data file or column, which verl would meet only after Ray has started."""

import glob
import json
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from omegaconf import DictConfig, OmegaConf
from pyarrow import parquet

from verl_brorl.dataset_columns import column_names, missing_column
from verl_brorl.model_names import folder_problem, hub_problem, is_path
from verl_brorl.recipe_loader import OVERLAYS, chosen_recipes

_MODEL_KEY = "actor_rollout_ref.model.path"
_MODELSCOPE = "VERL_USE_MODELSCOPE"
_ENDINGS = (".parquet", ".json", ".jsonl")
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"
LAUNCH_FOLDER_VARIABLE = "BRORL_LAUNCH_FOLDER"
RECIPE_KEY = f"{_VARIABLES}.BRORL_RECIPE"


def record_launch(config: DictConfig) -> None:
    """For the trainer, which sees no flags, and on a cluster runs in another folder."""
    OmegaConf.update(config, f"{_VARIABLES}.{LAUNCH_FOLDER_VARIABLE}", os.getcwd(), force_add=True)
    names = [name for name in chosen_recipes(config.hydra.overrides.task) if name not in OVERLAYS]
    OmegaConf.update(config, RECIPE_KEY, ",".join(names), force_add=True)


def path_problems(config: DictConfig) -> Iterator[str]:
    has_critic = config.algorithm.adv_estimator == "gae" if config.critic.enable is None else config.critic.enable
    for key in (_MODEL_KEY, "critic.model.path")[: 1 + has_critic]:
        if problem := _model_problem(config, OmegaConf.select(config, key.removesuffix(".path"))):
            yield f"{key}={OmegaConf.select(config, key)} {problem}."
    if config.data.custom_cls.path:  # It may read the names in a way of its own.
        return
    yield from _column_problems(config)
    if not _workers_see_these_files(config):
        return
    for key in ("data.train_files", "data.val_files"):
        for file in _files(config, key):
            if "://" not in file and not _exists(file):
                yield f"{key} names {file}, which does not exist. Set it to a file, as `verl-brorl prepare` writes."
            elif not file.endswith(_ENDINGS):
                yield (
                    f"{key} names {file}, but verl reads only files that end in {', '.join(_ENDINGS)}. "
                    "Convert it with `verl-brorl prepare`."
                )


def _model_problem(config: DictConfig, model: DictConfig) -> str | None:
    name = str(model.path)
    if name.endswith("/"):
        return "ends with a slash, which verl rejects. Remove the slash"
    if "://" in name or (model.hf_config_path and _exists(name)):
        return None
    if is_path(name):
        return folder_problem(name) if _workers_see_these_files(config) else None
    workers = config.ray_kwargs.ray_init.runtime_env
    own_source = [variable for variable in workers.get("env_vars") or () if variable.startswith(("HF_", _MODELSCOPE))]
    return None if own_source or "working_dir" in workers or os.getenv(_MODELSCOPE) else hub_problem(name)


def _files(config: DictConfig, key: str) -> list[str]:
    files = OmegaConf.select(config, key)
    return list(map(str, files if OmegaConf.is_list(files) else [files]))


def _column_problems(config: DictConfig) -> Iterator[str]:
    """Files that cannot be read here are left to the trainer, which checks again before any model loads."""
    wanted = {key: name for key in ("key", "log_probs_key") if (name := config.brorl.expert[key])}
    if not wanted:
        return
    found: dict[str, None] = {}
    try:
        for pattern in map(os.path.expanduser, _files(config, "data.train_files")):
            for file in sorted(glob.iglob(pattern, recursive=True)) or [pattern]:
                for names in _names_in(file):
                    found |= dict.fromkeys(names)
                    if found.keys() >= set(wanted.values()):
                        return
    except (OSError, ValueError):
        return
    yield from (missing_column(key, name, found) for key, name in wanted.items() if found and name not in found)


def _names_in(file: str) -> Iterator[list[str]]:
    if file.endswith(".parquet"):
        yield column_names(_outline(pa.struct(parquet.read_schema(file))))
        return
    with open(file, encoding="utf-8-sig") as lines:  # a record may leave out a field that is null
        yield from (column_names(json.loads(line)) for line in lines if line.strip())


def _outline(kind: pa.DataType) -> dict[str, Any] | None:
    return {field.name: _outline(field.type) for field in kind} if pa.types.is_struct(kind) else None


def _workers_see_these_files(config: DictConfig) -> bool:
    """A cluster's workers may have mounts, or a working folder, that the launching machine lacks."""
    if config.brorl.rehearse:
        return True
    ray_init = config.ray_kwargs.ray_init
    address = ray_init.get("address") or os.getenv("RAY_ADDRESS") or "local"
    return (
        config.trainer.nnodes == 1 and address == "local" and not OmegaConf.select(ray_init, "runtime_env.working_dir")
    )


def _exists(pattern: str) -> bool:
    path = os.path.expanduser(pattern)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))
