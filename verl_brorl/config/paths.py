"""The models, files and folders that a command names.

A mistyped one is found before Ray starts, and a relative one names the same place on every node.
"""

import difflib
import glob
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import pyarrow as pa
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from omegaconf import DictConfig, OmegaConf
from pyarrow import parquet

from verl_brorl.config.derived import uses_critic
from verl_brorl.config.nodes import live_nodes_with, run_on_nodes
from verl_brorl.config.scoring import require_readable_golds
from verl_brorl.config.storage import FOLDER_KEYS
from verl_brorl.files.evaluations import PASS_RATES_FILE
from verl_brorl.files.records import TABLE_FILE
from verl_brorl.text.cells import column_names, missing_column_message

logger = logging.getLogger(__name__)

_MODEL_KEY = "actor_rollout_ref.model.path"
_MODELSCOPE = "VERL_USE_MODELSCOPE"
_ENDINGS = (".parquet", ".json", ".jsonl")
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars"
LAUNCH_FOLDER_VARIABLE = "BRORL_LAUNCH_FOLDER"
RECIPE_KEY = f"{_VARIABLES}.BRORL_RECIPE"

_CONFIG = "config.json"
_HUB_TIMEOUT_S = 10

_FOLDERS = [f"trainer.{key}" for key in FOLDER_KEYS]
# These may also be names on the Hub, URLs or modules, so they change only if they name a file.
_INPUTS = [
    *("data.train_files", "data.val_files", "data.custom_cls.path", "reward.custom_reward_function.path"),
    "brorl.record.start_from",
    *(
        f"{model}.{key}"
        for model in ("actor_rollout_ref.model", "critic.model")
        for key in ("path", "tokenizer_path", "hf_config_path", "lora_adapter_path")
    ),
]


def record_launch(config: DictConfig, name: str) -> None:
    """Stores the working folder and the recipe's name in the environment variables of Ray's workers.

    The trainer needs them, since it sees no flags, and on a cluster runs in another folder.
    """
    OmegaConf.update(config, f"{_VARIABLES}.{LAUNCH_FOLDER_VARIABLE}", os.getcwd(), force_add=True)
    OmegaConf.update(config, RECIPE_KEY, name, force_add=True)


def path_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each model, data file or expert column that the command names and that is unusable."""
    for key in (_MODEL_KEY, "critic.model.path") if uses_critic(config) else (_MODEL_KEY,):
        if problem := _model_problem(config, OmegaConf.select(config, key.removesuffix(".path"))):
            yield f"{key}={OmegaConf.select(config, key)} {problem}."
    if config.data.custom_cls.path:  # It may read the names in a way of its own.
        return
    yield from _expert_column_problems(config)
    require_readable_golds(config, _rows_with_dict_golds(config))
    if not _workers_share_local_files(config):
        return
    folder = config.brorl.record.start_from
    if folder and not any(
        _path_or_glob_exists(os.path.join(str(folder), name)) for name in (PASS_RATES_FILE, TABLE_FILE)
    ):
        yield (
            f"brorl.record.start_from={folder} has no {PASS_RATES_FILE} and no {TABLE_FILE}. Name the folder of a "
            "finished `verl-brorl evaluate`, or a run's global_step_N."
        )
    for key in ("data.train_files", "data.val_files"):
        for file in _file_list(config, key):
            if "://" not in file and not _path_or_glob_exists(file):
                yield f"{key} names {file}, which does not exist. Set it to a file, as `verl-brorl prepare` writes."
            elif not file.endswith(_ENDINGS):
                yield (
                    f"{key} names {file}, but verl reads only files that end in {', '.join(_ENDINGS)}. "
                    "Convert it with `verl-brorl prepare`."
                )


def _model_problem(config: DictConfig, model: DictConfig) -> str | None:
    """Returns why this model's path cannot be loaded, or None if it can be or if only the workers can tell."""
    name = str(model.path)
    if name.endswith("/"):
        return "ends with a slash, which verl rejects. Remove the slash"
    if "://" in name or (model.hf_config_path and _path_or_glob_exists(name)):
        return None
    if _is_local_path(name):
        return _model_folder_problem(name) if _workers_share_local_files(config) else None
    workers = config.ray_kwargs.ray_init.runtime_env
    own_source = [variable for variable in workers.get("env_vars") or () if variable.startswith(("HF_", _MODELSCOPE))]
    return None if own_source or "working_dir" in workers or os.getenv(_MODELSCOPE) else _hub_model_problem(name)


