"""What the plugin adds to verl's checkpoints, and the reference reset whose result it saves.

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
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.config import Settings
from verl_brorl.errors import UsageError
from verl_brorl.rows import TRAIN, Sampler
from verl_brorl.training import checkpoint_folders as folders
from verl_brorl.training.checkpoint_folders import STATE_FILE, mend_marker

logger = logging.getLogger(__name__)

STATE_VERSION = 1  # a new field does not raise it, since readers pass over those
# Inside the actor's folder, so that it goes when max_actor_ckpt_to_keep removes that.
REFERENCE_FOLDER = "actor/reference"


class Checkpoints(PPOTrainer):
    replay_buffer: Sampler
    settings: Settings
    _reference_step = 0  # the step whose weights the reference has; 0 for the model that the run started from
    _loaded_state: Mapping[str, Any] = MappingProxyType({})  # empty in a fresh run, and from a checkpoint of stock verl
    _resumed_in_place = False  # from a checkpoint in the run's own folder
    _saved_steps: tuple[int, ...] = ()

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        # Here rather than between steps, because now the rollout servers have given up their GPU memory.
        if every := self.settings.reference_reset_every:
            finished = self.global_steps - 1
            if finished % every == 0 and finished > self._reference_step:
                self.actor_rollout_wg.reset_reference()
                self._reference_step = finished
                logger.info("The reference now has the weights of step %d", finished)
            metrics["brorl/reference_step"] = self._reference_step
        return super()._compute_ref_log_prob(batch, metrics)

    @property
    def _run_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir)

    def _state_to_save(self) -> dict[str, Any]:
        return {"reference_step": self._reference_step, "sampler": self.replay_buffer.state_dict()}

    def _save_checkpoint(self) -> None:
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
                f"trainer.max_actor_ckpt_to_keep. {folders.how_to_resume(self._run_folder)}"
            ) from error
        self._saved_steps += (self.global_steps,)
        self._remove_old_checkpoints()

    def _write_checkpoint(self, folder: Path) -> None:
        trainer = self.config.trainer
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STATE_FILE).write_text(json.dumps({"version": STATE_VERSION, **self._state_to_save()}))
        if self._reference_step:
            self.actor_rollout_wg.save_reference(str(folder / REFERENCE_FOLDER))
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
        if self.settings.reference_reset_every:  # now, rather than days later at the first reset
            self.actor_rollout_wg.check_reference_matches()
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
        if state["reference_step"] and self.use_reference_policy:
            if self.ref_in_actor or Role.ActorRolloutRef not in self.role_worker_mapping:
                raise UsageError(
                    f"{folder} holds a reference that was reset, which cannot be loaded under LoRA or "
                    f"actor_rollout_ref.hybrid_engine=false. Resume without those, or delete {STATE_FILE} there to go "
                    "on with actor_rollout_ref.model.path as the reference."
                )
            self.actor_rollout_wg.load_reference(str(folder / REFERENCE_FOLDER))
            self._reference_step = state["reference_step"]

    def _reissue_inflight_prompts(self, partition_id: str = TRAIN) -> int:
        """Groups that stock verl left in an async checkpoint lack our tags, so they are generated again."""
        if self.trainer_mode != "sync":
            tags = tq.kv_list(partition_id).get(partition_id, {})
            foreign = {key.partition("_")[0] for key, tag in tags.items() if "_" in key and "loss_tokens" not in tag}
            if uids := list(foreign & tags.keys()):
                tq.kv_batch_put(uids, partition_id, tags=[{"status": "pending"}] * len(uids))
            # verl saves the step's own rows too, though their groups are gone and nothing will ever clear them.
            if orphans := [key for key in tags if key.partition("_")[0] not in tags]:
                tq.kv_clear(orphans, partition_id)
        return super()._reissue_inflight_prompts(partition_id)
