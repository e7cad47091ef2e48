"""Registers the rollout `cpu`: one server a rank, and the two ways in which weights reach a server."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from verl_brorl.cpu.server import CpuServer


def _server_name(replica_rank: int) -> str:
    """Returns the Ray actor name of a replica's rollout server."""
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
        """Does nothing, since there is no cache that outlives a batch, and no profiler."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _do_nothing


class CpuServerAdapter(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        super().__init__(config, model_config, device_mesh)
        self.replica_rank = torch.distributed.get_rank() if replica_rank is None else replica_rank

    async def update_weights(self, weights: Any, global_steps: int | None = None, **kwargs: Any) -> None:
        """Sends the actor's weights, or its LoRA adapter, to this rank's rollout server."""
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


# Registers the checkpoint engine `cpu`, which carries weights to stand-alone servers through a temporary file.


@CheckpointEngineRegistry.register("cpu")
class FileCheckpointEngine(CheckpointEngine):
    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master

    def prepare(self) -> dict[str, str]:
        """Creates the temporary folder for the weights on the master rank, and returns its path."""
        if not self._is_master:
            return {}
        self._folder = tempfile.TemporaryDirectory(prefix="verl-weights-")
        return {"folder": self._folder.name}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, str]]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Returns the master's folder as the argument of every actor rank and every rollout rank."""
        folder = metadata[0]["folder"]
        return {"folder": [folder] * actor_wg_world_size}, {"folder": [folder] * rollout_world_size}

    def init_process_group(self, folder: str) -> None:
        """Stores the path of the weights' file. No process group is needed."""
        self._file = Path(folder, "weights.pt")

    def finalize(self) -> None:
        """Deletes the temporary folder."""
        if self._is_master:
            self._folder.cleanup()

    async def send_weights(self, weights: Iterator[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        """Gathers the weights, and has the master rank write them to the shared file."""
        # On every rank, since they gather each tensor together. Copied, since an engine may offload after the last.
        gathered = {name: tensor.clone() for name, tensor in weights}
        if self._is_master:
            partial = self._file.with_suffix(".partial")
            torch.save(gathered, partial)
            partial.rename(self._file)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Any]]:
        """Waits for the shared file, and yields its weights by name."""
        while not self._file.exists():
            await asyncio.sleep(0.05)
        for item in torch.load(self._file, weights_only=True).items():
            yield item
