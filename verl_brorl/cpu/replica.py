"""Registers the rollout `cpu`: one server a rank, and the adapter through which that rank sends it weights."""

from typing import Any

import ray
import torch
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from verl_brorl.cpu.server import CpuServer


def _server_name(replica_rank: int) -> str:
    return f"cpu_rollout_server_{replica_rank}"


class CpuReplica(RolloutReplica):
    server_class: type = CpuServer

    async def launch_servers(self) -> None:
        self._server_address = _server_name(self.replica_rank)
        options = {"name": self._server_address, "num_cpus": 0, "max_concurrency": self.max_concurrency}
        self._server_handle = ray.remote(**options)(self.server_class).remote(
            self.config, self.model_config, self.replica_rank
        )
        self.servers = [self._server_handle]
        await self._server_handle.__ray_ready__.remote()

    async def _do_nothing(self, **kwargs: Any) -> None:
        """There is no cache that outlives a batch, and no profiler."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _do_nothing


class CpuServerAdapter(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = torch.distributed.get_rank() if replica_rank is None else replica_rank

    async def update_weights(self, weights: Any, global_steps: int | None = None, **kwargs: Any) -> None:
        dtype = PrecisionType.to_dtype(self.config.dtype)
        state = {
            name: tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype)
            async for name, tensor in ensure_async_iterator(weights)
        }
        # Under LoRA, verl sends the base model once, and from then on the adapter.
        adapter_config = kwargs.get("peft_config") if kwargs.get("base_sync_done") else None
        await self._server.load_weights.remote(state, global_steps, adapter_config)

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        await self._server.sleep.remote()

    @property
    def _server(self) -> Any:
        return ray.get_actor(_server_name(self.replica_rank))


def register_rollout(name: str, replica: type[CpuReplica]) -> None:
    """Makes `actor_rollout_ref.rollout.name=<name>` launch this replica."""
    RolloutReplicaRegistry.register(name, lambda: replica)
    _ROLLOUT_REGISTRY[name, "async"] = f"{__name__}.{CpuServerAdapter.__name__}"


register_rollout("cpu", CpuReplica)
