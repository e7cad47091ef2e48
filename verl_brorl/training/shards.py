"""This rank's part of a model's weights, by name, for FSDP, FSDP2 and Megatron alike."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

# Wrappers that an actor may have and its reference may lack: Megatron's DDP and mixed precision, FSDP, checkpointing.
_WRAPPERS = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def local_shards(model: Any) -> dict[str, Tensor]:
    """Views of the live weights. `model` is an engine's `module`: one module, or Megatron's list of chunks."""
    shards = {}
    for number, chunk in enumerate(model if isinstance(model, list) else [model]):
        for prefix, module in chunk.named_modules():
            _drop_gathered_copy(module)
            path = ".".join([str(number), *(part for part in prefix.split(".") if part and part not in _WRAPPERS)])
            for name, tensor in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
                # Other buffers are caches, whose shapes may follow the last input.
                if name not in module._non_persistent_buffers_set:
                    tensor = tensor.detach()
                    shards[f"{path}.{name}"] = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return shards


def _drop_gathered_copy(module: torch.nn.Module) -> None:
    """After a forward pass, FSDP's root keeps its weights gathered, and would go on using them after a reset."""
    if isinstance(module, FSDPModule):
        module.reshard()
    elif isinstance(module, FullyShardedDataParallel) and module._is_root is not None:  # None before any pass
        handle = module._handle
        if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)


def check_match(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    if not target:
        raise RuntimeError("The reference has no weights to copy into.")
    for name, tensor in target.items():
        if name not in source or source[name].shape != tensor.shape:
            raise RuntimeError(
                f"The reference's shard {name} of shape {tuple(tensor.shape)} has no match among the weights to copy. "
                "The actor and the reference must be sharded alike, and a resumed run as its checkpoint was. "
                "Otherwise set brorl.reference_reset_every=null."
            )


def copy_shards(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    """Fills every tensor of the target, or changes none."""
    check_match(source, target)
    for name, tensor in target.items():
        tensor.copy_(source[name])


def verify_copy(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    for name, tensor in target.items():
        if not torch.equal(tensor, source[name].to(tensor)):
            raise RuntimeError(f"After a copy, the reference's shard {name} still differs from its source.")
