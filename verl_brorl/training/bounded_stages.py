"""The driver's stages of one update, none of which reads a token.

verl calls them in this order: balance, old log-probabilities, reference log-probabilities, advantages, update. It hands
each what the one before returned, which from the first on is an `Update`.
"""

import logging
import math
from typing import Any

import numpy as np
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size

from verl_brorl.rows import TRAIN
from verl_brorl.settings import Settings
from verl_brorl.training import correction, loss, minibatches, store
from verl_brorl.training.model_inputs import UpdateWork
from verl_brorl.training.step_metrics import data_metrics
from verl_brorl.training.stock_stages import StockStages
from verl_brorl.training.store import TrainRow
from verl_brorl.training.transcripts import Transcript, transcripts
from verl_brorl.training.update import Update
from verl_brorl.virtual_pipeline import micro_batch_group

logger = logging.getLogger(__name__)


class BoundedStages(StockStages):
    settings: Settings
    _skipped_every_update = True
    _step_rows: list[TrainRow]  # separate_async makes several updates a step
    _step_transcripts: list[Transcript]  # of those rows, if they are to be dumped

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> KVBatchMeta:
        self._step_rows, self._step_transcripts = [], []
        batch = super().step(metrics, timing_raw)
        if not any(row.weight for row in self._step_rows):
            logger.warning("Step %d changed no weights, because no group's rewards differed.", self.global_steps)
        return batch

    def _step_once(self, metrics: dict[str, Any], timing_raw: dict[str, float], sample_batch_size: int) -> KVBatchMeta:
        """verl clears the rows that this returns from TransferQueue. The others have left it already."""
        rows = super()._step_once(metrics, timing_raw, sample_batch_size).stored
        return KVBatchMeta([row.key for row in rows], [{"is_padding": row.is_padding} for row in rows], TRAIN)

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> Update:
        actor, ranks, rows = self.config.actor_rollout_ref.actor, self._ranks("actor"), store.train_rows(batch)
        micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu
        multiple = math.lcm(ranks * micro_batch, self._ranks("ref")) * micro_batch_group(self.config)
        prompts = self.config.data.train_batch_size // self.parameter_sync_step
        proportions = minibatches.prompts_per_mini_batch(prompts, actor.ppo_mini_batch_size, rows)
        rng = np.random.default_rng([actor.data_loader_seed, self.global_steps, self.local_trigger_step])
        update = Update(rows, self.config, self.settings)
        update.cut(proportions, multiple, rng)
        metrics |= update.deal(ranks, multiple, lambda count: self._padding_rows(update.sampled[0], count))
        self._step_rows += update.sampled
        if self.config.trainer.rollout_data_dir:
            self._step_transcripts += transcripts(update.sampled, TRAIN, self.tokenizer)
        stored = {row.key for row in update.stored}
        store.clear([row for row in update.sampled if row.key not in stored])
        return update

    def _padding_rows(self, template: TrainRow, count: int) -> list[TrainRow]:
        if not count:
            return []
        one_row = KVBatchMeta([template.key], [template.tag()], TRAIN)
        return store.train_rows(upsample_batch_to_divisible_size(one_row, count + 1, self.tokenizer.eos_token_id))[1:]

    def _rows_of(self, update: Update) -> tuple[list[TrainRow], list[TrainRow]]:
        return update.trained, update.sampled

    def _compute_old_log_prob(self, update: Update, metrics: dict[str, Any]) -> Update:
        if not self._correction.get("bypass_mode"):
            options = {name: self._correction.get(name) for name in correction.CHUNK_OPTIONS}
            update.findings.add(self._old_pass(update, metrics, options if self._correction else None))
        return update

    def _compute_ref_log_prob(self, update: Update, metrics: dict[str, Any]) -> Update:
        algorithm = self.config.algorithm
        update.findings.add(self._reference_pass(update, algorithm.kl_penalty if algorithm.use_kl_in_reward else None))
        return update

    def _compute_advantage(self, update: Update, metrics: dict[str, Any]) -> Update:
        if self.config.algorithm.use_kl_in_reward:
            metrics |= update.penalise_kl(self.kl_ctrl_in_reward)
        metrics |= correction.pooled_metrics(update.findings.corrections, self._correction)
        update.assign_advantages()
        return update

    def _update_actor(self, update: Update, metrics: dict[str, Any]) -> Update:
        if not update.trained:
            self.actor_rollout_wg.advance_schedule()
            return update
        self._skipped_every_update = False
        work = UpdateWork(
            update.trained,
            mini_batch_rows=len(update.mini_batches[0]),
            old_field=self._old_field,
            has_experts=bool(self.settings.expert.key),
            weighs_rows=self.settings.weighs_rows,
            weight_divisor=metrics.get(correction.NORM_FACTOR, 1.0),
        )
        super()._update_actor(work, metrics)
        loss.expert_metrics(metrics)
        return update

    def _compute_metrics(
        self, batch: KVBatchMeta, metrics: dict[str, Any], timing_raw: dict[str, float], global_steps: int, epoch: int
    ) -> None:
        metrics |= {"training/global_step": global_steps, "training/epoch": epoch}
        metrics |= data_metrics(self._step_rows, timing_raw, self._get_n_gpus_for_throughput(), global_steps)

    def _log_rollout_data(self, batch: KVBatchMeta, timing_raw: dict[str, float], rollout_data_dir: str) -> None:
        rows = self._step_rows
        columns = {"uid": [row.key for row in rows]} | {
            name: [getattr(row, name) for row in rows] for name in ("is_expert", "correct", "advantage", "weight")
        }
        inputs, outputs, golds = zip(*self._step_transcripts, strict=True)
        self._dump_generations(inputs, outputs, golds, [row.score for row in rows], columns, rollout_data_dir)