def _file_list(config: DictConfig, key: str) -> list[str]:
    """Returns the file or the files that this config key names, as a list."""
    files = OmegaConf.select(config, key)
    return list(map(str, files if OmegaConf.is_list(files) else [files]))


def _expert_column_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each column that `brorl.expert` names and that no training file has.

    Files that cannot be read here are left to the trainer, which checks again before any model loads.
    """
    wanted = {key: name for key in ("key", "log_probs_key") if (name := config.brorl.expert[key])}
    if not wanted:
        return
    columns: dict[str, None] = {}
    try:
        for pattern in map(os.path.expanduser, _file_list(config, "data.train_files")):
            for file in sorted(glob.iglob(pattern, recursive=True)) or [pattern]:
                for names in _read_column_names(file):
                    columns |= dict.fromkeys(names)
                    if columns.keys() >= set(wanted.values()):
                        return
    except (OSError, ValueError):
        return
    yield from (
        missing_column_message(key, name, columns) for key, name in wanted.items() if columns and name not in columns
    )


def _rows_with_dict_golds(config: DictConfig) -> Iterator[dict[str, Any]]:
    """Yields the first rows of each Parquet file whose ground truths are dicts. The trainer checks all others."""
    files = map(os.path.expanduser, _file_list(config, "data.train_files") + _file_list(config, "data.val_files"))
    for file in filter(os.path.isfile, files):
        with suppress(OSError, ValueError):
            table = parquet.ParquetFile(file)
            outline = _nested_field_names(pa.struct(table.schema_arrow)) or {}
            if "data_source" in outline and (outline.get("reward_model") or {}).get("ground_truth"):
                columns = sorted(outline.keys() & {"data_source", "reward_model", "agent_name"})
                for batch in islice(table.iter_batches(batch_size=16, columns=columns), 1):
                    yield from batch.to_pylist()


def _read_column_names(file: str) -> Iterator[list[str]]:
    """Yields a Parquet file's column names once, or those of each record of a JSON Lines file."""
    if file.endswith(".parquet"):
        yield column_names(_nested_field_names(pa.struct(parquet.read_schema(file))))
        return
    with open(file, encoding="utf-8-sig") as lines:  # a record may leave out a field that is null
        yield from (column_names(json.loads(line)) for line in lines if line.strip())


def _nested_field_names(kind: pa.DataType) -> dict[str, Any] | None:
    """Returns the field names of an Arrow struct as nested dicts, or None for any other type."""
    return {field.name: _nested_field_names(field.type) for field in kind} if pa.types.is_struct(kind) else None


def _workers_share_local_files(config: DictConfig) -> bool:
    """Returns whether the workers surely see this machine's files. A cluster's may have other mounts or folders."""
    if config.brorl.rehearse:
        return True
    ray_init = config.ray_kwargs.ray_init
    address = ray_init.get("address") or os.getenv("RAY_ADDRESS") or "local"
    return (
        config.trainer.nnodes == 1 and address == "local" and not OmegaConf.select(ray_init, "runtime_env.working_dir")
    )


def _path_or_glob_exists(pattern: str) -> bool:
    path = os.path.expanduser(pattern)
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _is_local_path(name: str) -> bool:
    """Returns whether a model's name is a local path. Any other text may name a model on the Hub."""
    return name.startswith(("/", "./", "../", "~")) or name.count("/") > 1 or os.path.exists(name)


