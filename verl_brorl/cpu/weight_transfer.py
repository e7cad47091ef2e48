"""Registers the checkpoint engine `cpu`, which carries weights to stand-alone servers through a temporary file."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import verl_brorl.cpu.replica  # noqa: F401  (a stand-alone worker imports this module, and no other of ours, in time)


@CheckpointEngineRegistry.register("cpu")
class FileCheckpointEngine(CheckpointEngine):
    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master

    def prepare(self) -> dict[str, str]:
        if not self._is_master:
            return {}
        self._folder = tempfile.TemporaryDirectory(prefix="verl-weights-")
        return {"folder": self._folder.name}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, str]]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        folder = metadata[0]["folder"]
        return {"folder": [folder] * actor_wg_world_size}, {"folder": [folder] * rollout_world_size}

    def init_process_group(self, folder: str) -> None:
        self._file = Path(folder, "weights.pt")

    def finalize(self) -> None:
        if self._is_master:
            self._folder.cleanup()

    async def send_weights(self, weights: Iterator[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        # On every rank, since they gather each tensor together. Copied, since an engine may offload after the last.
        gathered = {name: tensor.clone() for name, tensor in weights}
        if self._is_master:
            partial = self._file.with_suffix(".partial")
            torch.save(gathered, partial)
            partial.rename(self._file)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Any]]:
        while not self._file.exists():
            await asyncio.sleep(0.05)
        for item in torch.load(self._file, weights_only=True).items():
            yield item
