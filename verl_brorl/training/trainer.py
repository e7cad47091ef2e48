"""The plugin's trainer, in the order in which verl calls it. Importing this module registers it for each mode.

Of the driver's code, only this file uses verl's private names. The objects that it calls know nothing of the trainer.
"""

import copy
import logging
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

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

from verl_brorl.config.derived import estimator_of, filter_metric, padded_stages_cause, scores_after_sampling
from verl_brorl.config.paths import agree_on_paths
from verl_brorl.config.preemption import stop_is_requested
from verl_brorl.config.prompt_sharing import require_sharable_model
from verl_brorl.config.refusals import check_data, check_settings
from verl_brorl.config.scoring import hand_over_settings
from verl_brorl.config.seeds import apply_seed
from verl_brorl.errors import Preempted, UsageError
from verl_brorl.methods.growth import Growth, Retry
from verl_brorl.rollout.servers.batching import register_vllm_replica
from verl_brorl.rows import TRAIN, GroupSampler, prompts_of
from verl_brorl.text.identity import ProblemIds
from verl_brorl.training.driver.long_prompts import report_dropped_prompts
from verl_brorl.training.driver.sharing_advice import SharingAdvice
from verl_brorl.training.driver.stages import LogProbPasses, MetadataStages, PaddedStages, VerlsStages
from verl_brorl.training.driver.step_log import IdleSteps, StepLog, Tally
from verl_brorl.training.driver.step_summary import StepSummary
from verl_brorl.training.driver.validation import Validation
from verl_brorl.training.ranks.loss import actor_loss
from verl_brorl.training.ranks.workers import CriticWorker, DetachedModelWorker, ModelWorker
from verl_brorl.training.registry import claim_expert_warning, register_estimators, warn_without_experts
from verl_brorl.training.state.checkpoints import Checkpoints, SaveClock, SealingCallback
from verl_brorl.training.state.record import RecordFiles
from verl_brorl.training.state.reference import Reference
from verl_brorl.training.state.resuming import Resumption, tidy_restored_rows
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

    # The launch

    def __init__(self, config: DictConfig) -> None:
        self.settings = check_settings(config)
        if self.settings.rehearse:
            raise UsageError("brorl.rehearse needs the recipe's Hydra callbacks, which this launch has left out.")
        register_estimators()
        hand_over_settings(config, self.settings)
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
        elif estimator_of(config).explores:
            warn_without_experts()
        if cause := padded_stages_cause(config):
            logger.warning("%s uses verl's own stages, which pad the whole batch in the driver's memory.", cause)
        if filter_metric(config) and config.algorithm.filter_groups.get("max_inflight_gen_batches", 1) != 1:
            logger.warning("brorl.rollout.max_in_flight replaces algorithm.filter_groups.max_inflight_gen_batches.")

    def init(self) -> None:
        with self.liveness.while_starting():
            super().init()

    def how_to_resume(self) -> str:
        """The last sentence of a message that ends the run."""
        return self.checkpoints.how_to_resume()

    def _setup(self) -> None:
        self.checkpoints.claim_folder(unshared_nodes=agree_on_paths(self.config))
        if self.config.actor_rollout_ref.rollout.name == "vllm":
            register_vllm_replica()
        # The manager starts reward actors of its own, and needs one of verl's only to learn where a reward model is.
        reward, workers = self.config.reward, self.config.reward.num_workers
        if not scores_after_sampling(self.config):
            reward.num_workers = int(reward.reward_model.enable)
        super()._setup()  # reads the data, starts the models and servers, and loads verl's part of a checkpoint
        reward.num_workers = workers
        self.connect_models()
        self._load_our_state()
        if self.settings.trains_on_experts or self.settings.weighs_rows:
            self.actor_rollout_wg.set_loss_fn(actor_loss(self.config, self.settings))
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
        if checkpoints.latest is not None and self.step_log.catch_up(self.global_steps, saved):
            self.config.trainer.val_before_train = True

    def _init_dataloader(self) -> None:
        require_sharable_model(self.config)
        if self.settings.skips:  # a prompt is drawn or passed over alone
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
        self.resumption.seed_order(self.train_dataloader)
        self.step_summary = StepSummary(self.total_training_steps)
        self.sharing_advice = SharingAdvice(self.config)
        change = self.resumption.change_of_data(self.checkpoints.start.saved)
        self.checkpoints.require_steps_left(self.total_training_steps, self.steps_per_epoch, change)

    def on_data_loaded(self) -> None:
        """For a subclass. No model has loaded yet."""

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        _choose_workers(self.role_worker_mapping, ModelWorker)

    def connect_models(self) -> None:
        """Builds the objects that talk to the model workers."""
        actor, has_reference = self.actor_rollout_wg, self.use_reference_policy
        own_reference = self.ref_policy_wg if has_reference and not self.ref_in_actor else None
        self.reference = Reference(actor, own_reference, has_reference, self.settings.reference_reset_every)
        passes = LogProbPasses(self.config, actor, own_reference, _data_parallel_ranks, self.tally)
        verls = VerlsStages(
            balance=super()._balance_batch,
            old_log_probs=super()._compute_old_log_prob,
            advantages=super()._compute_advantage,
            update_actor=super()._update_actor,
            step_metrics=super()._compute_metrics,
            dump_batch=super()._log_rollout_data,
            dump_texts=self._dump_generations,
            count_gpus=self._get_n_gpus_for_throughput,
        )
        self.stages: PaddedStages | MetadataStages = (
            PaddedStages(self.config, passes, verls)
            if padded_stages_cause(self.config)
            else MetadataStages(self.config, self.settings, passes, verls, self.tokenizer, self.kl_controller)
        )

    def _load_checkpoint(self) -> None:
        with self.checkpoints.loading():
            super()._load_checkpoint()

    def _load_our_state(self) -> None:
        self.reference.check_resettable()
        folder, saved = self.checkpoints.start.checkpoint, self.checkpoints.start.saved
        if folder is None:
            return
        self.reference.load(folder, saved)
        self.checkpoints.note_loaded()
        if not self.config.trainer.val_only:
            critic = self.critic_wg if self.use_critic else None
            self.resumption.apply_rates(
                saved, self.global_steps, self.parameter_sync_step, self.actor_rollout_wg, critic
            )
            self.resumption.restore_kl_coefficient(saved)
            has_new_data = bool(self.resumption.change_of_data(saved))
            self.record_files.load(folder, saved, has_new_data, self.resumption.has_new_seed(saved))
            self.train_dataloader_it = self.resumption.rest_of_the_pass(saved, self.train_dataloader)

    def fit(self, agent_loop_manager: Any) -> None:
        agent_loop_manager.tracker.memory = self.record_files.memory
        agent_loop_manager.tracker.validation_ids = ProblemIds.of_dataset(self.val_dataset)
        self.replay_buffer = sampler = agent_loop_manager.sampler(self.replay_buffer, self._abort_requests)
        if self.trainer_mode != "sync":
            tidy_restored_rows(TRAIN)
        self.growth: Growth = agent_loop_manager.tracker.growth
        saved = self.checkpoints.start.saved
        if checkpoint := self.checkpoints.start.checkpoint:
            keeps_waiting = bool(self.settings.grow.max_n) and not self.resumption.change_of_data(saved)
            self.growth.retries = load_retries(checkpoint, self.trainer_mode != "sync", keeps_waiting)
        if state := saved["sampler"]:
            sampler.load_state_dict(state)
        submit, name = agent_loop_manager.generate_sequences, self.record_files.name_validated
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
        self.checkpoint_manager.abort_replicas(reject_request=True)
        self.checkpoint_manager.resume_generation_replicas()

    # A step

    def step(self, metrics: Metrics, timing_raw: Timings) -> KVBatchMeta:
        self.step_summary.show()
        if stop_is_requested():
            raise Preempted
        self.step_log.begin_step()
        self.stages.begin_step()
        self._start_retries()
        batch = super().step(metrics, timing_raw)  # one update, or several in separate_async
        had_signal = self.stages.end_step(self.global_steps, metrics)
        self.step_log.report = report = self.replay_buffer.report_step()
        self.record_files.name(report.first_met)
        self._finish_step()
        is_last, every = self.global_steps >= self.total_training_steps, self.config.trainer.save_freq
        if self.idle_steps.runs_out(had_signal, report) and not is_last:
            if self.idle_steps.has_learnt:
                self._save_checkpoint()
            raise self.idle_steps.error(is_saved=self.checkpoints.latest == self.global_steps)
        verl_saves = every > 0 and (is_last or self.global_steps % every == 0)
        if not verl_saves and (is_last or self.save_clock.is_due() or stop_is_requested()):
            with marked_timer("save_checkpoint", timing_raw):
                self._save_checkpoint(is_temporary=not is_last)
        return batch

    def _start_retries(self) -> None:
        """Submits the prompts that come back under growth, as verl submits new ones, in every mode."""
        # A prompt from before a resume may have other columns than the rest.
        for _, prompts in groupby(self.growth.start_retries(), key=frozenset):
            batch = tensordict_utils.get_tensordict(collate_fn(list(prompts)))
            tensordict_utils.assign_non_tensor_data(batch, "global_steps", self.global_steps)
            self._submit_batch_to_rollout(batch)

    def _fetch_one_gen_batch(self) -> TensorDict:
        """Every mode takes its new prompts from here, and so does dynamic sampling."""
        batch = super()._fetch_one_gen_batch()
        while self.settings.skips and not self.record_files.memory.draws(next(prompts_of(batch))):
            batch = super()._fetch_one_gen_batch()
        return batch

    def _step_once(self, metrics: Metrics, timing_raw: Timings, sample_batch_size: int) -> KVBatchMeta:
        """verl takes groups from the sampler, and calls the stages below, each with what the one before returned."""
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        self.liveness.allow_passes(tokens_a_gpu=0)
        return self.stages.rows_to_clear(batch)

    def _balance_batch(self, batch: KVBatchMeta, metrics: Metrics) -> Any:
        self.liveness.allow_passes(sum(tag["seq_len"] for tag in batch.tags) / self.actor_rollout_wg.world_size)
        return self.stages.balance(batch, metrics, seed=(self.global_steps, self.local_trigger_step))

    def _compute_old_log_prob(self, batch: Any, metrics: Metrics) -> Any:
        return self.stages.old_log_probs(batch, metrics)

    def _compute_ref_log_prob(self, batch: Any, metrics: Metrics) -> Any:
        # Here rather than between steps, because now the rollout servers have given up their GPU memory.
        metrics |= self.reference.reset_if_due(self.global_steps)
        return self.stages.reference_log_probs(batch)

    def _compute_values(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self.tally.add_batch("values", batch)
        return super()._compute_values(batch, metrics)

    def _compute_advantage(self, batch: Any, metrics: Metrics) -> Any:
        return self.stages.advantages(batch, metrics)

    def _update_critic(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
        self.tally.add_batch("critic_update", batch, self.config.critic.ppo_epochs)
        return super()._update_critic(batch, metrics)

    def _update_actor(self, batch: Any, metrics: Metrics) -> Any:
        return self.stages.update_actor(batch, metrics)

    # After a step

    def _finish_step(self) -> None:
        self.checkpoints.supersede_others()
        state = {"sampler": self.replay_buffer.state_dict()} | self.resumption.state() | self.reference.state()
        state |= self.record_files.state() | self.step_log.state(self.global_steps)
        state, loader_state = copy.deepcopy((state, self.train_dataloader.state_dict()))
        self._finished = _FinishedStep(self.global_steps, state, loader_state, dict(self.growth.retries))

    @property
    def _saves(self) -> bool:
        return self.config.trainer.save_freq > 0 or self.settings.save_every_min is not None

    def _save_checkpoint(self, is_temporary: bool = False) -> None:
        if not (self._saves and self._finished):
            return
        # Megatron cannot load an optimiser that was saved before its first step.
        if self.stages.skipped_every_update and self.config.actor_rollout_ref.actor.strategy == "megatron":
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
        if not (self._saves and (finished := self._finished) and finished.step != self.checkpoints.latest):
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
        if scores_after_sampling(self.config):
            return super()._validate()  # which ends in `_val_metrics_update` too
        samples = self.validation.sample(self.val_dataloader, self.global_steps)
        if samples.texts:
            self._maybe_log_val_generations(*samples.for_the_logger())
            if folder := self.config.trainer.validation_data_dir:
                self._dump_generations(*samples.for_the_dump(), folder)
        return self._val_metrics_update(*samples.for_the_metrics())

    def _val_metrics_update(
        self, data_sources: Any, sample_uids: Any, results: Any, sample_turns: Any, expected_acc_counts: Any = None
    ) -> dict[str, float]:
        of_turns = super()._val_metrics_update([], [], {}, sample_turns)
        ours = self.validation.measure(self.global_steps, data_sources, sample_uids, results, expected_acc_counts)
        return of_turns | ours

    def _compute_metrics(
        self, batch: KVBatchMeta, metrics: Metrics, timing_raw: Timings, global_steps: int, epoch: int
    ) -> None:
        self.stages.step_metrics(batch, metrics, timing_raw, global_steps, epoch)
        self.step_log.end_step(global_steps, metrics, timing_raw["step"])
        self.step_summary.note(global_steps, metrics, timing_raw)
        self.sharing_advice.consider(self.stages.mini_batches)

    def _log_rollout_data(self, batch: KVBatchMeta, timing_raw: Timings, rollout_data_dir: str) -> None:
        self.stages.dump(batch, timing_raw, rollout_data_dir)


def _choose_workers(classes: dict[Role, Any], policy_worker: type) -> None:
    classes |= {role: ray.remote(policy_worker) for role in classes.keys() & _POLICY_ROLES}
    if Role.Critic in classes:
        classes[Role.Critic] = ray.remote(CriticWorker)


def _data_parallel_ranks(workers: Any, role: str) -> list[int]:
    """Of each of the group's processes. verl collects no result from a group that has not noted them."""
    if role not in workers._dispatch_info:
        workers._dispatch_info[role] = workers._query_dispatch_info(role)
    return workers._dispatch_info[role]


# verl's class for a mode comes first, because that of separate_async wraps the old log-probabilities' stage.


@register_trainer(f"{TRAINER_PREFIX}sync")
class SyncTrainer(PPOTrainerSync, Trainer):
    def prepare_step(self) -> Metrics:
        """The sampler starts the groups, since it knows how many will be needed."""
        return {}


@register_trainer(f"{TRAINER_PREFIX}colocate_async")
class ColocateAsyncTrainer(PPOTrainerColocateAsync, Trainer):
    pass


@register_trainer(f"{TRAINER_PREFIX}separate_async")
class SeparateAsyncTrainer(PPOTrainerSeparateAsync, Trainer):
    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        _choose_workers(self.role_worker_mapping, DetachedModelWorker)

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
