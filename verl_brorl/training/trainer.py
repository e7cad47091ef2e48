"""The plugin's trainer, in the order in which verl calls it. Importing this module registers it for each mode.

Of the driver's code, only this file uses verl's private names. The objects that it calls know nothing of the trainer.
"""

import copy
import logging
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import ray
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import (
    PPOTrainer,
    PPOTrainerColocateAsync,
    PPOTrainerSeparateAsync,
    PPOTrainerSync,
    register_trainer,
)
from verl.trainer.ppo.v1.trainer_separate_async import HybridEngineMode
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import collate_fn
from verl.utils.debug import marked_timer

from verl_brorl.config.derived import (
    configured_estimator,
    filter_metric,
    micro_batch_group,
    padded_stages_cause,
    scores_after_sampling,
)
from verl_brorl.config.paths import resolve_paths_across_nodes
from verl_brorl.config.preemption import stop_is_requested
from verl_brorl.config.prompt_sharing import require_sharable_model
from verl_brorl.config.refusals import check_data, check_settings
from verl_brorl.config.scoring import copy_settings_to_verl
from verl_brorl.config.seeds import apply_seed
from verl_brorl.errors import Preempted, UsageError
from verl_brorl.files.transcripts import write_examples
from verl_brorl.methods import minibatches
from verl_brorl.methods.growth import Growth, Retry
from verl_brorl.rollout.servers.batching import register_vllm_replica
from verl_brorl.rows import TRAIN, GroupSampler, TrainRow, iter_prompts
from verl_brorl.text.identity import ProblemIds
from verl_brorl.training import store
from verl_brorl.training.driver.log_prob_passes import LogProbPasses
from verl_brorl.training.driver.long_prompts import report_dropped_prompts
from verl_brorl.training.driver.padding import store_padding_rows
from verl_brorl.training.driver.sharing_advice import SharingAdvice
from verl_brorl.training.driver.step_log import IdleSteps, StepLog, Tally, data_metrics
from verl_brorl.training.driver.step_rows import StepRows
from verl_brorl.training.driver.step_summary import StepSummary
from verl_brorl.training.driver.update import Update
from verl_brorl.training.driver.validation import Validation
from verl_brorl.training.ranks.inputs import UpdateWork
from verl_brorl.training.ranks.loss import average_expert_metrics, build_actor_loss
from verl_brorl.training.ranks.passes import CHUNK_OPTIONS, NORM_FACTOR, pool_correction_metrics
from verl_brorl.training.ranks.shared_prompts import SHARE_PROMPTS
from verl_brorl.training.ranks.workers import CriticWorker, DetachedModelWorker, ModelWorker
from verl_brorl.training.registry import claim_expert_warning, register_estimators, warn_without_experts
from verl_brorl.training.state.checkpoints import Checkpoints, SaveClock, SealingCallback
from verl_brorl.training.state.record import RecordFiles
from verl_brorl.training.state.reference import Reference
from verl_brorl.training.state.resuming import Resumption, clean_restored_rows
from verl_brorl.training.state.retries import load_retries, save_retries
from verl_brorl.training.state.watchdog import Liveness

logger = logging.getLogger(__name__)

TRAINER_PREFIX = "brorl_"
_POLICY_ROLES = {Role.Actor, Role.ActorRollout, Role.ActorRolloutRef, Role.RefPolicy}

Metrics = dict[str, Any]
Timings = dict[str, float]


class _FinishedStep(NamedTuple):
    """What a checkpoint of a step needs, beside the weights and the record, which sampling does not change."""

    step: int
    state: dict[str, Any]
    loader_state: dict[str, Any]
    retries: dict[str, Retry]


