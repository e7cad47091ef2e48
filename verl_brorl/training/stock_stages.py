"""verl's own stages, except that the ranks run the two log-probability passes without the driver."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ray
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import PPOTrainer

from verl_brorl.training import store
from verl_brorl.training.critic_worker import CriticWorker
from verl_brorl.training.inference import Findings, OldPass, Pass, ReferencePass
from verl_brorl.training.store import TrainRow
from verl_brorl.training.tally import Tally
from verl_brorl.training.work import Work
from verl_brorl.virtual_pipeline import micro_batch_group


class StockStages(PPOTrainer):
    _skipped_every_update = False  # since the launch

    @cached_property
    def _tally(self) -> Tally:
        """Of this step."""
        return Tally()

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> KVBatchMeta:
        self._tally = Tally()
        return super().step(metrics, timing_raw)

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        if Role.Critic in self.role_worker_mapping:
            self.role_worker_mapping[Role.Critic] = ray.remote(CriticWorker)

    @property
    def _correction(self) -> Any:
        return self.config.algorithm.get("rollout_correction") or {}

    @property
    def _old_field(self) -> str:
        return "rollout_log_probs" if self._correction.get("bypass_mode") else "old_log_probs"

    def _rows_of(self, batch: Any) -> tuple[Sequence[TrainRow], Sequence[TrainRow]]:
        """The rows that reach the model, and the rows that the metrics should describe."""
        rows = store.train_rows(batch)
        return rows, [row for row in rows if not row.is_padding]

    def _ranks(self, role: str) -> int:
        """The data-parallel size of the actor or the reference."""
        if role == "ref" and (self.ref_in_actor or not self.use_reference_policy):
            role = "actor"
        return max((self.ref_policy_wg if role == "ref" else self.actor_rollout_wg)._query_dispatch_info(role)) + 1

    def _run_pass(
        self, kind: type[Pass], rows: Sequence[TrainRow], role: str, options: dict[str, Any], **fields: Any
    ) -> Findings:
        findings, ranks, config = Findings(), self._ranks(role), self.config.actor_rollout_ref
        if not rows:
            return findings
        node = config.ref if role == "ref" else config.rollout
        by_length = sorted(rows, key=lambda row: row.seq_len)
        work = kind(
            [row for rank in range(ranks) for row in by_length[rank::ranks]],
            options | {"temperature": config.rollout.temperature},
            micro_batch_size=None if node.log_prob_use_dynamic_bsz else node.log_prob_micro_batch_size_per_gpu,
            group=micro_batch_group(self.config),
            **fields,
        )
        run = self.ref_policy_wg.run_reference_pass if role == "ref" else self.actor_rollout_wg.run_actor_pass
        for of_rank in run(work):
            findings.add(of_rank)
        return findings

    def _old_pass(self, batch: Any, metrics: dict[str, Any], correction: dict[str, Any] | None = None) -> Findings:
        """Stores `old_log_probs`. Entropy is estimated for all sampled rows."""
        actor, (rows, sampled) = self.config.actor_rollout_ref.actor, self._rows_of(batch)
        own = [row for row in sampled if row.policy_tokens]
        aggregation = {
            "loss_agg_mode": actor.loss_agg_mode,
            "batch_num_tokens": sum(row.group_weight * row.policy_tokens for row in own) or 1,
            "global_batch_size": sum(row.group_weight for row in own) or 1,
            "loss_scale_factor": actor.loss_scale_factor or max(row.response_len for row in sampled),
        }
        options = {"calculate_entropy": True}
        findings = self._run_pass(
            OldPass, rows, "actor", options, entropy_aggregation=aggregation, correction=correction
        )
        self._tally.add("old_log_probs", rows)
        self._tally.entropy += findings.token_entropy
        if rows:
            metrics |= {"actor/entropy": findings.entropy} | findings.agreement.metrics()
        return findings

    def _reference_pass(self, batch: Any, kl_penalty: str | None = None) -> Findings:
        """Stores `ref_log_prob`."""
        role, options = ("actor", {"no_lora_adapter": True}) if self.ref_in_actor else ("ref", {})
        fields = {"kl_penalty": kl_penalty, "old_field": self._old_field}
        rows = self._rows_of(batch)[0]
        self._tally.add("reference", rows)
        return self._run_pass(ReferencePass, rows, role, options | {"calculate_entropy": False}, **fields)

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        if self._correction.get("bypass_mode"):
            return super()._compute_old_log_prob(batch, metrics)
        self._old_pass(batch, metrics)
        return batch

    def _compute_ref_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        self._reference_pass(batch)
        return batch

    def _compute_values(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        self._tally.add("values", store.train_rows(batch))
        return super()._compute_values(batch, metrics)

    def _update_critic(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        self._tally.add("critic_update", store.train_rows(batch), self.config.critic.ppo_epochs)
        return super()._update_critic(batch, metrics)

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        rows = batch.rows if isinstance(batch, Work) else store.train_rows(batch)
        self._tally.add("update", rows, self.config.actor_rollout_ref.actor.ppo_epochs)
        return super()._update_actor(batch, metrics)
