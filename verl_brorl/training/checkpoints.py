"""What the plugin adds to verl's checkpoints, and the reference reset whose result it saves.

All of it is written before verl's own files, so verl's marker of the latest step vouches for it too.
"""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils.checkpoint.checkpoint_manager import get_checkpoint_tracker_filename

from verl_brorl.config import Settings
from verl_brorl.errors import UsageError
from verl_brorl.rows import TRAIN, Sampler

logger = logging.getLogger(__name__)

STATE_FILE, STATE_VERSION = "brorl.json", 1
# Inside the actor's folder, so that it goes when max_actor_ckpt_to_keep removes that.
REFERENCE_FOLDER = "actor/reference"


class Checkpoints(PPOTrainer):
    replay_buffer: Sampler
    settings: Settings
    _reference_step = 0  # the step whose weights the reference has; 0 for the model that the run started from
    _sampler_state: dict[str, float] | None = None
    _last_saved: Path | None = None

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

    def _step_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}").absolute()

    def _save_checkpoint(self) -> None:
        folder, trainer = self._step_folder(), self.config.trainer
        folder.mkdir(parents=True, exist_ok=True)
        if self._reference_step:
            self.actor_rollout_wg.save_reference(str(folder / REFERENCE_FOLDER))
        state = {"reference_step": self._reference_step, "sampler": self.replay_buffer.state_dict()}
        (folder / STATE_FILE).write_text(json.dumps({"version": STATE_VERSION, **state}))
        # Told to keep one, verl deletes the last whole checkpoint before the new one is whole.
        saves_now = not self.config.actor_rollout_ref.actor.checkpoint.async_save
        roles = [role for role in ("actor", "critic") if saves_now and trainer[f"max_{role}_ckpt_to_keep"] == 1]
        for role in roles:
            trainer[f"max_{role}_ckpt_to_keep"] = 2
        super()._save_checkpoint()
        for role in roles:
            trainer[f"max_{role}_ckpt_to_keep"] = 1
            if self._last_saved:
                shutil.rmtree(self._last_saved / role, ignore_errors=True)
        self._last_saved = folder

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
        if self.settings.reference_reset_every:  # now, rather than days later at the first reset
            self.actor_rollout_wg.check_reference_matches()
        if trainer.resume_mode == "auto":
            mend_marker(Path(trainer.default_local_dir))
        super()._load_checkpoint()
        folder = (
            Path(trainer.resume_from_path).absolute() if trainer.resume_mode == "resume_path" else self._step_folder()
        )
        if not self.global_steps or not (folder / STATE_FILE).exists():  # a fresh run, or a checkpoint of stock verl
            return
        state = json.loads((folder / STATE_FILE).read_text())
        if state["version"] > STATE_VERSION:
            raise UsageError(f"{folder} was saved by a newer verl-brorl. Upgrade the package to resume from it.")
        self._sampler_state = state["sampler"]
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


def mend_marker(run_folder: Path) -> None:
    """verl empties its marker before it writes the step, which it does last: the newest folder with data is whole."""
    marker = Path(get_checkpoint_tracker_filename(str(run_folder)))
    if marker.exists() and not marker.read_text().strip():
        newest = max(run_folder.glob("global_step_*/data.pt"), key=lambda file: file.stat().st_mtime_ns)
        marker.write_text(newest.parent.name.removeprefix("global_step_"))
