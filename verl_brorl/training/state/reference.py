"""Resets of the reference to the actor's weights, and its place in a checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)

# Inside the actor's folder, so that it goes when max_actor_ckpt_to_keep removes that.
REFERENCE_FOLDER = "actor/reference"


class Reference:
    def __init__(self, actor: Any, own_workers: Any, is_used: bool, reset_every: int | None) -> None:
        """Takes the actor's worker group, and the one that holds the reference's weights, which is None under LoRA."""
        self._actor, self._is_used, self._reset_every = actor, is_used, reset_every
        self._is_beside_actor = own_workers is actor
        self._step = 0  # whose weights it has; 0 for the model that the run started from

    def check_resettable(self) -> None:
        """Raises if resets are on and the actor's weights do not fit the reference, now rather than days later."""
        if self._reset_every:
            self._actor.check_reference_matches()

    def reset_if_due(self, step: int) -> dict[str, int]:
        """Copies the actor's weights into the reference every so many steps. Returns their step as a metric."""
        if not self._reset_every:
            return {}
        if (finished := step - 1) % self._reset_every == 0 and finished > self._step:
            self._actor.reset_reference()
            self._step = finished
            logger.info("The reference now has the weights of step %d", finished)
        return {"brorl/reference_step": self._step}

    def state(self) -> dict[str, int]:
        """Returns what a checkpoint keeps: the step whose weights the reference has."""
        return {"reference_step": self._step}

    def save(self, checkpoint: Path) -> None:
        """Saves the reference's weights in the checkpoint, if it has ever been reset."""
        if self._step:
            self._actor.save_reference(str(checkpoint / REFERENCE_FOLDER))

    def load(self, checkpoint: Path, saved: Mapping[str, Any]) -> None:
        """Loads the reference's weights from the checkpoint, if they had been reset and this run uses a reference."""
        if not (saved["reference_step"] and self._is_used):
            return
        if not self._is_beside_actor:
            raise UsageError(
                f"{checkpoint} holds a reference that was reset, which cannot be loaded under LoRA or "
                "actor_rollout_ref.hybrid_engine=false. Resume without those, or delete the files brorl* there to go "
                "on with actor_rollout_ref.model.path as the reference."
            )
        self._actor.load_reference(str(checkpoint / REFERENCE_FOLDER))
        self._step = saved["reference_step"]
