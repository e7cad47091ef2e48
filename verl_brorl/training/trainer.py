"""The plugin's trainer: one mixin around each of verl's three. Importing this module registers them."""

import logging
from typing import Any, Self

import ray
from omegaconf import DictConfig
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import PPOTrainerColocateAsync, PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer
from verl.utils.config import omega_conf_to_dataclass

from verl_brorl.batch_serving import register_vllm_replica
from verl_brorl.config import (
    estimator_of,
    expert_loss_name,
    filter_metric,
    load_settings,
    scores_after_sampling,
    stock_path_cause,
)
from verl_brorl.dataset_columns import column_names, has_column, missing_column
from verl_brorl.errors import UsageError
from verl_brorl.methods import EXPERT_LOSSES
from verl_brorl.refusals import check_settings
from verl_brorl.training.bounded_stages import BoundedStages
from verl_brorl.training.cluster_paths import agree_on_paths
from verl_brorl.training.idle_steps import IdleSteps
from verl_brorl.training.loss import ActorLoss
from verl_brorl.training.model_worker import DetachedModelWorker, ModelWorker
from verl_brorl.training.reference import ReferenceResets
from verl_brorl.training.registry import claim_expert_warning, register_estimators, warn_without_experts
from verl_brorl.training.resuming import Resuming
from verl_brorl.training.scorable_rows import hand_over_settings, require_scorable_rows
from verl_brorl.training.stock_stages import StockStages
from verl_brorl.training.supervision import Supervision
from verl_brorl.training.validation import Validation

logger = logging.getLogger(__name__)

TRAINER_PREFIX = "brorl_"


class PluginTrainer(Supervision, ReferenceResets, Resuming, IdleSteps, Validation):
    worker_class: type = ModelWorker

    def __new__(cls, config: DictConfig) -> Self:
        """Adds the stages as the last base, because verl's class for separate_async wraps one of them."""
        load_settings(config)  # imports brorl.modules, which may add the estimator
        stages = StockStages if stock_path_cause(config) else BoundedStages
        return super().__new__(type(cls.__name__, (cls, stages), {}))

    def __init__(self, config: DictConfig) -> None:
        self.settings = check_settings(config)
        if self.settings.rehearse:
            raise UsageError("brorl.rehearse needs the recipe's Hydra callbacks, which this launch has left out.")
        register_estimators()
        hand_over_settings(config, self.settings)
        config.trainer.val_before_train |= config.trainer.val_only  # or else verl would train
        # verl reads the mode from the trainer's name.
        config.trainer.v1.trainer_mode = self.settings.mode
        super().__init__(config)
        if self.settings.expert.key:
            claim_expert_warning()
        elif estimator_of(config).explores:
            warn_without_experts()
        if cause := stock_path_cause(config):
            logger.warning("%s uses verl's own stages, which pad the whole batch in the driver's memory.", cause)
        if filter_metric(config) and config.algorithm.filter_groups.get("max_inflight_gen_batches", 1) != 1:
            logger.warning("brorl.rollout.max_in_flight replaces algorithm.filter_groups.max_inflight_gen_batches.")

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        if not self.steps_per_epoch:
            raise UsageError(
                f"data.train_batch_size={self.config.data.train_batch_size} is more than the {len(self.train_dataset)} "
                "prompts in data.train_files. Lower it."
            )
        require_scorable_rows(self.config, [self.train_dataset, self.val_dataset])
        example = self.train_dataset[0]
        for setting in ("key", "log_probs_key"):
            column = getattr(self.settings.expert, setting)
            if column and not has_column(example, column):
                raise UsageError(missing_column(setting, column, column_names(example)))

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        for role in self.role_worker_mapping.keys() & {
            Role.Actor,
            Role.ActorRollout,
            Role.ActorRolloutRef,
            Role.RefPolicy,
        }:
            self.role_worker_mapping[role] = ray.remote(self.worker_class)

    def _setup(self) -> None:
        agree_on_paths(self.config)
        if self.config.actor_rollout_ref.rollout.name == "vllm":
            register_vllm_replica()
        # The manager starts reward actors of its own, and needs one of verl's only to learn where a reward model is.
        reward, workers = self.config.reward, self.config.reward.num_workers
        if not scores_after_sampling(self.config):
            reward.num_workers = int(reward.reward_model.enable)
        super()._setup()
        reward.num_workers = workers
        if self.settings.expert.key or self.settings.weighs_rows:
            self.actor_rollout_wg.set_loss_fn(self._actor_loss())
        self._open_run_log()

    def _actor_loss(self) -> ActorLoss:
        expert_loss = EXPERT_LOSSES[expert_loss_name(self.config, self.settings)]
        explores = estimator_of(self.config).explores and expert_loss.reads_gamma
        actor = omega_conf_to_dataclass(self.config.actor_rollout_ref.actor)
        return ActorLoss(actor, self.settings.expert.gamma if explores else 0.0, expert_loss)

    def fit(self, agent_loop_manager: Any) -> None:
        self.replay_buffer = agent_loop_manager.sampler(self.replay_buffer, self._abort_requests)
        if self._loaded_state:
            self.replay_buffer.load_state_dict(self._loaded_state["sampler"])
        super().fit(agent_loop_manager)

    def _abort_requests(self) -> None:
        self.checkpoint_manager.abort_replicas(reject_request=True)
        self.checkpoint_manager.resume_generation_replicas()


@register_trainer(f"{TRAINER_PREFIX}sync")
class SyncTrainer(PluginTrainer, PPOTrainerSync):
    def prepare_step(self) -> dict[str, Any]:
        """The sampler starts the groups, since it knows how many will be needed."""
        return {}


@register_trainer(f"{TRAINER_PREFIX}colocate_async")
class ColocateAsyncTrainer(PluginTrainer, PPOTrainerColocateAsync):
    pass


@register_trainer(f"{TRAINER_PREFIX}separate_async")
class SeparateAsyncTrainer(PluginTrainer, PPOTrainerSeparateAsync):
    worker_class = DetachedModelWorker

    def _setup(self) -> None:
        # With hybrid_engine=false, verl passes one info line an argument that logging rejects, unless the line is off.
        verls_logger = logging.getLogger(PPOTrainerSeparateAsync.__module__)
        level = verls_logger.level
        verls_logger.setLevel(max(level, logging.WARNING))
        super()._setup()
        verls_logger.setLevel(level)
