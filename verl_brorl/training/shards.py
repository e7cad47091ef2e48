"""This rank's part of a model's weights, by name, for FSDP, FSDP2 and Megatron alike."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

# Wrappers that an actor may have and its reference may lack: Megatron's DDP and mixed precision, FSDP, checkpointing.
_WRAPPERS = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def local_shards(model: Any) -> dict[str, Tensor]:
    """Views of the live weights. `model` is an engine's `module`: one module, or Megatron's list of chunks."""
    shards = {}
    for number, chunk in enumerate(model if isinstance(model, list) else [model]):
        for module in chunk.modules():
            # After a forward pass, FSDP2's root shows a gathered copy, and a write to that would be lost.
            if isinstance(module, FSDPModule):
                module.reshard()
        for name, tensor in chain(chunk.named_parameters(), chunk.named_buffers()):
            path = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
            tensor = tensor.detach()
            shards[f"{number}.{path}"] = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return shards


def copy_shards(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    """Fills every tensor of the target, or changes none."""
    if not target:
        raise RuntimeError("The reference has no weights to copy into.")
    for name, tensor in target.items():
        if name not in source or source[name].shape != tensor.shape:
            raise RuntimeError(
                f"The reference's shard {name} of shape {tuple(tensor.shape)} has no match among the weights to copy. "
                "The actor and the reference must be sharded alike, and a resumed run as its checkpoint was."
            )
    for name, tensor in target.items():
        tensor.copy_(source[name])


def verify_copy(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    for name, tensor in target.items():
        if not torch.equal(tensor, source[name].to(tensor)):
            raise RuntimeError(f"After a copy, the reference's shard {name} still differs from its source.")
