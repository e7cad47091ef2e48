"""The driver's stages of one update, none of which pads or holds the whole batch.

verl calls them in this order: balance, old log-probabilities, reference log-probabilities, advantages, update. They
pass verl's handle along, and keep the rows' own figures in `_sampled` and `_trained`.
"""

import math
from typing import Any

import numpy as np
import torch
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from verl_brorl.config import Settings, stock_path_cause
from verl_brorl.rows import TRAIN
from verl_brorl.training import correction, inference, loss, minibatches, store
from verl_brorl.training.advantages import assign_advantages, assign_share_weights
from verl_brorl.training.model_worker import MINI_BATCH_ROWS
from verl_brorl.training.step_metrics import data_metrics
from verl_brorl.training.store import TrainRow
from verl_brorl.virtual_pipeline import micro_batch_group

_LOSS_INPUTS = (
    *("old_log_probs", "ref_log_prob", "advantages", "rollout_is_weights", "teacher_ids", "teacher_logprobs"),
    *(loss.IS_EXPERT, loss.HAS_TEACHER, loss.ROW_WEIGHT, loss.TOKEN_DENOMINATOR),
)


class BoundedStages(PPOTrainer):
    settings: Settings
    _step_rows: list[TrainRow]  # all rows of the step, over its updates
    _sampled: list[TrainRow]  # of this update, without padding
    _trained: list[TrainRow]  # those that reach the model, with padding
    _mini_batch_rows: int

    @property
    def _is_bounded(self) -> bool:
        return stock_path_cause(self.config) is None

    def _step_once(self, metrics: dict[str, Any], timing_raw: dict[str, float], sample_batch_size: int) -> KVBatchMeta:
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        if self.local_trigger_step == 0:
            self._step_rows = []
        self._step_rows += self._sampled
        if not self._is_bounded:
            return batch
        # verl clears what this returns, so the dropped rows must be in it.
        rows = self._sampled + [row for row in self._trained if row.is_padding]
        return KVBatchMeta([row.key for row in rows], [{"is_padding": row.is_padding} for row in rows], TRAIN)

    def _ranks(self, role: str) -> int:
        """The data-parallel size of the actor or the reference."""
        if role == "ref" and (self.ref_in_actor or not self.use_reference_policy):
            role = "actor"
        return max((self.ref_policy_wg if role == "ref" else self.actor_rollout_wg)._query_dispatch_info(role)) + 1

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> KVBatchMeta:
        if not self._is_bounded:
            batch = super()._balance_batch(batch, metrics, **kwargs)
            self._trained = store.train_rows(batch)
            self._sampled = [row for row in self._trained if not row.is_padding]
            return batch
        self._sampled = minibatches.by_group(store.train_rows(batch))
        actor, ranks = self.config.actor_rollout_ref.actor, self._ranks("actor")
        micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu
        multiple = math.lcm(ranks * micro_batch, self._ranks("ref")) * micro_batch_group(self.config)
        parts = self._mini_batches(multiple)
        trained = [row for part in parts for row in part]
        metrics["brorl/trained/row_share"] = len(trained) / len(self._sampled)
        metrics["brorl/trained/token_share"] = _tokens(trained) / max(1, _tokens(self._sampled))
        self._mini_batch_rows = minibatches.round_up(max(map(len, parts)), multiple)
        padding = self._padding_rows(len(parts) * self._mini_batch_rows - len(trained))
        for part in parts:
            part += [padding.pop() for _ in range(self._mini_batch_rows - len(part))]
        rows, partitions = [row for part in parts for row in part], minibatches.rank_partitions(parts, ranks)
        metrics |= log_seqlen_unbalance([row.seq_len for row in rows], partitions, prefix="global_seqlen")
        self._trained = [rows[index] for partition in partitions for index in partition]
        return store.meta(self._trained)

    def _mini_batches(self, multiple: int) -> list[list[TrainRow]]:
        actor, n = self.config.actor_rollout_ref.actor, self.config.actor_rollout_ref.rollout.n
        fraction, expert = self.settings.train_fraction, self.settings.expert
        if expert.share is not None:
            assign_share_weights(self._sampled, expert.share)
        planned = self.config.data.train_batch_size // self.parameter_sync_step * n
        parts = minibatches.cut(self._sampled, planned, actor.ppo_mini_batch_size * n)
        if fraction < 1:
            assign_advantages(self._sampled, self.config.algorithm, expert)
            rng = np.random.default_rng([actor.data_loader_seed, self.global_steps, self.local_trigger_step])
            parts = minibatches.subsample(self._sampled, fraction, len(parts), multiple, rng)
        minibatches.assign_denominators(parts, self._sampled, evenly=fraction < 1 or actor.shuffle)
        return parts

    def _padding_rows(self, count: int) -> list[TrainRow]:
        if not count:
            return []
        template = KVBatchMeta([self._sampled[0].key], [self._sampled[0].tag()], TRAIN)
        return store.train_rows(upsample_batch_to_divisible_size(template, count + 1, self.tokenizer.eos_token_id))[1:]

    def _run_model(self, call: Any, role: str, node: Any, **options: Any) -> None:
        micro_batch = None if node.log_prob_use_dynamic_bsz else node.log_prob_micro_batch_size_per_gpu
        group = micro_batch_group(self.config)
        options["temperature"] = self.config.actor_rollout_ref.rollout.temperature
        inference.run_model(call, self._trained, self._ranks(role), micro_batch, group, **options)

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        if self._correction().get("bypass_mode"):
            for chunk in store.chunks(self._trained):
                store.write(chunk, old_log_probs=store.read(chunk, "rollout_log_probs")["rollout_log_probs"])
            return batch
        node = self.config.actor_rollout_ref
        self._run_model(self.actor_rollout_wg.compute_log_prob, "actor", node.rollout, calculate_entropy=True)
        metrics |= inference.keep_old_log_probs(self._trained, self._sampled, node.actor)
        return batch

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        node = self.config.actor_rollout_ref
        if self.ref_in_actor:
            call = self.actor_rollout_wg.compute_log_prob
            self._run_model(call, "actor", node.rollout, calculate_entropy=False, no_lora_adapter=True)
        else:
            self._run_model(self.ref_policy_wg.compute_ref_log_prob, "ref", node.ref, calculate_entropy=False)
        inference.keep_reference_log_probs(self._trained)
        return batch

    def _correction(self) -> Any:
        return self.config.algorithm.get("rollout_correction") or {}

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        if not self._is_bounded:
            return super()._compute_advantage(batch, metrics)
        algorithm = self.config.algorithm
        if algorithm.use_kl_in_reward:
            metrics |= correction.penalise_kl(self._trained, self.kl_ctrl_in_reward, algorithm.kl_penalty)
        if self._correction() and not self._correction().get("bypass_mode"):
            metrics |= correction.correct_rollouts(self._trained, self._correction())
        if self.settings.train_fraction == 1:  # otherwise they chose the rows
            assign_advantages(self._sampled, algorithm, self.settings.expert)
        for chunk in store.chunks(self._trained):
            store.write(chunk, advantages=_token_advantages(chunk), **self._row_fields(chunk))
        return batch

    def _row_fields(self, rows: list[TrainRow]) -> dict[str, torch.Tensor]:
        columns: dict[str, list[Any]] = {}
        if self.settings.expert.key:
            columns[loss.IS_EXPERT] = [row.is_expert for row in rows]
            columns[loss.HAS_TEACHER] = [row.has_teacher for row in rows]
        if self.settings.weighs_rows:
            columns[loss.ROW_WEIGHT] = [row.weight for row in rows]
            columns[loss.TOKEN_DENOMINATOR] = [row.token_denominator for row in rows]
        return {name: torch.tensor(values) for name, values in columns.items()}

    def _update_actor(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        if not self._is_bounded:
            return super()._update_actor(batch, metrics)
        teacher = ["rollout_log_probs"] if self.settings.expert.log_probs_key else []
        batch.fields = [*inference.MODEL_INPUTS, *_LOSS_INPUTS, *teacher]
        batch.extra_info[MINI_BATCH_ROWS] = self._mini_batch_rows
        super()._update_actor(batch, metrics)
        loss.expert_metrics(metrics)
        return batch

    def _compute_metrics(
        self, batch: KVBatchMeta, metrics: dict[str, Any], timing_raw: dict[str, float], global_steps: int, epoch: int
    ) -> None:
        if not self._is_bounded:
            super()._compute_metrics(batch, metrics, timing_raw, global_steps, epoch)
            return
        metrics |= {"training/global_step": global_steps, "training/epoch": epoch}
        metrics |= data_metrics(self._step_rows, timing_raw, self._get_n_gpus_for_throughput(), global_steps)


def _tokens(rows: list[TrainRow]) -> int:
    return sum(row.loss_tokens for row in rows)


def _token_advantages(rows: list[TrainRow]) -> list[torch.Tensor]:
    """As in verl, 0 outside the response mask; but an expert's tokens, all outside it, keep theirs."""
    advantages = {row.key: torch.full((row.response_len,), row.advantage) for row in rows}
    if masked := [row for row in rows if row.is_rollout and row.policy_tokens < row.response_len]:
        for row, mask in zip(masked, store.read(masked, "response_mask")["response_mask"], strict=True):
            advantages[row.key] *= mask
    return list(advantages.values())
