"""Refuses the settings under which a checkpoint would not be where the user expects it, or would not load."""

import re
from collections.abc import Iterator

from omegaconf import DictConfig

from verl_brorl.config.derived import uses_critic

FOLDER_KEYS = ("default_local_dir", "resume_from_path", "rollout_data_dir", "validation_data_dir")
_UPLOAD = "To upload each checkpoint, name a class in trainer.checkpoint_callback_class."


def storage_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each setting under which checkpoints or dumps would be misplaced or fail to load."""
    trainer = config.trainer
    for key in FOLDER_KEYS:
        if "://" in str(trainer[key]) and (key != "resume_from_path" or trainer.resume_mode == "resume_path"):
            advice = f" {_UPLOAD}" if key == "default_local_dir" else ""
            yield f"trainer.{key}={trainer[key]} is a URL, which verl takes for a local path. Name a folder.{advice}"
    if trainer.resume_mode not in ("auto", "disable", "resume_path"):
        yield f"trainer.resume_mode={trainer.resume_mode} is none of verl's. Choose auto, disable or resume_path."
    if trainer.resume_mode == "resume_path" and not re.search(r"global_step_\d+/*$", str(trainer.resume_from_path)):
        yield f"trainer.resume_from_path={trainer.resume_from_path} is no checkpoint. Name a folder global_step_N."
    roles = {"actor_rollout_ref.actor": config.actor_rollout_ref.actor}
    roles |= {"critic": config.critic} if uses_critic(config) else {}
    if trainer.default_hdfs_dir and any(role.strategy != "megatron" for role in roles.values()):
        yield f"trainer.default_hdfs_dir stores nothing, except under Megatron. Set it to null. {_UPLOAD}"
    for key, role in roles.items():
        if role.strategy == "megatron" and role.checkpoint.async_save:
            yield f"verl's trainer never completes a save under {key}.checkpoint.async_save=true. Set it to false."