def _model_folder_problem(name: str) -> str | None:
    """Returns why this path is not a model's folder, or None if it is one."""
    folder = Path(name).expanduser()
    if not folder.exists():
        return f"does not exist. {_suggest_model_folder(name)}Name a model's folder, or a model on the Hub"
    if not (folder / _CONFIG).exists():
        return f"has no {_CONFIG}. Name a model's folder. A checkpoint of verl's must be merged into one first"
    return None


def _hub_model_problem(name: str) -> str | None:
    """Returns why the Hub cannot give this model, or None if it can.

    It is None also if the Hub cannot be reached, since the workers may reach it or have the model already.
    """
    try:
        if not isinstance(hub.try_to_load_from_cache(name, _CONFIG), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG), timeout=_HUB_TIMEOUT_S)
    except GatedRepoError:
        return "is gated. Accept its terms on the Hub, and run `hf auth login` here"
    except RemoteEntryNotFoundError:
        return f"has no {_CONFIG} on the Hub. Name a model in the format of transformers"
    except (RepositoryNotFoundError, HFValidationError):
        return (
            f"is no folder here, and no model on the Hub. {_suggest_model_folder(name)}"
            "For a private model, run `hf auth login` here. Give a folder that only the workers have by its whole path"
        )
    except Exception:  # the network, a proxy or offline mode, each with its own kinds
        return None
    return None


def _suggest_model_folder(name: str) -> str:
    """Returns a "Did you mean" sentence if a model's folder beside `name` has a similar name, or else nothing."""
    parent = os.path.dirname(name)
    folders = {os.path.join(parent, file.parent.name) for file in Path(parent).expanduser().glob(f"*/{_CONFIG}")}
    close = difflib.get_close_matches(name, folders - {name}, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}? " if close else ""


def resolve_paths_across_nodes(config: DictConfig) -> list[dict[str, Any]]:
    """Makes relative paths mean the same on every node, and returns the nodes that do not share the run's folder."""
    nodes = live_nodes_with("CPU", "GPU")
    if len(nodes) < 2:
        return []
    # If all nodes have one working folder, relative paths start from it, as in stock verl.
    if len(set(run_on_nodes(nodes, os.getcwd))) > 1:
        base = os.getenv(LAUNCH_FOLDER_VARIABLE, os.getcwd())
        if changed := make_paths_absolute(config, base):
            logger.info("The nodes' working folders differ, so these start from %s: %s", base, ", ".join(changed))
    if config.trainer.val_only:
        return []
    return _nodes_without_folder(nodes, Path(config.trainer.default_local_dir).absolute())


def make_paths_absolute(config: DictConfig, base: str) -> list[str]:
    """Makes the relative paths start from `base`, and returns their keys."""

    def absolute_path(key: str, path: Any) -> Any:
        """Returns the path, or each of a list, joined to `base`. An input changes only if it then names a file."""
        if OmegaConf.is_list(path):
            return [absolute_path(key, each) for each in path]
        if not isinstance(path, str) or not path or path.startswith("~"):
            return path
        joined = os.path.join(base, path)
        return joined if key in _FOLDERS or os.path.exists(joined) else path

    paths = {key: OmegaConf.select(config, key) for key in _FOLDERS + _INPUTS}
    changed = [key for key, path in paths.items() if absolute_path(key, path) != path]
    for key in changed:
        OmegaConf.update(config, key, absolute_path(key, paths[key]))
    return changed


def _nodes_without_folder(nodes: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Returns the nodes that cannot see a file written to this folder, and warns of them."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        seen = run_on_nodes(nodes, os.path.exists, probe.name)
    if missing := [node for node, sees in zip(nodes, seen, strict=True) if not sees]:
        logger.warning(
            "trainer.default_local_dir=%s is not shared with the nodes %s. Each rank saves on its own node, so the "
            "run may be unable to resume. Set it to a folder that all nodes share.",
            folder,
            ", ".join(node["NodeManagerHostname"] for node in missing),
        )
    return missing
