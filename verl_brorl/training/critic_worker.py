"""verl's worker for a critic, which gets its rows straight from TransferQueue."""

from typing import Any

from tensordict import TensorDict
from verl.single_controller.base.decorator import make_nd_compute_dataproto_dispatch_fn, register
from verl.workers.engine_workers import TrainingWorker

from verl_brorl.training.store import repack_positions

_as_verl_does = register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="train"), blocking=False)


class CriticWorker(TrainingWorker):
    @_as_verl_does
    def infer_batch(self, data: TensorDict) -> Any:
        return super().infer_batch(repack_positions(data))

    @_as_verl_does
    def train_mini_batch(self, data: TensorDict) -> Any:
        return super().train_mini_batch(repack_positions(data))
