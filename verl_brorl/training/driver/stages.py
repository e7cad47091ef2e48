"""The driver's stages of one update: balance, old log-probabilities, the reference's, advantages, and the update.

`MetadataStages` work on no token. `PaddedStages` are verl's own, for the settings that need the whole batch token by
token. Under both, the ranks run the two log-probability passes without the driver.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_brorl.config.derived import micro_batch_group
from verl_brorl.config.settings import Settings
from verl_brorl.files.transcripts import Example, pick, write_examples
from verl_brorl.methods import minibatches
from verl_brorl.rows import TRAIN, TrainRow
from verl_brorl.training import store
from verl_brorl.training.driver.group_placement import partition_groups
from verl_brorl.training.driver.padding import store_padding_rows
from verl_brorl.training.driver.step_log import Tally, data_metrics
from verl_brorl.training.driver.update import Update
from verl_brorl.training.ranks import loss, passes
from verl_brorl.training.ranks.inputs import UpdateWork
from verl_brorl.training.ranks.passes import OldPass, Pass, PassStats, ReferencePass
from verl_brorl.training.ranks.shared_prompts import SHARE_PROMPTS

logger = logging.getLogger(__name__)

_NO_ADVANTAGE = 1e-9

Metrics = dict[str, Any]
Timings = dict[str, float]


@dataclass(frozen=True)
class VerlsStages:
    """Methods of verl's trainer."""

    balance: Callable[..., KVBatchMeta]
    old_log_probs: Callable[..., KVBatchMeta]
    advantages: Callable[..., KVBatchMeta]
    update_actor: Callable[..., Any]
    step_metrics: Callable[..., None]
    dump_batch: Callable[..., None]
    dump_texts: Callable[..., None]
    count_gpus: Callable[[], int]


class LogProbPasses:
    def __init__(
        self, config: DictConfig, actor: Any, reference: Any, ranks_of: Callable[[Any, str], list[int]], tally: Tally
    ) -> None:
        """`reference` is None where there is none, and under LoRA, where it is the actor without its adapter."""
        self._config, self._reference, self._ranks_of = config, reference, ranks_of
        self.actor, self.tally = actor, tally
        self.correction = config.algorithm.get("rollout_correction") or {}
        self.skips_old_pass = bool(self.correction.get("bypass_mode"))
        self.old_field = "rollout_log_probs" if self.skips_old_pass else "old_log_probs"
        self._shares_prompts = config.brorl.share_prompts

    def layout(self, role: str) -> list[int]:
        """The data-parallel rank of each process of the actor, or of the reference."""
        is_apart = role == "ref" and self._reference is not None
        return self._ranks_of(self._reference, "ref") if is_apart else self._ranks_of(self.actor, "actor")

    def count_ranks(self, role: str) -> int:
        return max(self.layout(role)) + 1

    def count_tokens(self, name: str, rows: Sequence[TrainRow], workers: Any, epochs: int = 1) -> None:
        """Tallies a pass that has just run, less the tokens that sharing has spared its workers."""
        self.tally.add(name, rows, epochs)
        if self._shares_prompts and rows:
            self.tally.tokens[name] -= sum(workers.take_saved_tokens())

    def old(
        self, rows: Sequence[TrainRow], sampled: Sequence[TrainRow], metrics: Metrics, corrects: dict | None = None
    ) -> PassStats:
        """Stores the `old_log_probs` of `rows`. Entropy is estimated for all that were `sampled`."""
        actor, own = self._config.actor_rollout_ref.actor, [row for row in sampled if row.policy_tokens]
        aggregation = {
            "loss_agg_mode": actor.loss_agg_mode,
            "batch_num_tokens": sum(row.group_weight * row.policy_tokens for row in own) or 1,
            "global_batch_size": sum(row.group_weight for row in own) or 1,
            "loss_scale_factor": actor.loss_scale_factor or max(row.response_len for row in sampled),
        }
        options = {"calculate_entropy": True}
        stats = self._run(OldPass, rows, "actor", options, entropy_aggregation=aggregation, correction=corrects)
        self.count_tokens("old_log_probs", rows, self.actor)
        self.tally.entropy += stats.token_entropy
        if rows:
            metrics |= {"actor/entropy": stats.entropy} | stats.agreement.metrics()
        return stats

    def reference(self, rows: Sequence[TrainRow], kl_penalty: str | None = None) -> PassStats:
        """Stores their `ref_log_prob`."""
        role, options = ("actor", {"no_lora_adapter": True}) if self._reference is None else ("ref", {})
        options |= {"calculate_entropy": False}
        stats = self._run(ReferencePass, rows, role, options, kl_penalty=kl_penalty, old_field=self.old_field)
        self.count_tokens("reference", rows, self.actor if self._reference is None else self._reference)
        return stats

    def _run(self, kind: type[Pass], rows: Sequence[TrainRow], role: str, options: dict, **fields: Any) -> PassStats:
        stats, ranks, config = PassStats(), self.count_ranks(role), self._config.actor_rollout_ref
        if not rows:
            return stats
        node = config.ref if role == "ref" else config.rollout
        work = kind(
            self._in_order_of_ranks(rows, ranks),
            self.layout(role),
            options | {"temperature": config.rollout.temperature, SHARE_PROMPTS: self._shares_prompts},
            micro_batch_size=None if node.log_prob_use_dynamic_bsz else node.log_prob_micro_batch_size_per_gpu,
            group=micro_batch_group(self._config),
            **fields,
        )
        run = self._reference.run_reference_pass if role == "ref" else self.actor.run_actor_pass
        for of_rank in run(work):
            stats.add(of_rank)
        return stats

    def _in_order_of_ranks(self, rows: Sequence[TrainRow], ranks: int) -> list[TrainRow]:
        if self._shares_prompts:
            return [rows[index] for partition in partition_groups(rows, ranks) for index in partition]
        by_length = sorted(rows, key=lambda row: row.seq_len)
        return [row for rank in range(ranks) for row in by_length[rank::ranks]]


