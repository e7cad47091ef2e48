"""verl's model workers, which take `Work` from the driver, reset the reference and resume at the configured rate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.single_controller.base.decorator import (
    Dispatch,
    collect_all_to_all,
    make_nd_compute_dataproto_dispatch_fn,
    register,
)
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from verl_brorl.config.derived import loss_sums_over_rows
from verl_brorl.files.writing import sync
from verl_brorl.training.ranks.inputs import UpdateWork, build_update_batch, dispatch_by_rank
from verl_brorl.training.ranks.micro_batches import LOSS_IS_ROW_ADDITIVE, PackingWorker
from verl_brorl.training.ranks.passes import Pass, PassStats
from verl_brorl.training.ranks.shards import (
    check_match,
    copy_shards,
    load_shards,
    local_shards,
    save_shards,
    verify_copy,
)
from verl_brorl.training.store import repack_positions

_train_mesh_dispatch = register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)

# The rest of an optimiser's parameter group is state, such as fused Adam's count of steps.
_SETTINGS = ("lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps", "momentum")
# A group's rate before the schedule scales it, under FSDP and under Megatron.
_PEAK_RATES = ("initial_lr", "max_lr", "lr")

GroupSettings = list[dict[str, Any]]


@contextmanager
def _weights_on_device(engine: Any) -> Iterator[None]:
    """Loads an offloaded model's weights onto the GPU for the block, and offloads them again after it.

    An offloaded model's tensors may have no storage. verl's `eval_mode` fails on FSDP1 before its first pass.
    """
    if engine.is_param_offload_enabled:
        engine.to(get_device_name(), model=True, optimizer=False, grad=False)
    yield
    if engine.is_param_offload_enabled:
        engine.to("cpu", model=True, optimizer=False, grad=False)


class ModelWorker(ActorRolloutRefWorker):
    actor_worker_cls = ref_worker_cls = PackingWorker

    @register(dispatch_mode=dispatch_by_rank("actor", collect_all_to_all))
    def run_actor_pass(self, work: Pass) -> PassStats:
        """Computes and stores the actor's log-probabilities of this rank's rows, and returns the pass's statistics."""
        return work.run(self.compute_log_prob)

    @register(dispatch_mode=dispatch_by_rank("ref", collect_all_to_all))
    def run_reference_pass(self, work: Pass) -> PassStats:
        """Computes and stores the reference's log-probabilities of this rank's rows, and returns the statistics."""
        return work.run(self.compute_ref_log_prob)

    @register(dispatch_mode=dispatch_by_rank("actor"))
    def update_actor(self, work: UpdateWork | TensorDict) -> Any:
        """Runs verl's actor update, on a batch that this rank builds from `UpdateWork` or on verl's own batch."""
        data = build_update_batch(work) if isinstance(work, UpdateWork) else repack_positions(work)
        is_additive = loss_sums_over_rows(self.config) and not self.distillation_enabled
        tu.assign_non_tensor_data(data, LOSS_IS_ROW_ADDITIVE, is_additive)
        return super().update_actor(data)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def take_saved_tokens(self) -> int:
        """Returns the tokens that `brorl.share_prompts` has spared this rank since the last call."""
        saved = 0
        for worker in filter(None, (self.actor, self.ref)):
            saved += worker.engine.saved_tokens
            worker.engine.saved_tokens = 0
        return saved

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def advance_schedule(self) -> None:
        """Steps the learning-rate schedule in place of an update with no rows, so that it spans the run's steps.

        A resume puts the schedule at the same place.
        """
        self.actor.engine.lr_scheduler_step()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        """Loads verl's checkpoint, after remembering the configured optimiser settings that it overwrites."""
        self._configured_optimizer = get_optimizer_settings(self.actor.engine.optimizer)
        super().load_checkpoint(local_path, hdfs_path, del_local_after_load)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        """Saves verl's checkpoint, and flushes this rank's files to disk."""
        super().save_checkpoint(local_path, *arguments, **options)
        _fsync_shards(local_path, self.rank)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_configured_optimizer(self, updates: int) -> tuple[float | None, float | None]:
        """Puts the configured optimiser settings back after a load. Returns the loaded and the new learning rate."""
        return restore_optimizer_settings(self.actor.engine, self._configured_optimizer, updates)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def check_reference_matches(self) -> None:
        """Raises unless each of the reference's weight shards has a match of that shape in the actor."""
        with _weights_on_device(self.actor.engine):
            check_match(local_shards(self.actor.engine.module), local_shards(self.ref.engine.module))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset_reference(self) -> None:
        """Copies the actor's current weights into the reference model."""
        with _weights_on_device(self.actor.engine):
            self._set_reference(local_shards(self.actor.engine.module))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_reference(self, folder: str) -> None:
        """Saves this rank's shards of the reference model's weights in the folder."""
        # Megatron's replicas hold equal shards, and its checkpoints need a shared folder anyway. FSDP's do not.
        share = self.config.ref.strategy == "megatron"
        save_shards(local_shards(self.ref.engine.module), Path(folder), share)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_reference(self, folder: str) -> None:
        """Loads this rank's shards of the reference model's weights from the folder."""
        self._set_reference(load_shards(Path(folder)))

    def _set_reference(self, weights: Mapping[str, Tensor]) -> None:
        """Copies these weight shards into the reference model, and verifies the copy."""
        copy_shards(weights, local_shards(self.ref.engine.module))
        # Read anew, and as a forward pass would load it: a copy into a stale view raises no error.
        with _weights_on_device(self.ref.engine):
            verify_copy(weights, local_shards(self.ref.engine.module))


