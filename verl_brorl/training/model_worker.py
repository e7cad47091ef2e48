"""verl's model workers, which take `Work` from the driver, reset the reference and resume exactly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from torch import Tensor
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.single_controller.base.decorator import Dispatch, collect_all_to_all, register
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.workers.engine_workers import ActorRolloutRefWorker

from verl_brorl.training.inference import Findings, Pass
from verl_brorl.training.micro_batches import LOSS_IGNORES_CUT, PackingWorker
from verl_brorl.training.model_inputs import UpdateWork, for_update
from verl_brorl.training.optimizer_settings import group_settings, restore_settings
from verl_brorl.training.reference_files import load_shards, save_shards
from verl_brorl.training.shards import check_match, copy_shards, local_shards, verify_copy
from verl_brorl.training.store import repack_positions
from verl_brorl.training.work import by_rank
from verl_brorl.weighting_refusals import loss_sums_over_rows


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
    def run_actor_pass(self, work: Pass) -> Findings:
        return work.run(self.compute_log_prob)

    @register(dispatch_mode=by_rank("ref", collect_all_to_all))
    def run_reference_pass(self, work: Pass) -> Findings:
        return work.run(self.compute_ref_log_prob)

    @register(dispatch_mode=by_rank("actor"))
    def update_actor(self, work: UpdateWork | TensorDict) -> Any:
        data = for_update(work) if isinstance(work, UpdateWork) else repack_positions(work)
        ignores_cut = loss_sums_over_rows(self.config) and not self.distillation_enabled
        tu.assign_non_tensor_data(data, LOSS_IGNORES_CUT, ignores_cut)
        return super().update_actor(data)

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