class MetadataStages:
    """From the first stage on, an `Update` takes the place of verl's batch."""

    def __init__(
        self,
        config: DictConfig,
        settings: Settings,
        passes: LogProbPasses,
        verls: VerlsStages,
        tokenizer: Any,
        kl_controller: Any,
    ) -> None:
        self._config, self._settings, self._passes, self._verls = config, settings, passes, verls
        self._tokenizer, self._kl_controller = tokenizer, kl_controller
        self.skipped_every_update = True  # since the launch
        self.mini_batches: Sequence[Sequence[TrainRow]] = ()  # of the latest update
        self._rows: list[TrainRow] = []  # of all the step's updates
        self._transcripts: list[store.Transcript] = []  # of those rows, if they are to be dumped
        self._examples: list[Example] = []  # of the latest update, for `report`

    def begin_step(self) -> None:
        self._rows, self._transcripts = [], []

    def balance(self, batch: KVBatchMeta, metrics: Metrics, seed: tuple[int, int]) -> Update:
        config, rows = self._config, store.train_rows(batch)
        actor, ranks = config.actor_rollout_ref.actor, self._passes.count_ranks("actor")
        micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu
        multiple = math.lcm(ranks * micro_batch, self._passes.count_ranks("ref")) * micro_batch_group(config)
        updates = config.trainer.v1.get(self._settings.mode, {}).get("parameter_sync_step", 1)
        prompts = config.data.train_batch_size // updates
        proportions = minibatches.prompts_per_mini_batch(prompts, actor.ppo_mini_batch_size, rows)
        update = Update(rows, config, self._settings)
        update.split(proportions, multiple, np.random.default_rng([actor.data_loader_seed, *seed]))
        metrics |= update.deal(
            ranks, multiple, lambda count: store_padding_rows(update.sampled, count, self._tokenizer.eos_token_id)
        )
        self._rows += update.sampled
        if config.trainer.rollout_data_dir:
            self._transcripts += store.transcripts(update.sampled, TRAIN, self._tokenizer)
        self._examples = self._read_examples(update.sampled)
        stored = {row.key for row in update.stored}
        store.clear([row for row in rows if row.key not in stored])
        return update

    def _read_examples(self, rows: Sequence[TrainRow]) -> list[Example]:
        own = (row for row in rows if row.is_rollout and row.is_final and not row.prefix_len)
        picked = pick(own, lambda row: (row.correct, row.uid))
        texts = zip(picked, store.transcripts(picked, TRAIN, self._tokenizer), strict=True)
        return [Example.of(row.correct, row.score, text.prompt, text.response) for row, text in texts]

    def old_log_probs(self, update: Update, metrics: Metrics) -> Update:
        if not self._passes.skips_old_pass:
            node = self._passes.correction
            options = {name: node.get(name) for name in passes.CHUNK_OPTIONS} if node else None
            update.stats.add(self._passes.old(update.trained, update.sampled, metrics, options))
        return update

    def reference_log_probs(self, update: Update) -> Update:
        kl_penalty = self._config.algorithm.kl_penalty if self._kl_controller else None
        update.stats.add(self._passes.reference(update.trained, kl_penalty))
        return update

    def advantages(self, update: Update, metrics: Metrics) -> Update:
        if self._kl_controller:
            metrics |= update.penalise_kl(self._kl_controller)
        metrics |= passes.pooled_metrics(update.stats.corrections, self._passes.correction)
        update.assign_advantages()
        return update

    def update_actor(self, update: Update, metrics: Metrics) -> Update:
        if not update.trained:
            self._passes.actor.advance_schedule()
            return update
        self.skipped_every_update = False
        work = UpdateWork(
            update.trained,
            self._passes.layout("actor"),
            {SHARE_PROMPTS: self._settings.share_prompts},
            mini_batch_rows=len(update.mini_batches[0]),
            old_field=self._passes.old_field,
            has_experts=self._settings.trains_on_experts,
            weighs_rows=self._settings.weighs_rows,
            weight_divisor=metrics.get(passes.NORM_FACTOR, 1.0),
        )
        self._verls.update_actor(work, metrics)
        epochs = self._config.actor_rollout_ref.actor.ppo_epochs
        self._passes.count_tokens("update", work.rows, self._passes.actor, epochs)
        self.mini_batches = update.mini_batches
        loss.expert_metrics(metrics)
        return update

    def rows_to_clear(self, update: Update) -> KVBatchMeta:
        """verl clears these from TransferQueue when the step ends. The others have left it already."""
        rows = update.stored
        return KVBatchMeta([row.key for row in rows], [{"is_padding": row.is_padding} for row in rows], TRAIN)

    def end_step(self, step: int, metrics: Metrics) -> bool:
        """Whether the step had something to learn from. KL and an entropy bonus do not count, but a teacher does."""
        if not any(row.weight for row in self._rows):
            logger.warning("Step %d changed no weights, because no group's rewards differed.", step)
        if self._config.distillation.enabled:
            return metrics.get("actor/grad_norm") != 0
        return any(row.weight and abs(row.advantage) > _NO_ADVANTAGE for row in self._rows)

    def step_metrics(self, batch: KVBatchMeta, metrics: Metrics, timings: Timings, step: int, epoch: int) -> None:
        metrics |= {"training/global_step": step, "training/epoch": epoch}
        metrics |= data_metrics(self._rows, timings, self._verls.count_gpus(), step)
        write_examples(Path(self._config.trainer.default_local_dir), self._examples)

    def dump(self, batch: KVBatchMeta, timings: Timings, folder: str) -> None:
        names = ("is_expert", "is_later", "prefix_len", "correct", "advantage", "weight")
        columns = {"uid": [row.key for row in self._rows]}
        columns |= {name: [getattr(row, name) for row in self._rows] for name in names}
        inputs, outputs, golds = zip(*self._transcripts, strict=True)
        self._verls.dump_texts(inputs, outputs, golds, [row.score for row in self._rows], columns, folder)