class Trainer(PPOTrainer):
    replay_buffer: GroupSampler
    checkpoint_callback: Any
    train_dataloader: Any
    _finished: _FinishedStep | None = None  # the latest of this launch
    _last_mini_batches: Sequence[Sequence[TrainRow]] = ()
    _has_updated = False  # since the launch

    # The launch

    def __init__(self, config: DictConfig) -> None:
        self.settings = check_settings(config)
        if self.settings.rehearse:
            raise UsageError("brorl.rehearse needs the recipe's Hydra callbacks, which this launch has left out.")
        register_estimators()
        copy_settings_to_verl(config, self.settings)
        apply_seed(config)
        config.trainer.val_before_train |= config.trainer.val_only  # or else verl would train
        config.trainer.v1.trainer_mode = self.settings.mode  # verl reads the mode from the trainer's name
        super().__init__(config)
        self.kl_controller = self.kl_ctrl_in_reward if config.algorithm.use_kl_in_reward else None
        self.checkpoints, self.tally = Checkpoints(config), Tally()
        self.checkpoint_callback = SealingCallback(self.checkpoint_callback)
        self.save_clock = SaveClock(self.settings.save_every_min)
        self.record_files = RecordFiles(config, self.settings)
        self.liveness = Liveness(self.settings.rollout.silence_timeout_s, self.how_to_resume)
        self.idle_steps = IdleSteps(self.settings.max_idle_steps)
        if self.settings.trains_on_experts:
            claim_expert_warning()
        elif configured_estimator(config).explores:
            warn_without_experts()
        cause = padded_stages_cause(config)
        self.uses_padded_stages = cause is not None
        if cause:
            logger.warning("%s uses verl's own stages, which pad the whole batch in the driver's memory.", cause)
        if filter_metric(config) and config.algorithm.filter_groups.get("max_inflight_gen_batches", 1) != 1:
            logger.warning("brorl.rollout.max_in_flight replaces algorithm.filter_groups.max_inflight_gen_batches.")

    def init(self) -> None:
        with self.liveness.while_starting():
            super().init()

    def how_to_resume(self) -> str:
        """Returns the sentence that tells the user how to resume, for a message that ends the run."""
        return self.checkpoints.how_to_resume()

    def _setup(self) -> None:
        """Claims the run's folder, has verl start the models, and sets up the plugin's state, loss and log."""
        self.checkpoints.claim_folder(unshared_nodes=resolve_paths_across_nodes(self.config))
        if self.config.actor_rollout_ref.rollout.name == "vllm":
            register_vllm_replica()
        # The manager starts reward actors of its own, and needs one of verl's only to learn where a reward model is.
        reward, workers = self.config.reward, self.config.reward.num_workers
        if not scores_after_sampling(self.config):
            reward.num_workers = int(reward.reward_model.enable)
        super()._setup()  # reads the data, starts the models and servers, and loads verl's part of a checkpoint
        reward.num_workers = workers
        self.connect_models()
        self._load_plugin_state()
        if self.settings.trains_on_experts or self.settings.weighs_rows:
            self.actor_rollout_wg.set_loss_fn(build_actor_loss(self.config, self.settings))
        checkpoints, saved = self.checkpoints, self.checkpoints.start.saved
        self.step_log = StepLog(
            self.config,
            self.global_steps,
            self.total_training_steps,
            self.tally,
            self.record_files.earlier_visits,
            parent=checkpoints.parent,
            launch=checkpoints.launch,
            resumed_launch=saved["launch"],
        )
        if checkpoints.latest is not None and self.step_log.backfill_step(self.global_steps, saved):
            self.config.trainer.val_before_train = True

    def _init_dataloader(self) -> None:
        """Has verl load the data, and refuses what cannot work with it before any model loads."""
        require_sharable_model(self.config)
        if self.settings.skips_prompts:  # a prompt is drawn or passed over alone
            OmegaConf.update(self.config, "data.gen_batch_size", 1, force_add=True)
        try:
            super()._init_dataloader()
        finally:  # verl fails on a data set that its filter has emptied
            datasets = {f"{name}_files": getattr(self, f"{name}_dataset", None) for name in ("train", "val")}
            report_dropped_prompts(self.config.data, datasets)
        check_data(self.config, self.settings, self.train_dataset, self.val_dataset)
        self.record_files.start(self.train_dataset, self.tokenizer)
        # verl saves and validates after its last step, if it knows which that is.
        trainer = self.config.trainer
        self.total_training_steps: int = min(self.total_training_steps, trainer.total_epochs * self.steps_per_epoch)
        self.on_data_loaded()
        self.resumption = Resumption(self.config, self.train_dataset, self.kl_controller)
        self.resumption.seed_data_order(self.train_dataloader)
        self.step_summary = StepSummary(self.total_training_steps)
        self.sharing_advice = SharingAdvice(self.config)
        change = self.resumption.describe_data_change(self.checkpoints.start.saved)
        self.checkpoints.require_steps_left(self.total_training_steps, self.steps_per_epoch, change)

    def on_data_loaded(self) -> None:
        """Lets a subclass act once the data has loaded, before any model has."""

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        _use_plugin_workers(self.role_worker_mapping, ModelWorker)

    def connect_models(self) -> None:
        """Builds the objects that talk to the model workers."""
        actor, has_reference = self.actor_rollout_wg, self.use_reference_policy
        own_reference = self.ref_policy_wg if has_reference and not self.ref_in_actor else None
        self.reference = Reference(actor, own_reference, has_reference, self.settings.reference_reset_every)
        self.passes = LogProbPasses(self.config, actor, own_reference, _data_parallel_ranks, self.tally)
        self.step_rows = StepRows(self.tokenizer, keeps_transcripts=bool(self.config.trainer.rollout_data_dir))

    def _load_checkpoint(self) -> None:
        with self.checkpoints.loading():
            super()._load_checkpoint()

    def _load_plugin_state(self) -> None:
        """Restores the reference, the rates, the record and the place in the data from the checkpoint, if any."""
        self.reference.check_resettable()
        folder, saved = self.checkpoints.start.checkpoint, self.checkpoints.start.saved
        if folder is None:
            return
        self.reference.load(folder, saved)
        self.checkpoints.record_loaded()
        if not self.config.trainer.val_only:
            critic = self.critic_wg if self.use_critic else None
            self.resumption.apply_learning_rates(
                saved, self.global_steps, self.parameter_sync_step, self.actor_rollout_wg, critic
            )
            self.resumption.restore_kl_coefficient(saved)
            has_new_data = bool(self.resumption.describe_data_change(saved))
            self.record_files.load(folder, saved, has_new_data, self.resumption.has_new_seed(saved))
            self.train_dataloader_it = self.resumption.resume_data_iterator(saved, self.train_dataloader)

    def fit(self, agent_loop_manager: Any) -> None:
        """Connects the rollout manager, runs verl's training loop under the watchdog, and saves on preemption."""
        agent_loop_manager.tracker.prompt_tracker = self.record_files.prompt_tracker
        agent_loop_manager.tracker.validation_ids = ProblemIds.from_dataset(self.val_dataset)
        self.replay_buffer = sampler = agent_loop_manager.sampler(self.replay_buffer, self._abort_requests)
        if self.trainer_mode != "sync":
            clean_restored_rows(TRAIN)
        self.growth: Growth = agent_loop_manager.tracker.growth
        saved = self.checkpoints.start.saved
        if checkpoint := self.checkpoints.start.checkpoint:
            keeps_waiting = bool(self.settings.grow.max_n) and not self.resumption.describe_data_change(saved)
            self.growth.retries = load_retries(checkpoint, self.trainer_mode != "sync", keeps_waiting)
        if state := saved["sampler"]:
            sampler.load_state_dict(state)
        submit, name = agent_loop_manager.generate_sequences, self.record_files.log_new_validation_prompts
        self.validation = Validation(self.config, sampler, submit, self.tokenizer, self.step_log.run_log, name)

        def position() -> tuple[int, Any]:  # verl adds to its timings whenever a stage ends
            return self.global_steps, (dict(getattr(self, "timing_raw", {})), agent_loop_manager.tracker.progress)

        def interrupt() -> None:
            # An async checkpoint holds the queue of groups, which is in order only between steps.
            if self.trainer_mode == "sync":
                agent_loop_manager.tracker.fail(Preempted())

        self.save_clock.restart()
        with self.liveness.while_training(self._rollout_server_managers(), self.actor_rollout_wg, position, interrupt):
            try:
                super().fit(agent_loop_manager)
            except Preempted:
                self._save_before_stopping()
                raise Preempted(self.how_to_resume() or "It has saved nothing.") from None
        self.step_summary.show()

    def _abort_requests(self) -> None:
        """Aborts every open request on the rollout servers, and lets them take new ones."""
        self.checkpoint_manager.abort_replicas(reject_request=True)
        self.checkpoint_manager.resume_generation_replicas()

    # A step

    def step(self, metrics: Metrics, timing_raw: Timings) -> KVBatchMeta:
        """Runs one training step, and then saves or stops if that is due."""
        self.step_summary.show()
        if stop_is_requested():
            raise Preempted
        self.step_log.begin_step()
        self.step_rows.clear()
        self._start_retries()
        batch = super().step(metrics, timing_raw)  # one update, or several in separate_async
        if not (self.uses_padded_stages or self.step_rows.any_row_is_trained):
            logger.warning("Step %d changed no weights, because no group's rewards differed.", self.global_steps)
        self.step_log.report = report = self.replay_buffer.report_step()
        self.record_files.log_new_prompts(report.new_prompts)
        self._snapshot_finished_step()
        is_last, every = self.global_steps >= self.total_training_steps, self.config.trainer.save_freq
        if self.idle_steps.count_and_check_limit(self._had_learning_signal(metrics), report) and not is_last:
            if self.idle_steps.has_learnt:
                self._save_checkpoint()
            raise self.idle_steps.build_error(is_saved=self.checkpoints.latest == self.global_steps)
        verl_saves = every > 0 and (is_last or self.global_steps % every == 0)
        if not verl_saves and (is_last or self.save_clock.is_due() or stop_is_requested()):
            with marked_timer("save_checkpoint", timing_raw):
                self._save_checkpoint(is_temporary=not is_last)
        return batch

    def _had_learning_signal(self, metrics: Metrics) -> bool:
        """Returns whether the step had an advantage or a teacher to learn from. KL and entropy do not count."""
        if self.uses_padded_stages or self.config.distillation.enabled:
            return metrics.get("actor/grad_norm") != 0  # only the gradient is known
        return self.step_rows.any_trained_row_has_advantage

    def _start_retries(self) -> None:
        """Submits the prompts that come back under growth, as verl submits new ones, in every mode."""
        # A prompt from before a resume may have other columns than the rest.
        for _, prompts in groupby(self.growth.start_retries(), key=frozenset):
            batch = tensordict_utils.get_tensordict(collate_fn(list(prompts)))
            tensordict_utils.assign_non_tensor_data(batch, "global_steps", self.global_steps)
            self._submit_batch_to_rollout(batch)

    def _fetch_one_gen_batch(self) -> TensorDict:
        """Returns the next prompts of the data that are not skipped, in every mode and under dynamic sampling."""
        batch = super()._fetch_one_gen_batch()
        while self.settings.skips_prompts and not self.record_files.prompt_tracker.should_sample(
            next(iter_prompts(batch))
        ):
            batch = super()._fetch_one_gen_batch()
        return batch

    # The stages of an update. verl calls each with what the one before returned. From the first on that is an `Update`,
    # which holds no token. Under the settings that need the whole batch token by token, it stays verl's padded batch.

    def _step_once(self, metrics: Metrics, timing_raw: Timings, sample_batch_size: int) -> KVBatchMeta:
        """Has verl sample groups and run the stages below, and returns the rows to clear from TransferQueue."""
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        self.liveness.extend_stall_timeout(tokens_per_gpu=0)
        if self.uses_padded_stages:
            return batch
        rows = batch.stored
        return KVBatchMeta([row.key for row in rows], [{"is_padding": row.is_padding} for row in rows], TRAIN)

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics) -> Any:
        """Picks the rows to train on, gives each its weight, mini-batch and rank, and frees the tokens of the rest."""
        self.liveness.extend_stall_timeout(sum(tag["seq_len"] for tag in batch.tags) / self.actor_rollout_wg.world_size)
        if self.uses_padded_stages:
            return super()._balance_batch(batch, metrics)
        actor, rows = self.config.actor_rollout_ref.actor, store.train_rows(batch)
        ranks, multiple = self.passes.data_parallel_size("actor"), self._mini_batch_multiple()
        updates = self.config.trainer.v1.get(self.settings.mode, {}).get("parameter_sync_step", 1)
        prompts = self.config.data.train_batch_size // updates
        proportions = minibatches.prompts_per_mini_batch(prompts, actor.ppo_mini_batch_size, rows)
        rng = np.random.default_rng([actor.data_loader_seed, self.global_steps, self.local_trigger_step])

        update = Update(rows, self.config, self.settings)
        update.split(proportions, multiple, rng)
        metrics |= update.pad_and_partition(
            ranks, multiple, lambda count: store_padding_rows(update.sampled, count, self.tokenizer.eos_token_id)
        )
        self.step_rows.add(update.sampled)
        stored = {row.key for row in update.stored}
        store.clear([row for row in rows if row.key not in stored])
        return update

    def _mini_batch_multiple(self) -> int:
        """Returns the number that must divide a mini-batch's rows, so that all ranks get whole micro-batches."""
        actor = self.config.actor_rollout_ref.actor
        micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu
        actor_ranks, reference_ranks = self.passes.data_parallel_size("actor"), self.passes.data_parallel_size("ref")
        return math.lcm(actor_ranks * micro_batch, reference_ranks) * micro_batch_group(self.config)

    def _compute_old_log_prob(self, batch: Any, metrics: Metrics) -> Any:
        """Has the ranks store the old log-probabilities and importance weights, unless the rollout's are used."""
        if self.uses_padded_stages:
            return self._compute_padded_old_log_prob(batch, metrics)
        if not self.passes.skips_old_pass:
            node = self.passes.correction
            correction = {name: node.get(name) for name in CHUNK_OPTIONS} if node else None
            batch.stats.add(self.passes.run_old_pass(batch.trained, batch.sampled, metrics, correction))
        return batch

    def _compute_padded_old_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        """Stores the old log-probabilities of verl's padded batch, whose importance weights verl adds later."""
        if self.passes.skips_old_pass:
            return super()._compute_old_log_prob(batch, metrics)
        rows = store.train_rows(batch)
        self.passes.run_old_pass(rows, [row for row in rows if not row.is_padding], metrics)
        return batch

    def _compute_ref_log_prob(self, batch: Any, metrics: Metrics) -> Any:
        """Resets the reference if that is due, and has the ranks store its log-probabilities."""
        # Here rather than between steps, because now the rollout servers have given up their GPU memory.
        metrics |= self.reference.reset_if_due(self.global_steps)
        if self.uses_padded_stages:
            self.passes.run_reference_pass(store.train_rows(batch))
        else:
            kl_penalty = self.config.algorithm.kl_penalty if self.kl_controller else None
            batch.stats.add(self.passes.run_reference_pass(batch.trained, kl_penalty))
        return batch

    def _compute_values(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self.tally.add_batch("values", batch)
        return super()._compute_values(batch, metrics)

    def _compute_advantage(self, batch: Any, metrics: Metrics) -> Any:
        """Takes any KL penalty off the rewards, and gives each row one advantage."""
        if self.uses_padded_stages:
            return super()._compute_advantage(batch, metrics)
        if self.kl_controller:
            metrics |= batch.penalise_kl(self.kl_controller)
        metrics |= pool_correction_metrics(batch.stats.corrections, self.passes.correction)
        batch.assign_advantages()
        return batch

    def _update_critic(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self.tally.add_batch("critic_update", batch, self.config.critic.ppo_epochs)
        return super()._update_critic(batch, metrics)

    def _update_actor(self, batch: Any, metrics: Metrics) -> Any:
        """Has the ranks train the actor on the picked rows. Without any, only the rate's schedule moves on."""
        epochs = self.config.actor_rollout_ref.actor.ppo_epochs
        if self.uses_padded_stages:
            self.tally.add_batch("update", batch, epochs)
            return super()._update_actor(batch, metrics)
        if not batch.trained:
            self.actor_rollout_wg.advance_schedule()
            return batch
        work = UpdateWork(
            batch.trained,
            self.passes.data_parallel_ranks("actor"),
            {SHARE_PROMPTS: self.settings.share_prompts},
            mini_batch_rows=len(batch.mini_batches[0]),
            old_field=self.passes.old_field,
            has_experts=self.settings.trains_on_experts,
            weighs_rows=self.settings.weighs_rows,
            weight_divisor=metrics.get(NORM_FACTOR, 1.0),
        )
        super()._update_actor(work, metrics)
        self.passes.count_tokens("update", work.rows, self.actor_rollout_wg, epochs)
        self._has_updated, self._last_mini_batches = True, batch.mini_batches
        average_expert_metrics(metrics)
        return batch

    # After a step

    def _snapshot_finished_step(self) -> None:
        """Copies the state that a checkpoint of this step needs, and moves aside checkpoints that it supersedes."""
        self.checkpoints.set_aside_superseded()
        state = {"sampler": self.replay_buffer.state_dict()} | self.resumption.state() | self.reference.state()
        state |= self.record_files.state() | self.step_log.state(self.global_steps)
        state, loader_state = copy.deepcopy((state, self.train_dataloader.state_dict()))
        self._finished = _FinishedStep(self.global_steps, state, loader_state, dict(self.growth.retries))

    @property
    def _saving_is_on(self) -> bool:
        return self.config.trainer.save_freq > 0 or self.settings.save_every_min is not None

    def _save_checkpoint(self, is_temporary: bool = False) -> None:
        """Saves the plugin's state and then verl's, unless saving is off."""
        if not (self._saving_is_on and self._finished):
            return
        # Megatron cannot load an optimiser that was saved before its first step.
        skipped_every_update = not (self._has_updated or self.uses_padded_stages)
        if skipped_every_update and self.config.actor_rollout_ref.actor.strategy == "megatron":
            logger.warning("Step %d is not saved, because no step has changed the weights yet.", self.global_steps)
            return
        with self.checkpoints.saving(self.global_steps, self._finished.state, is_temporary) as folder:
            self.record_files.save(folder)
            self.reference.save(folder)
            save_retries(folder, self._finished.retries)
            super()._save_checkpoint()
        self.save_clock.restart()

    def _save_before_stopping(self) -> None:
        """Saves the last finished step. Since then, the run has at most validated or begun to sample."""
        if not (self._saving_is_on and (finished := self._finished) and finished.step != self.checkpoints.latest):
            return
        self.release_gpus()
        self.global_steps = finished.step
        self.train_dataloader = SimpleNamespace(state_dict=lambda: finished.loader_state)
        self._save_checkpoint(is_temporary=True)

    def release_gpus(self) -> None:
        """Makes the rollout servers give up their memory, as they do before any other save."""
        self.checkpoint_manager.abort_replicas()
        self.checkpoint_manager.sleep_replicas()

    def _validate(self) -> dict[str, float]:
        """Samples the validation set through the rollout manager, and returns its metrics."""
        if scores_after_sampling(self.config):
            return super()._validate()  # which ends in `_val_metrics_update` too
        samples = self.validation.sample(self.val_dataloader, self.global_steps)
        if samples.texts:
            self._maybe_log_val_generations(*samples.logger_arguments())
            if folder := self.config.trainer.validation_data_dir:
                self._dump_generations(*samples.dump_arguments(), folder)
        return self._val_metrics_update(*samples.metrics_arguments())

    def _val_metrics_update(
        self, data_sources: Any, sample_uids: Any, results: Any, sample_turns: Any, expected_acc_counts: Any = None
    ) -> dict[str, float]:
        """Returns the validation metrics: verl's for the numbers of turns, and ours for the scores."""
        turn_metrics = super()._val_metrics_update([], [], {}, sample_turns)
        ours = self.validation.measure(self.global_steps, data_sources, sample_uids, results, expected_acc_counts)
        return turn_metrics | ours

    def _compute_metrics(
        self, batch: KVBatchMeta, metrics: Metrics, timing_raw: Timings, global_steps: int, epoch: int
    ) -> None:
        """Adds the step's metrics, and writes its line of the run log and its examples."""
        if self.uses_padded_stages:
            super()._compute_metrics(batch, metrics, timing_raw, global_steps, epoch)
        else:
            metrics |= {"training/global_step": global_steps, "training/epoch": epoch}
            metrics |= data_metrics(self.step_rows.rows, timing_raw, self._get_n_gpus_for_throughput(), global_steps)
            write_examples(Path(self.config.trainer.default_local_dir), self.step_rows.examples)
        self.step_log.end_step(global_steps, metrics, timing_raw["step"])
        self.step_summary.add_step(global_steps, metrics, timing_raw)
        self.sharing_advice.warn_if_worthwhile(self._last_mini_batches)

    def _log_rollout_data(self, batch: KVBatchMeta, timing_raw: Timings, rollout_data_dir: str) -> None:
        if self.uses_padded_stages:
            super()._log_rollout_data(batch, timing_raw, rollout_data_dir)
        else:
            self._dump_generations(*self.step_rows.dump_arguments(), rollout_data_dir)


def _use_plugin_workers(classes: dict[Role, Any], policy_worker: type) -> None:
    """Replaces verl's worker classes for the actor, the reference and the critic with ours."""
    classes |= {role: ray.remote(policy_worker) for role in classes.keys() & _POLICY_ROLES}
    if Role.Critic in classes:
        classes[Role.Critic] = ray.remote(CriticWorker)


def _data_parallel_ranks(workers: Any, role: str) -> list[int]:
    """Returns each worker's data-parallel rank, and caches it in the group, without which verl collects no result."""
    if role not in workers._dispatch_info:
        workers._dispatch_info[role] = workers._query_dispatch_info(role)
    return workers._dispatch_info[role]


# verl's class for a mode comes first, because that of separate_async wraps the old log-probabilities' stage.


@register_trainer(f"{TRAINER_PREFIX}sync")
class SyncTrainer(PPOTrainerSync, Trainer):
    def prepare_step(self) -> Metrics:
        """Submits no prompts, since the sampler knows how many groups will be needed, and starts them itself."""
        return {}


@register_trainer(f"{TRAINER_PREFIX}colocate_async")
class ColocateAsyncTrainer(PPOTrainerColocateAsync, Trainer):
    pass


@register_trainer(f"{TRAINER_PREFIX}separate_async")
class SeparateAsyncTrainer(PPOTrainerSeparateAsync, Trainer):
    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        _use_plugin_workers(self.role_worker_mapping, DetachedModelWorker)

    def release_gpus(self) -> None:
        if self.current_mode == HybridEngineMode.ROLLOUT:
            self.switch_to_trainer()

    def _setup(self) -> None:
        # With hybrid_engine=false, verl passes one info line an argument that logging rejects, unless the line is off.
        verls_logger = logging.getLogger(PPOTrainerSeparateAsync.__module__)
        level = verls_logger.level
        verls_logger.setLevel(max(level, logging.WARNING))
        super()._setup()
        verls_logger.setLevel(level)
