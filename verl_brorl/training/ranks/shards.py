"""This rank's part of a model's weights, by name, for FSDP, FSDP2 and Megatron alike: in memory, and in a checkpoint.

Each rank writes one file, which maps the name of each of its shards to the tensor, or to the number of the rank whose
file holds an equal tensor under that name.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from verl_brorl.errors import UsageError

# Wrappers that an actor may have and its reference may lack: Megatron's DDP and mixed precision, FSDP, checkpointing.
_WRAPPERS = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def local_shards(model: Any) -> dict[str, Tensor]:
    """Returns views of this rank's weight shards, by name. `model` is one module, or Megatron's list of chunks."""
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
    """Frees the full weights that FSDP keeps gathered after a forward pass, and would go on using after a reset."""
    if isinstance(module, FSDPModule):
        module.reshard()
    elif isinstance(module, FullyShardedDataParallel) and module._is_root is not None:  # None before any pass
        handle = module._handle
        if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)


def check_match(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    """Raises unless the target has shards, and the source has one of the same name and shape for each."""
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
    """Copies the source's shards into every tensor of the target, or raises and changes none."""
    check_match(source, target)
    for name, tensor in target.items():
        tensor.copy_(source[name])


def verify_copy(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    """Raises if any shard of the target differs from the source's."""
    for name, tensor in target.items():
        if not torch.equal(tensor, source[name].to(tensor)):
            raise RuntimeError(f"After a copy, the reference's shard {name} still differs from its source.")


def save_shards(shards: Mapping[str, Tensor], folder: Path, share: bool) -> None:
    """Writes this rank's shards to its file in the folder. All ranks call this together.

    With `share`, they must see the same folder, and save equal shards once.
    """
    rank = dist.get_rank()
    writers = _choose_writers(shards) if share else dict.fromkeys(shards, rank)
    folder.mkdir(parents=True, exist_ok=True)
    entries = {name: shards[name].cpu() if writer == rank else writer for name, writer in writers.items()}
    torch.save(entries, _shard_file(folder, rank))


def load_shards(folder: Path) -> dict[str, Tensor]:
    """Returns this rank's saved shards, memory-mapped so that it reads only its own part of another rank's file."""

    @functools.cache
    def entries(rank: int) -> dict:
        file = _shard_file(folder, rank)
        if not file.exists():
            raise UsageError(
                f"{file} is missing. Resume on as many GPUs as saved it, or delete brorl.json from the checkpoint to "
                "go on with actor_rollout_ref.model.path as the reference."
            )
        return torch.load(file, weights_only=True, mmap=True)

    this_rank = entries(dist.get_rank())
    return {name: entries(entry)[name] if isinstance(entry, int) else entry for name, entry in this_rank.items()}


def _shard_file(folder: Path, rank: int) -> Path:
    """Returns the path of a rank's file of shards, at the current world size."""
    return folder / f"world_size_{dist.get_world_size()}_rank_{rank}.pt"


def _choose_writers(shards: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the rank that saves each of this rank's shards, so that equal shards are saved once.

    It goes by content, not by place in the layout: ranks that share their attention may hold different MoE experts.
    """
    sizes = {_digest(name, shard): shard.nbytes for name, shard in shards.items()}
    all_sizes: list[dict[bytes, int]] = [{}] * dist.get_world_size()
    dist.all_gather_object(all_sizes, sizes)
    writers = _balance_writes(all_sizes)
    return {name: writers[digest] for name, digest in zip(shards, sizes, strict=True)}


def _digest(name: str, shard: Tensor) -> bytes:
    """Returns the SHA-256 of a shard's name, type, shape and bytes."""
    digest = hashlib.sha256(f"{name} {shard.dtype} {tuple(shard.shape)}".encode())
    digest.update(shard.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _balance_writes(all_sizes: Sequence[Mapping[bytes, int]]) -> dict[bytes, int]:
    """Returns the rank that writes each shard: the holder with the least to write so far. All ranks agree on it."""
    holders = defaultdict(list)
    for rank, sizes in enumerate(all_sizes):
        for digest in sizes:
            holders[digest].append(rank)
    writers: dict[bytes, int] = {}
    load: Counter[int] = Counter()
    for digest, ranks in holders.items():
        writers[digest] = writer = min(ranks, key=load.__getitem__)
        load[writer] += all_sizes[writer][digest]
    return writers
