"""verl's worker for a critic, which gets its rows straight from TransferQueue, and resumes at the configured rate."""

from typing import Any

from tensordict import TensorDict
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.workers.engine_workers import TrainingWorker

from verl_brorl.training.optimizer_settings import group_settings, restore_settings
from verl_brorl.training.store import repack_positions

_as_verl_does = register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)


class CriticWorker(TrainingWorker):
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
    def restore_configured_optimizer(self, updates: int) -> tuple[float | None, float | None]:
        return restore_settings(self.engine, self._configured_optimizer, updates)
