"""Each step's line in the run log. It follows the step's checkpoint, so the checkpoint holds a copy."""

import logging
import time
from pathlib import Path
from typing import Any

from transfer_queue import KVBatchMeta

from verl_brorl.errors import UsageError
from verl_brorl.rows import StepReport
from verl_brorl.run_log import RunLog, read_history
from verl_brorl.training.checkpoints import Checkpoints
from verl_brorl.training.tally import Tally

logger = logging.getLogger(__name__)


class StepRecords(Checkpoints):
    run_log: RunLog
    _report: StepReport
    _tally: Tally
    _step_started: float

    def _open_run_log(self) -> None:
        """Makes up for the step's line and the validation that a kill just after the checkpoint has cost."""
        val_only = self.config.trainer.val_only
        self.run_log = RunLog(self._run_folder, self.global_steps, parent=self._parent_run(), val_only=val_only)
        if not (self._resumed_in_place and "step_figures" in self._loaded_state):
            return
        try:
            history = read_history(self.run_log.path)
        except UsageError as error:
            logger.warning("The run goes on, but `verl-brorl report` will not read its log: %s", error)
            return
        if self.global_steps not in history.steps:
            self.run_log.record_step(self.global_steps, **self._loaded_state["step_figures"])
        if self._loaded_state["validation_due"] and self.global_steps not in history.validations:
            self.config.trainer.val_before_train = True

    def _parent_run(self) -> Path | None:
        trainer = self.config.trainer
        folder = Path(trainer.resume_from_path).resolve().parent if trainer.resume_mode == "resume_path" else None
        return None if folder == self._run_folder.resolve() else folder

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> KVBatchMeta:
        self._step_started = time.monotonic()
        batch = super().step(metrics, timing_raw)
        self._report = self.replay_buffer.report_step()
        return batch

    def _figures(self, seconds: float) -> dict[str, Any]:
        names = ("generated_tokens", "rollouts", "accuracy")
        metrics, kinds = self._report.metrics, ("all_wrong", "mixed", "all_right")
        shares = {kind: metrics[key] for kind in kinds if (key := f"brorl/groups/{kind}") in metrics}
        return {name: getattr(self._report, name) for name in names} | {
            "seconds": seconds,
            "cap": metrics.get("brorl/grow/cap"),
            "groups": shares or None,
            "trained_tokens": dict(self._tally.tokens),
            "token_entropy": self._tally.token_entropy,
        }

    def _state_to_save(self) -> dict[str, Any]:
        every, step = self.config.trainer.test_freq, self.global_steps
        return super()._state_to_save() | {
            "step_figures": self._figures(time.monotonic() - self._step_started),
            "validation_due": every > 0 and (step % every == 0 or step >= self.total_training_steps),
        }

    def _compute_metrics(
        self, batch: KVBatchMeta, metrics: dict[str, Any], timing_raw: dict[str, float], global_steps: int, epoch: int
    ) -> None:
        super()._compute_metrics(batch, metrics, timing_raw, global_steps, epoch)
        metrics |= self._report.metrics | self._tally.metrics()
        self.run_log.record_step(
            global_steps, entropy=metrics.get("actor/entropy"), **self._figures(timing_raw["step"])
        )
