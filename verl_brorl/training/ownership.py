"""Keeps one run from training in another's folder, or from going on with another's checkpoint unasked."""

import errno
import fcntl
import json
import logging
import os
from pathlib import Path
from typing import IO, Any

from omegaconf import DictConfig, OmegaConf

from verl_brorl.errors import UsageError
from verl_brorl.input_paths import RECIPE_KEY
from verl_brorl.training.checkpoint_folders import STATE_FILE, latest_step, step_folder

logger = logging.getLogger(__name__)

LOCK_FILE = "brorl.lock"
_OWN_FOLDER = "give it a folder of its own with trainer.experiment_name or trainer.default_local_dir"


def lock(folder: Path) -> IO[str]:
    """Held while the file is open. The system frees it when the process ends, and no forked process inherits it."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / LOCK_FILE).open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UsageError(f"Another trainer is running in {folder}. Stop that one, or {_OWN_FOLDER}.") from None
        logger.warning("%s cannot be locked (%s), so nothing keeps a second trainer out of it.", folder, error.strerror)
    return file


def identity(config: DictConfig) -> dict[str, Any]:
    """What makes a run another run. Flags alone can turn a recipe into its control, so the method counts too."""
    model = str(config.actor_rollout_ref.model.path)
    folder = os.path.expanduser(model)
    keys = ("algorithm.adv_estimator", "actor_rollout_ref.actor.policy_loss.loss_mode", "brorl.expert.key")
    return {
        "actor_rollout_ref.model.path": os.path.realpath(folder) if os.path.exists(folder) else model,
        "the recipe": OmegaConf.select(config, RECIPE_KEY) or None,
    } | {key: OmegaConf.select(config, key) for key in keys}


def require_same_run(config: DictConfig) -> None:
    """A checkpoint of stock verl, or of a release that recorded no identity, passes."""
    folder = Path(config.trainer.default_local_dir)
    if config.trainer.resume_mode != "auto" or not (step := latest_step(folder)):
        return
    checkpoint, now = step_folder(folder, step), identity(config)
    state = json.loads((checkpoint / STATE_FILE).read_text()) if (checkpoint / STATE_FILE).exists() else {}
    saved = {key: value for key, value in state.get("identity", {}).items() if key in now}
    if changes := [f"{key} was {value} and is now {now[key]}" for key, value in saved.items() if value != now[key]]:
        raise UsageError(
            f"{checkpoint} is another run's checkpoint: {'; '.join(changes)}.\nFor a new run, {_OWN_FOLDER}.\n"
            f"To go on from that checkpoint, add trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"
        )
