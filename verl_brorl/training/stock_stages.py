"""verl's own stages, except that the two log-probability passes take linear time and bounded memory."""

from collections.abc import Sequence
from typing import Any

from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.training import inference, store
from verl_brorl.training.store import TrainRow
from verl_brorl.virtual_pipeline import micro_batch_group


class StockStages(PPOTrainer):
    _skipped_every_update = False  # since the launch

    def _rows_of(self, batch: Any) -> tuple[Sequence[TrainRow], Sequence[TrainRow]]:
        """The rows that reach the model, and the rows that the metrics should describe."""
        rows = store.train_rows(batch)
        return rows, [row for row in rows if not row.is_padding]

    def _ranks(self, role: str) -> int:
        """The data-parallel size of the actor or the reference."""
        if role == "ref" and (self.ref_in_actor or not self.use_reference_policy):
            role = "actor"
        return max((self.ref_policy_wg if role == "ref" else self.actor_rollout_wg)._query_dispatch_info(role)) + 1

    def _run_model(self, call: Any, rows: Sequence[TrainRow], role: str, node: Any, **options: Any) -> None:
        micro_batch = None if node.log_prob_use_dynamic_bsz else node.log_prob_micro_batch_size_per_gpu
        options["temperature"] = self.config.actor_rollout_ref.rollout.temperature
        inference.run_model(call, rows, self._ranks(role), micro_batch, micro_batch_group(self.config), **options)

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        node, (rows, sampled) = self.config.actor_rollout_ref, self._rows_of(batch)
        if (self.config.algorithm.get("rollout_correction") or {}).get("bypass_mode"):
            for chunk in store.chunks(rows):
                store.write(chunk, old_log_probs=store.read(chunk, "rollout_log_probs")["rollout_log_probs"])
            return batch
        self._run_model(self.actor_rollout_wg.compute_log_prob, rows, "actor", node.rollout, calculate_entropy=True)
        metrics |= inference.keep_old_log_probs(rows, sampled, node.actor)
        return batch

    def _compute_ref_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        node, (rows, _) = self.config.actor_rollout_ref, self._rows_of(batch)
        if self.ref_in_actor:
            call = self.actor_rollout_wg.compute_log_prob
            self._run_model(call, rows, "actor", node.rollout, calculate_entropy=False, no_lora_adapter=True)
        else:
            self._run_model(self.ref_policy_wg.compute_ref_log_prob, rows, "ref", node.ref, calculate_entropy=False)
        inference.keep_reference_log_probs(rows)
        return batch
