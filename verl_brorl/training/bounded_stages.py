"""The driver's stages of one update, none of which pads or holds the whole batch.

verl calls them in this order: balance, old log-probabilities, reference log-probabilities, advantages, update. It hands
each what the one before returned, which from the first on is an `Update`.
"""

import logging
import math
from typing import Any

import numpy as np
import torch
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size

from verl_brorl.rows import TRAIN
from verl_brorl.settings import Settings
from verl_brorl.training import correction, inference, loss, minibatches, store
from verl_brorl.training.model_worker import MINI_BATCH_ROWS
from verl_brorl.training.step_metrics import data_metrics
from verl_brorl.training.stock_stages import StockStages
from verl_brorl.training.store import TrainRow
from verl_brorl.training.transcripts import Transcript, transcripts
from verl_brorl.training.update import Update
from verl_brorl.virtual_pipeline import micro_batch_group

logger = logging.getLogger(__name__)

_LOSS_INPUTS = (
    *("old_log_probs", "ref_log_prob", "advantages", "rollout_is_weights", "teacher_ids", "teacher_logprobs"),
    *(loss.IS_EXPERT, loss.HAS_TEACHER, loss.ROW_WEIGHT, loss.TOKEN_DENOMINATOR),
)


class BoundedStages(StockStages):
    settings: Settings
    _skipped_every_update = True
    _step_rows: list[TrainRow]  # separate_async makes several updates a step
    _step_transcripts: list[Transcript]  # of those rows, if they are to be dumped

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> KVBatchMeta:
        self._step_rows, self._step_transcripts = [], []
        batch = super().step(metrics, timing_raw)
        if not any(row.weight for row in self._step_rows):
            logger.warning(
                "Step %d changed no weights, because each of its groups was all right or all wrong. If this goes on, "
                "use prompts nearer to the model's level, and check the reward with `verl-brorl check`.",
                self.global_steps,
            )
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

    def _compute_advantage(self, update: Update, metrics: dict[str, Any]) -> Update:
        algorithm = self.config.algorithm
        if algorithm.use_kl_in_reward:
            metrics |= correction.penalise_kl(update.trained, self.kl_ctrl_in_reward, algorithm.kl_penalty)
        if (options := algorithm.get("rollout_correction")) and not options.get("bypass_mode"):
            metrics |= correction.correct_rollouts(update.trained, options)
        update.assign_advantages()
        for chunk in store.chunks(update.trained):
            store.write(chunk, advantages=_token_advantages(chunk), **self._row_fields(chunk))
        return update

    def _row_fields(self, rows: list[TrainRow]) -> dict[str, torch.Tensor]:
        columns: dict[str, list[Any]] = {}
        if self.settings.expert.key:
            columns[loss.IS_EXPERT] = [row.is_expert for row in rows]
            columns[loss.HAS_TEACHER] = [row.has_teacher for row in rows]
        if self.settings.weighs_rows:
            columns[loss.ROW_WEIGHT] = [row.weight for row in rows]
            columns[loss.TOKEN_DENOMINATOR] = [row.token_denominator for row in rows]
        return {name: torch.tensor(values) for name, values in columns.items()}

    def _update_actor(self, update: Update, metrics: dict[str, Any]) -> Update:
        if not update.trained:
            self.actor_rollout_wg.advance_schedule()
            return update
        self._skipped_every_update = False
        teacher = ["rollout_log_probs"] if self.settings.expert.log_probs_key else []
        fields, size = [*inference.MODEL_INPUTS, *_LOSS_INPUTS, *teacher], len(update.mini_batches[0])
        super()._update_actor(store.meta(update.trained, fields, **{MINI_BATCH_ROWS: size}), metrics)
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


def _token_advantages(rows: list[TrainRow]) -> list[torch.Tensor]:
    """As in verl, 0 outside the response mask; but an expert's tokens, all outside it, keep theirs."""
    advantages = {row.key: torch.full((row.response_len,), row.advantage) for row in rows}
    if masked := [row for row in rows if row.is_rollout and row.policy_tokens < row.response_len]:
        for row, mask in zip(masked, store.read(masked, "response_mask")["response_mask"], strict=True):
            advantages[row.key] *= mask
    return list(advantages.values())
