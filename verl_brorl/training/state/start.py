"""Chooses the checkpoint from which a launch starts, before any model loads."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from verl_brorl.config.derived import uses_critic
from verl_brorl.errors import UsageError
from verl_brorl.files.digests import sampled_digest
from verl_brorl.files.migrations import checkpoint_state
from verl_brorl.training.state import folders
from verl_brorl.training.state.identity import describe_changes

logger = logging.getLogger(__name__)

OWN_FOLDER = "give it a folder of its own with trainer.experiment_name or trainer.default_local_dir"
_BLOCKS_PER_ORIGIN = 256


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None  # None for a fresh run
    saved: Mapping[str, Any]  # the plugin's state in it
    is_in_place: bool = False  # whether it is one of the run's own folder
    origin: Mapping[str, str | None] | None = None  # what trainer.resume_from_path names, by its path and its content

    @property
    def step(self) -> int:
        """Returns the step of the checkpoint that the launch starts from, or 0 for a fresh run."""
        return (self.checkpoint and folders.parse_step(self.checkpoint)) or 0


def choose_start(config: DictConfig, run: Mapping[str, Any], is_shared: bool = True) -> Start:
    """Returns the checkpoint to resume from under `trainer.resume_mode`, and refuses one of another experiment.

    `run` is as `describe_run` gives it. `is_shared` says whether the driver sees the files of every rank.
    """
    trainer, folder = config.trainer, Path(config.trainer.default_local_dir)
    optional = _optional_files(config) + (() if is_shared else folders.ROLES)
    if trainer.resume_mode == "resume_path":
        start = _start_from_resume_path(config, run, optional)
    elif trainer.resume_mode == "auto" and (newest := _find_newest_intact(folder, optional)):
        start = Start(newest, folders.read_state(newest), is_in_place=True)
        # A validation may well use another reward or temperature.
        compared = ["models"] if trainer.val_only else ["models", "identity"]
        if changed := describe_changes(start.saved, run, *compared):
            raise UsageError(
                f"{newest} is another run's checkpoint: {'; '.join(changed)}.\nFor a new run, {OWN_FOLDER}.\n"
                f"To go on from that checkpoint, add trainer.resume_mode=resume_path trainer.resume_from_path={newest}"
            )
    else:
        return Start(None, checkpoint_state({}))
    actor = config.actor_rollout_ref.actor
    weights = {"model", "hf_model"} if actor.strategy == "megatron" else {"model"}
    if weights.isdisjoint(actor.checkpoint.load_contents):
        raise UsageError(
            f"The run would go on after {start.checkpoint} without its weights, since actor_rollout_ref.actor."
            f"checkpoint.load_contents lacks model. Add it there and to save_contents. For a new run, {OWN_FOLDER}."
        )
    return start


def _optional_files(config: DictConfig) -> tuple[str, ...]:
    """Returns the path prefixes of checkpoint files that this launch does not read, which users delete for room."""
    unread = ["actor/huggingface/", "critic/huggingface/" if uses_critic(config) else "critic/"]
    for role, node in {"actor": config.actor_rollout_ref.actor, "critic": config.critic}.items():
        contents = node.checkpoint.load_contents
        if "optimizer" not in contents:
            unread.append(f"{role}/optim")
        if "extra" not in contents:
            unread.append(f"{role}/extra")
    if config.brorl.mode == "sync":
        unread.append("transfer_queue/")
    return tuple(unread)


def _find_newest_intact(folder: Path, optional: tuple[str, ...], may_refuse: bool = True) -> Path | None:
    """Returns the newest checkpoint that can be loaded, or None. With `may_refuse`, it raises if all are damaged.

    The one in verl's marker comes first, since users edit the marker to go back.
    """
    marked, damaged = folders.read_latest_marker(folder), []
    others = [step for step in reversed(folders.list_steps(folder)) if step != marked]
    for step in others if marked is None else [marked, *others]:
        checkpoint = folders.step_folder(folder, step)
        damage = folders.find_damage(checkpoint, optional, step == marked) if checkpoint.exists() else "it is gone"
        if not damage:
            return checkpoint
        logger.warning("The run cannot resume from %s: %s.", checkpoint, damage)
        if damage != folders.UNFINISHED and (checkpoint / "actor").exists():
            damaged.append(f"{checkpoint}: {damage}")
    if damaged and may_refuse:
        raise UsageError(
            f"No checkpoint of this run is whole. The newest is {damaged[0]}.\nRestore it from a copy. If only the "
            f"files brorl* there are damaged, delete them to go on from its weights. For a new run, {OWN_FOLDER}."
        )
    return None


def _start_from_resume_path(config: DictConfig, run: Mapping[str, Any], optional: tuple[str, ...]) -> Start:
    """Returns the start at `trainer.resume_from_path`, or at the newest checkpoint that has come from there.

    A command that has saved checkpoints since it started there is being requeued, and goes on from its newest.
    """
    folder = Path(config.trainer.default_local_dir)
    named = Path(config.trainer.resume_from_path).absolute()
    is_own = named.resolve() == folders.step_folder(folder, folders.parse_step(named) or 0).resolve()
    files = sorted(filter(Path.is_file, (named / "actor").rglob("*")))
    digest = sampled_digest(files, _BLOCKS_PER_ORIGIN) if files else None
    origin = {"path": named.name if is_own else str(named.resolve()), "digest": digest}
    if not config.trainer.val_only and (newest := _find_newest_intact(folder, optional, may_refuse=False)):
        saved = folders.read_state(newest)
        if saved["origin"] and any(value and value == saved["origin"][name] for name, value in origin.items()):
            if changed := describe_changes(saved, run, "models", "identity", "tuning"):
                raise UsageError(
                    f"{newest} has come from {named} under other settings: {'; '.join(changed)}.\nTo start from "
                    f"{named} again, {OWN_FOLDER}.\nTo go on from the newest, set trainer.resume_from_path={newest}"
                )
            logger.warning("This command has trained on from %s, so it resumes from %s.", named, newest)
            return Start(newest, saved, is_in_place=True, origin=saved["origin"])
    # Without the loader's file, verl starts the data anew and says so.
    if damage := folders.find_damage(named, (*optional, folders.LOADER_FILE), assume_finished=True):
        raise UsageError(f"trainer.resume_from_path={named} cannot be loaded: {damage}. Name another checkpoint.")
    return Start(named, folders.read_state(named), is_own, origin)