class PaddedStages:
    """verl's batch goes from stage to stage. Each method stands for its namesake above."""

    skipped_every_update, mini_batches = False, ()

    def __init__(self, config: DictConfig, passes: LogProbPasses, verls: VerlsStages) -> None:
        self._config, self._passes, self._verls = config, passes, verls
        self.advantages, self.step_metrics, self.dump = verls.advantages, verls.step_metrics, verls.dump_batch

    def begin_step(self) -> None:
        pass

    def balance(self, batch: KVBatchMeta, metrics: Metrics, seed: tuple[int, int]) -> KVBatchMeta:
        return self._verls.balance(batch, metrics)

    def old_log_probs(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        if self._passes.skips_old_pass:
            return self._verls.old_log_probs(batch, metrics)
        rows = store.train_rows(batch)
        self._passes.old(rows, [row for row in rows if not row.is_padding], metrics)
        return batch

    def reference_log_probs(self, batch: KVBatchMeta) -> KVBatchMeta:
        self._passes.reference(store.train_rows(batch))
        return batch

    def update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self._passes.tally.add_batch("update", batch, self._config.actor_rollout_ref.actor.ppo_epochs)
        return self._verls.update_actor(batch, metrics)

    def rows_to_clear(self, batch: KVBatchMeta) -> KVBatchMeta:
        return batch

    def end_step(self, step: int, metrics: Metrics) -> bool:
        return metrics.get("actor/grad_norm") != 0  # only the gradient is known
