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
from verl_brorl.training.ranks.inputs import UpdateWork, by_rank, for_update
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

_as_verl_does = register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)

# The rest of an optimiser's parameter group is state, such as fused Adam's count of steps.
_SETTINGS = ("lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps", "momentum")
# A group's rate before the schedule scales it, under FSDP and under Megatron.
_PEAK_RATES = ("initial_lr", "max_lr", "lr")

GroupSettings = list[dict[str, Any]]


@contextmanager
def _loaded(engine: Any) -> Iterator[None]:
    """An offloaded model's tensors may have no storage. verl's `eval_mode` fails on FSDP1 before its first pass."""
    if engine.is_param_offload_enabled:
        engine.to(get_device_name(), model=True, optimizer=False, grad=False)
    yield
    if engine.is_param_offload_enabled:
        engine.to("cpu", model=True, optimizer=False, grad=False)


class ModelWorker(ActorRolloutRefWorker):
    actor_worker_cls = ref_worker_cls = PackingWorker

    @register(dispatch_mode=by_rank("actor", collect_all_to_all))
    def run_actor_pass(self, work: Pass) -> PassStats:
        return work.run(self.compute_log_prob)

    @register(dispatch_mode=by_rank("ref", collect_all_to_all))
    def run_reference_pass(self, work: Pass) -> PassStats:
        return work.run(self.compute_ref_log_prob)

    @register(dispatch_mode=by_rank("actor"))
    def update_actor(self, work: UpdateWork | TensorDict) -> Any:
        data = for_update(work) if isinstance(work, UpdateWork) else repack_positions(work)
        is_additive = loss_sums_over_rows(self.config) and not self.distillation_enabled
        tu.assign_non_tensor_data(data, LOSS_IS_ROW_ADDITIVE, is_additive)
        return super().update_actor(data)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def take_saved_tokens(self) -> int:
        """Returns the tokens that `brorl.share_prompts` has spared this rank since the last call."""
        saved = 0
        for worker in filter(None, (self.actor, self.ref)):
            saved, worker.engine.saved_tokens = saved + worker.engine.saved_tokens, 0
        return saved

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def advance_schedule(self) -> None:
        """In place of an update with no rows. The learning rate's schedule spans the run's steps, as on a resume."""
        self.actor.engine.lr_scheduler_step()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        self._configured_optimizer = group_settings(self.actor.engine.optimizer)
        super().load_checkpoint(local_path, hdfs_path, del_local_after_load)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        super().save_checkpoint(local_path, *arguments, **options)
        _sync_shards(local_path, self.rank)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_configured_optimizer(self, updates: int) -> tuple[float | None, float | None]:
        """After `load_checkpoint`."""
        return restore_settings(self.actor.engine, self._configured_optimizer, updates)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def check_reference_matches(self) -> None:
        with _loaded(self.actor.engine):
            check_match(local_shards(self.actor.engine.module), local_shards(self.ref.engine.module))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def reset_reference(self) -> None:
        with _loaded(self.actor.engine):
            self._set_reference(local_shards(self.actor.engine.module))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_reference(self, folder: str) -> None:
        # Megatron's replicas hold equal shards, and its checkpoints need a shared folder anyway. FSDP's do not.
        share = self.config.ref.strategy == "megatron"
        save_shards(local_shards(self.ref.engine.module), Path(folder), share)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_reference(self, folder: str) -> None:
        self._set_reference(load_shards(Path(folder)))

    def _set_reference(self, weights: Mapping[str, Tensor]) -> None:
        copy_shards(weights, local_shards(self.ref.engine.module))
        # Read anew, and as a forward pass would load it: a copy into a stale view raises no error.
        with _loaded(self.ref.engine):
            verify_copy(weights, local_shards(self.ref.engine.module))


class DetachedModelWorker(ModelWorker, DetachActorWorker):
    """For separate_async, which swaps the step's first weights in for the old log-probabilities, and out again.

    Under FSDP verl's own swap misses the weights that the last pass left gathered, so the update would use old ones.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.cpu_saved_models: dict[int, Any] = {}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_model_to_cpu(self, n: int) -> None:
        with _loaded(self.actor.engine):
            if self.config.actor.strategy == "megatron":
                super().save_model_to_cpu(n)
            else:
                shards = local_shards(self.actor.engine.module)
                self.cpu_saved_models[n] = {name: shard.to("cpu", copy=True) for name, shard in shards.items()}

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_model_from_cpu(self, n: int) -> None:
        with _loaded(self.actor.engine):
            if self.config.actor.strategy == "megatron":
                super().restore_model_from_cpu(n)
            else:
                copy_shards(self.cpu_saved_models[n], local_shards(self.actor.engine.module))


class CriticWorker(TrainingWorker):
    """It gets its rows straight from TransferQueue."""

    @_as_verl_does
    def infer_batch(self, data: TensorDict) -> Any:
        return super().infer_batch(repack_positions(data))

    @_as_verl_does
    def train_mini_batch(self, data: TensorDict) -> Any:
        return super().train_mini_batch(repack_positions(data))

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, local_path: str, hdfs_path: str | None = None, del_local_after_load: bool = False
    ) -> None:
        self._configured_optimizer = group_settings(self.engine.optimizer)
        super().load_checkpoint(local_path, hdfs_path, del_local_after_load)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        super().save_checkpoint(local_path, *arguments, **options)
        _sync_shards(local_path, self.rank)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def restore_configured_optimizer(self, updates: int) -> tuple[float | None, float | None]:
        return restore_settings(self.engine, self._configured_optimizer, updates)


def _sync_shards(folder: str, rank: int) -> None:
    """Only the node that wrote a file can flush it. Megatron's writer does so by itself."""
    for file in Path(folder).rglob(f"*_rank_{rank}.pt"):
        sync(file)


def group_settings(optimizer: Any) -> GroupSettings:
    """What is configured. A checkpoint's optimiser state would bring the old learning rate back."""
    groups = getattr(optimizer, "param_groups", ())
    return [{name: group[name] for name in _SETTINGS if name in group} for group in groups]


def peak_rate(optimizer: Any) -> float | None:
    return next((group[name] for group in group_settings(optimizer) for name in _PEAK_RATES if name in group), None)


def restore_settings(engine: Any, configured: GroupSettings, updates: int) -> tuple[float | None, float | None]:
    """Returns the peak learning rate that was loaded, and the one that now applies."""
    loaded = peak_rate(engine.optimizer)
    apply_settings(engine.optimizer, engine.lr_scheduler, configured, updates)
    return loaded, peak_rate(engine.optimizer)


def apply_settings(optimizer: Any, scheduler: Any, configured: GroupSettings, updates: int) -> None:
    """Puts the schedule where it is after `updates` steps. An unknown scheduler keeps the loaded settings."""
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
