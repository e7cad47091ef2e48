"""Resets of the reference to the actor's weights, and its place in a checkpoint."""

import logging
from pathlib import Path
from typing import Any

from verl.trainer.ppo.utils import Role

from verl_brorl.errors import UsageError
from verl_brorl.training.checkpoint_folders import STATE_FILE
from verl_brorl.training.checkpoints import Checkpoints

logger = logging.getLogger(__name__)

# Inside the actor's folder, so that it goes when max_actor_ckpt_to_keep removes that.
REFERENCE_FOLDER = "actor/reference"


class ReferenceResets(Checkpoints):
    _reference_step = 0  # the step whose weights the reference has; 0 for the model that the run started from

    def _compute_ref_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # Here rather than between steps, because now the rollout servers have given up their GPU memory.
        if every := self.settings.reference_reset_every:
            finished = self.global_steps - 1
            if finished % every == 0 and finished > self._reference_step:
                self.actor_rollout_wg.reset_reference()
                self._reference_step = finished
                logger.info("The reference now has the weights of step %d", finished)
            metrics["brorl/reference_step"] = self._reference_step
        return super()._compute_ref_log_prob(batch, metrics)

    def _state_to_save(self) -> dict[str, Any]:
        return super()._state_to_save() | {"reference_step": self._reference_step}

    def _write_checkpoint(self, folder: Path) -> None:
        if self._reference_step:
            self.actor_rollout_wg.save_reference(str(folder / REFERENCE_FOLDER))
        super()._write_checkpoint(folder)

    def _load_checkpoint(self) -> None:
        if self.settings.reference_reset_every:  # now, rather than days later at the first reset
            self.actor_rollout_wg.check_reference_matches()
        super()._load_checkpoint()

    def _load_state(self, folder: Path) -> None:
        super()._load_state(folder)
        if (step := self._loaded_state["reference_step"]) and self.use_reference_policy:
            if self.ref_in_actor or Role.ActorRolloutRef not in self.role_worker_mapping:
                raise UsageError(
                    f"{folder} holds a reference that was reset, which cannot be loaded under LoRA or "
                    f"actor_rollout_ref.hybrid_engine=false. Resume without those, or delete {STATE_FILE} there to go "
                    "on with actor_rollout_ref.model.path as the reference."
                )
            self.actor_rollout_wg.load_reference(str(folder / REFERENCE_FOLDER))
            self._reference_step = step
