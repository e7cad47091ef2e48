"""verl's model workers, which can also reset, save and load the reference, and cut mini-batches of a given size."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.experimental.separation.engine_workers import DetachActorWorker
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.workers.engine_workers import ActorRolloutRefWorker

from verl_brorl.errors import UsageError
from verl_brorl.training.shards import check_match, copy_shards, local_shards, verify_copy

MINI_BATCH_ROWS = "brorl_mini_batch_rows"


@contextmanager
def _loaded(engine: Any) -> Iterator[None]:
    """An offloaded model's tensors may have no storage. verl's `eval_mode` fails on FSDP1 before its first pass."""
    if engine.is_param_offload_enabled:
        engine.to(get_device_name(), model=True, optimizer=False, grad=False)
    yield
    if engine.is_param_offload_enabled:
        engine.to("cpu", model=True, optimizer=False, grad=False)


class ModelWorker(ActorRolloutRefWorker):
    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="actor"))
    def update_actor(self, data: TensorDict) -> Any:
        # verl's `global_batch_size`, the denominator of means over sequences, stays that of the full batch.
        if rows := tu.pop(data, MINI_BATCH_ROWS, default=None):
            tu.assign_non_tensor(data, mini_batch_size=rows)
        return super().update_actor(data)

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
        file = self._shard_file(folder)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save({name: shard.cpu() for name, shard in local_shards(self.ref.engine.module).items()}, file)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_reference(self, folder: str) -> None:
        file = self._shard_file(folder)
        if not file.exists():
            raise UsageError(
                f"{file} is missing. Resume on as many GPUs as saved it, or delete brorl.json from the checkpoint to "
                "go on with actor_rollout_ref.model.path as the reference."
            )
        self._set_reference(torch.load(file, weights_only=True, mmap=True))

    def _set_reference(self, weights: Mapping[str, Tensor]) -> None:
        copy_shards(weights, local_shards(self.ref.engine.module))
        # Read anew, and as a forward pass would load it: a copy into a stale view raises no error.
        with _loaded(self.ref.engine):
            verify_copy(weights, local_shards(self.ref.engine.module))

    def _shard_file(self, folder: str) -> Path:
        return Path(folder, f"world_size_{self.world_size}_rank_{self.rank}.pt")


class DetachedModelWorker(ModelWorker, DetachActorWorker):
    """For separate_async."""
