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
from verl_brorl.training.state.identity import changes

logger = logging.getLogger(__name__)

OWN_FOLDER = "give it a folder of its own with trainer.experiment_name or trainer.default_local_dir"
_BLOCKS_OF_AN_ORIGIN = 256


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None  # None for a fresh run
    saved: Mapping[str, Any]  # the plugin's state in it
    is_in_place: bool = False  # whether it is one of the run's own folder
    origin: Mapping[str, str | None] | None = None  # what trainer.resume_from_path names, by its path and its content

    @property
    def step(self) -> int:
        return (self.checkpoint and folders.step_of(self.checkpoint)) or 0


def choose_start(config: DictConfig, run: Mapping[str, Any], is_shared: bool = True) -> Start:
    """`run` is as `describe_run` gives it. `is_shared` says whether the driver sees the files of every rank."""
    trainer, folder = config.trainer, Path(config.trainer.default_local_dir)
    optional = _optional_files(config) + (() if is_shared else folders.ROLES)
    if trainer.resume_mode == "resume_path":
        start = _from_named_checkpoint(config, run, optional)
    elif trainer.resume_mode == "auto" and (newest := _newest_whole(folder, optional)):
        start = Start(newest, folders.read_state(newest), is_in_place=True)
        # A validation may well use another reward or temperature.
        if changed := changes(start.saved, run, "models", *(() if trainer.val_only else ("identity",))):
            raise UsageError(
                f"{newest} is another run's checkpoint: {'; '.join(changed)}.\nFor a new run, {OWN_FOLDER}.\n"
                f"To go on from that checkpoint, add trainer.resume_mode=resume_path trainer.resume_from_path={newest}"
            )
    else:
        return Start(None, checkpoint_state({}))
    actor = config.actor_rollout_ref.actor
    if {"model", "hf_model" if actor.strategy == "megatron" else "model"}.isdisjoint(actor.checkpoint.load_contents):
        raise UsageError(
            f"The run would go on after {start.checkpoint} without its weights, since actor_rollout_ref.actor."
            f"checkpoint.load_contents lacks model. Add it there and to save_contents. For a new run, {OWN_FOLDER}."
        )
    return start


def _optional_files(config: DictConfig) -> tuple[str, ...]:
    """Returns the starts of the paths that this launch does not read, which users delete to save room."""
    unread = ["actor/huggingface/", "critic/huggingface/" if uses_critic(config) else "critic/"]
    for role, node in {"actor": config.actor_rollout_ref.actor, "critic": config.critic}.items():
        contents = node.checkpoint.load_contents
        unread += [
            f"{role}/{start}"
            for name, start in {"optimizer": "optim", "extra": "extra"}.items()
            if name not in contents
        ]
    return (*unread, *(["transfer_queue/"] if config.brorl.mode == "sync" else []))


def _newest_whole(folder: Path, optional: tuple[str, ...], may_refuse: bool = True) -> Path | None:
    """The marker's checkpoint comes first, since users edit the marker to go back."""
    marked, damaged = folders.marked_step(folder), []
    others = [step for step in reversed(folders.steps_in(folder)) if step != marked]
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


def _from_named_checkpoint(config: DictConfig, run: Mapping[str, Any], optional: tuple[str, ...]) -> Start:
    """A command that has saved checkpoints since it started there is being requeued, and goes on from its newest."""
    folder = Path(config.trainer.default_local_dir)
    named = Path(config.trainer.resume_from_path).absolute()
    is_own = named.resolve() == folders.step_folder(folder, folders.step_of(named) or 0).resolve()
    files = sorted(filter(Path.is_file, (named / "actor").rglob("*")))
    digest = sampled_digest(files, _BLOCKS_OF_AN_ORIGIN) if files else None
    origin = {"path": named.name if is_own else str(named.resolve()), "digest": digest}
    if not config.trainer.val_only and (newest := _newest_whole(folder, optional, may_refuse=False)):
        saved = folders.read_state(newest)
        if saved["origin"] and any(value and value == saved["origin"][name] for name, value in origin.items()):
            if changed := changes(saved, run, "models", "identity", "tuning"):
                raise UsageError(
                    f"{newest} has come from {named} under other settings: {'; '.join(changed)}.\nTo start from "
                    f"{named} again, {OWN_FOLDER}.\nTo go on from the newest, set trainer.resume_from_path={newest}"
                )
            logger.warning("This command has trained on from %s, so it resumes from %s.", named, newest)
            return Start(newest, saved, is_in_place=True, origin=saved["origin"])
    # Without the loader's file, verl starts the data anew and says so.
    if damage := folders.find_damage(named, (*optional, folders.LOADER_FILE), is_vouched_for=True):
        raise UsageError(f"trainer.resume_from_path={named} cannot be loaded: {damage}. Name another checkpoint.")
    return Start(named, folders.read_state(named), is_own, origin)
