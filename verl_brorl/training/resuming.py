"""What may differ between a checkpoint and the run that resumes from it: N, the learning rate and the data."""

import functools
import logging
from dataclasses import asdict
from typing import Any

from verl_brorl.training.checkpoints import Checkpoints
from verl_brorl.training.data_position import DataOrder

logger = logging.getLogger(__name__)


class Resuming(Checkpoints):
    @functools.cached_property
    def _data_order(self) -> DataOrder:
        return DataOrder.of(self.train_dataset, self.config.data)

    def _state_to_save(self) -> dict[str, Any]:
        n = self.config.actor_rollout_ref.rollout.n
        state = super()._state_to_save() | {"n": n, "data_order": asdict(self._data_order)}
        if self._adapts_kl:
            state["kl"] = {"start": self.config.algorithm.kl_ctrl.kl_coef, "now": float(self.kl_ctrl_in_reward.value)}
        return state

    @property
    def _adapts_kl(self) -> bool:
        return self.config.algorithm.use_kl_in_reward and self.config.algorithm.kl_ctrl.type == "adaptive"

    def _load_checkpoint(self) -> None:
        super()._load_checkpoint()
        if self.global_steps and not self.config.trainer.val_only:
            self._apply_configured_rate()
            self._restore_kl_coefficient()
            self._check_place_in_data()
            self._warn_if_nothing_is_left()

    def _apply_configured_rate(self) -> None:
        updates = self.global_steps * self.parameter_sync_step
        old_rate, rate = self.actor_rollout_wg.restore_configured_optimizer(updates)[0]
        old_n, n = self._loaded_state.get("n"), self.config.actor_rollout_ref.rollout.n
        logger.log(
            logging.INFO if old_n in (n, None) and old_rate == rate else logging.WARNING,
            "Resuming after step %d. N was %s and is now %d. The learning rate was %s and is now %s.",
            *(self.global_steps, old_n or "not recorded", n, _shown(old_rate), _shown(rate)),
        )
        if self.use_critic:
            rates = self.critic_wg.restore_configured_optimizer(updates)[0]
            logger.info("The critic's learning rate was %s and is now %s.", *map(_shown, rates))

    def _restore_kl_coefficient(self) -> None:
        """A changed `kl_coef` applies, as a changed learning rate does."""
        saved = self._loaded_state.get("kl")
        if saved and self._adapts_kl and saved["start"] == self.config.algorithm.kl_ctrl.kl_coef:
            self.kl_ctrl_in_reward.value = saved["now"]

    def _check_place_in_data(self) -> None:
        saved = self._loaded_state.get("data_order")
        change = self._data_order.change_since(DataOrder(**saved)) if saved else None
        if not change:
            try:  # a checkpoint without a record of its data can only show that it had more
                self.train_dataloader_it = iter(self.train_dataloader)
            except StopIteration:
                change = f"it had more than the {len(self.train_dataset)} prompts that it has now"
        if change:
            logger.warning("The training data has changed since the checkpoint: %s. A new pass over it starts.", change)
            self.train_dataloader.next_iter_state = None

    def _warn_if_nothing_is_left(self) -> None:
        epochs, steps = self.config.trainer.total_epochs, self.config.trainer.total_training_steps
        if self.global_steps >= self.total_training_steps:
            logger.warning(
                "No step is left after step %d. To train on, raise trainer.total_training_steps (%s) or "
                "trainer.total_epochs (%d, of %d steps each), whichever ends the run.",
                *(self.global_steps, steps or "null", epochs, self.steps_per_epoch),
            )


def _shown(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate:.4g}"
