"""Stops a run whose steps have long had nothing to learn from, and says why."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from transfer_queue import KVBatchMeta

from verl_brorl.errors import UsageError
from verl_brorl.training.step_records import StepRecords

_NO_ADVANTAGE = 1e-9


class IdleSteps(StepRecords):
    _idle: tuple[Mapping[str, float], ...] = ()  # the metrics of the latest steps in a row that were idle
    _has_learnt = False  # since the launch

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> KVBatchMeta:
        batch = super().step(metrics, timing_raw)
        self._idle = (*self._idle, self._report.metrics) if self._was_idle(metrics) else ()
        self._has_learnt |= not self._idle
        if len(self._idle) < self.settings.max_idle_steps or self.global_steps >= self.total_training_steps:
            return batch
        if self._has_learnt:
            self._save_checkpoint()
        raise UsageError(
            f"The last {len(self._idle)} steps had nothing to learn from, so the run stops"
            f"{', with this step saved' * self._has_learnt}. {likely_cause(self._idle)} "
            f"To wait longer, raise brorl.max_idle_steps."
        )

    def _was_idle(self, metrics: Mapping[str, Any]) -> bool:
        """KL and an entropy bonus still move the weights, but not towards a reward. A teacher's loss needs none."""
        rows = getattr(self, "_step_rows", None)
        if rows is None or self.config.distillation.enabled:  # under verl's own stages, only the gradient is known
            return metrics.get("actor/grad_norm") == 0
        return not any(row.weight and abs(row.advantage) > _NO_ADVANTAGE for row in rows)


def likely_cause(steps: Sequence[Mapping[str, float]]) -> str:
    def mean(name: str) -> float:
        return fmean(step.get(f"brorl/{name}", 0) for step in steps)

    if (share := mean("rollout/unfinished_share")) > 0.5:
        return (
            f"{share:.0%} of the responses were cut off or never ended their thinking. Raise data.max_response_length."
        )
    if mean("groups/all_right") > mean("groups/all_wrong"):
        return f"{mean('groups/all_right'):.0%} of the groups were all right. Use harder prompts, or check the reward."
    return (
        f"{mean('groups/all_wrong'):.0%} of the groups were all wrong. Check with brorl.rehearse=true that the reward "
        "pays a right answer, or use easier prompts or experts."
    )
