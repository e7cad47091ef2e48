"""What the plugin adds to verl's checkpoints, and how many of them it keeps.

All of it is written before verl's own files, so verl's marker of the latest step vouches for it too.
"""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.errors import UsageError
from verl_brorl.rows import TRAIN, Sampler, parse_key
from verl_brorl.settings import Settings
from verl_brorl.training import checkpoint_folders as folders
from verl_brorl.training import ownership
from verl_brorl.training.checkpoint_folders import STATE_FILE, mend_marker

logger = logging.getLogger(__name__)

STATE_VERSION = 1  # a new field does not raise it, since readers pass over those


class Checkpoints(PPOTrainer):
    replay_buffer: Sampler
    settings: Settings
    _skipped_every_update: bool
    _loaded_state: Mapping[str, Any] = MappingProxyType({})  # empty in a fresh run, and from a checkpoint of stock verl
    _resumed_in_place = False  # from a checkpoint in the run's own folder
    _saved_steps: tuple[int, ...] = ()

    @property
    def _run_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir)

    def _how_to_resume(self) -> str:
        """Nothing if the folder's latest checkpoint is an earlier run's, or is the one that has just failed to load."""
        step = folders.latest_step(self._run_folder)
        if not (step and (self._resumed_in_place or step in self._saved_steps)):
            return ""
        flag = "" if self.config.trainer.resume_mode == "auto" else " with trainer.resume_mode=auto"
        return f"To resume from {folders.step_folder(self._run_folder, step)}, run the same command{flag}."

    def _state_to_save(self) -> dict[str, Any]:
        return {"sampler": self.replay_buffer.state_dict(), "identity": ownership.identity(self.config)}

    def _setup(self) -> None:
        if not self.config.trainer.val_only:  # which saves nothing, and may run beside the trainer
            self._lock = ownership.lock(self._run_folder)
        ownership.require_same_run(self.config)
        super()._setup()

    def _init_dataloader(self) -> None:
        """verl saves and validates after its last step, if it knows which that is and has any `save_freq`."""
        super()._init_dataloader()
        trainer = self.config.trainer
        self.total_training_steps: int = min(self.total_training_steps, trainer.total_epochs * self.steps_per_epoch)
        if trainer.save_freq <= 0:
            trainer.save_freq = self.total_training_steps

    def _save_checkpoint(self) -> None:
        # Megatron cannot load an optimiser that was saved before its first step.
        if self._skipped_every_update and self.config.actor_rollout_ref.actor.strategy == "megatron":
            logger.warning("Step %d is not saved, because no step has changed the weights yet.", self.global_steps)
            return
        folder = folders.step_folder(self._run_folder, self.global_steps)
        self._remove_old_checkpoints(make_room=True)
        try:
            self._write_checkpoint(folder)
        except Exception as error:
            if not folders.tells_of_a_full_disk(error):
                raise
            if folders.latest_step(self._run_folder) != self.global_steps:
                folders.remove_checkpoint(folder)
            raise RuntimeError(
                f"{folder} could not be written, because the disk or the quota is full. Without it, "
                f"{shutil.disk_usage(self._run_folder).free / 1e9:.1f} GB are free. Make room, or lower "
                "trainer.max_actor_ckpt_to_keep."
            ) from error
        self._saved_steps += (self.global_steps,)
        self._remove_old_checkpoints()

    def _write_checkpoint(self, folder: Path) -> None:
        trainer = self.config.trainer
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STATE_FILE).write_text(json.dumps({"version": STATE_VERSION, **self._state_to_save()}))
        # Told to keep one, verl deletes the last whole checkpoint before the new one is whole.
        saves_now = not self.config.actor_rollout_ref.actor.checkpoint.async_save
        roles = [role for role in folders.ROLES if saves_now and trainer[f"max_{role}_ckpt_to_keep"] == 1]
        for role in roles:
            trainer[f"max_{role}_ckpt_to_keep"] = 2
        super()._save_checkpoint()
        for role in roles:
            trainer[f"max_{role}_ckpt_to_keep"] = 1

    def _remove_old_checkpoints(self, make_room: bool = False) -> None:
        """verl counts only the checkpoints that it has saved since the launch."""
        # Only a resume shows that the folder's earlier checkpoints are this run's.
        steps = range(self.global_steps + (not make_room)) if self._resumed_in_place else self._saved_steps
        for role in folders.ROLES:
            if (keep := self.config.trainer[f"max_{role}_ckpt_to_keep"] or 0) > 0:
                folders.remove_old(self._run_folder, role, max(1, keep - make_room), steps)

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
        if trainer.resume_mode == "auto":
            mend_marker(self._run_folder)
        super()._load_checkpoint()
        if not self.global_steps:
            return
        own = folders.step_folder(self._run_folder, self.global_steps)
        folder = Path(trainer.resume_from_path).absolute() if trainer.resume_mode == "resume_path" else own
        if (folder / STATE_FILE).exists():
            self._load_state(folder)
        self._resumed_in_place = folder.resolve() == own.resolve() and not trainer.val_only
        self._remove_old_checkpoints()

    def _load_state(self, folder: Path) -> None:
        self._loaded_state = state = json.loads((folder / STATE_FILE).read_text())
        if state["version"] > STATE_VERSION:
            raise UsageError(f"{folder} was saved by a newer verl-brorl. Upgrade the package to resume from it.")

    def _reissue_inflight_prompts(self, partition_id: str = TRAIN) -> int:
        """Groups that stock verl left in an async checkpoint lack our tags, so they are generated again."""
        if self.trainer_mode != "sync":
            tags = tq.kv_list(partition_id).get(partition_id, {})
            uid_of = {key: parse_key(key)[0] for key, tag in tags.items() if not tag.get("is_prompt")}
            if uids := list({uid for key, uid in uid_of.items() if "loss_tokens" not in tags[key]} & tags.keys()):
                tq.kv_batch_put(uids, partition_id, tags=[{"status": "pending"}] * len(uids))
            # verl saves the step's own rows too, though their groups are gone and nothing will ever clear them.
            if orphans := [key for key, uid in uid_of.items() if uid not in tags]:
                tq.kv_clear(orphans, partition_id)
        return super()._reissue_inflight_prompts(partition_id)