class DetachedModelWorker(ModelWorker, DetachActorWorker):
    """The worker of separate_async, which swaps the step's first weights in for the old log-probabilities.

    Under FSDP verl's own swap misses the weights that the last pass left gathered, so the update would use old ones.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.cpu_saved_models: dict[int, Any] = {}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_model_to_cpu(self, n: int) -> None:
        """Keeps a copy of the actor's weights in CPU memory, under the number `n`."""
        with _weights_on_device(self.actor.engine):
            if self.config.actor.strategy == "megatron":
                super().save_model_to_cpu(n)
            else:
                shards = local_shards(self.actor.engine.module)
                self.cpu_saved_models[n] = {name: shard.to("cpu", copy=True) for name, shard in shards.items()}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_model_from_cpu(self, n: int) -> None:
        """Copies the weights that were kept under the number `n` back into the actor."""
        with _weights_on_device(self.actor.engine):
            if self.config.actor.strategy == "megatron":
                super().restore_model_from_cpu(n)
            else:
                copy_shards(self.cpu_saved_models[n], local_shards(self.actor.engine.module))


class CriticWorker(TrainingWorker):
    """verl's worker for the critic, which gets its rows straight from TransferQueue."""

    @_train_mesh_dispatch
    def infer_batch(self, data: TensorDict) -> Any:
        """Runs verl's forward pass of the critic, after repacking multi-modal position ids."""
        return super().infer_batch(repack_positions(data))

    @_train_mesh_dispatch
    def train_mini_batch(self, data: TensorDict) -> Any:
        """Runs verl's update of the critic, after repacking multi-modal position ids."""
        return super().train_mini_batch(repack_positions(data))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        """Loads verl's checkpoint, after remembering the configured optimiser settings that it overwrites."""
        self._configured_optimizer = get_optimizer_settings(self.engine.optimizer)
        super().load_checkpoint(local_path, hdfs_path, del_local_after_load)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        """Saves verl's checkpoint, and flushes this rank's files to disk."""
        super().save_checkpoint(local_path, *arguments, **options)
        _fsync_shards(local_path, self.rank)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_configured_optimizer(self, updates: int) -> tuple[float | None, float | None]:
        """Puts the configured optimiser settings back after a load. Returns the loaded and the new learning rate."""
        return restore_optimizer_settings(self.engine, self._configured_optimizer, updates)


def _fsync_shards(folder: str, rank: int) -> None:
    """Flushes this rank's checkpoint files to disk, which only their node can. Megatron's writer does so by itself."""
    for file in Path(folder).rglob(f"*_rank_{rank}.pt"):
        sync(file)


def get_optimizer_settings(optimizer: Any) -> GroupSettings:
    """Returns each parameter group's hyperparameters, which loading a checkpoint would replace with the old ones."""
    groups = getattr(optimizer, "param_groups", ())
    return [{name: group[name] for name in _SETTINGS if name in group} for group in groups]


def peak_learning_rate(optimizer: Any) -> float | None:
    """Returns the optimiser's learning rate before the schedule scales it, or None if it has none."""
    return next(
        (group[name] for group in get_optimizer_settings(optimizer) for name in _PEAK_RATES if name in group), None
    )


def restore_optimizer_settings(
    engine: Any, configured: GroupSettings, updates: int
) -> tuple[float | None, float | None]:
    """Applies the configured optimiser settings, and returns the peak learning rate before and after."""
    loaded = peak_learning_rate(engine.optimizer)
    apply_optimizer_settings(engine.optimizer, engine.lr_scheduler, configured, updates)
    return loaded, peak_learning_rate(engine.optimizer)


def apply_optimizer_settings(optimizer: Any, scheduler: Any, configured: GroupSettings, updates: int) -> None:
    """Sets the configured hyperparameters, and the learning rate that the schedule gives after `updates` steps.

    Under an unknown scheduler, the loaded settings stay.
    """
    is_megatrons = getattr(scheduler, "override_opt_param_scheduler", False)
    if not (is_megatrons or isinstance(scheduler, LambdaLR)):
        return
    for group, settings in zip(optimizer.param_groups, configured, strict=True):
        group.update(settings)
    if is_megatrons:
        # verl does not load this scheduler's state, so it would warm up again.
        scheduler.step(updates - scheduler.num_steps)
    else:
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
