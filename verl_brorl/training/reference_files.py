"""The reference's weights in a checkpoint.

Each rank writes one file, which maps the name of each of its shards to the tensor, or to the number of the rank whose
file holds an equal tensor under that name.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from verl_brorl.errors import UsageError


def save_shards(shards: Mapping[str, Tensor], folder: Path, share: bool) -> None:
    """All ranks call this together. With `share`, they must see the same folder, and save equal shards once."""
    rank = dist.get_rank()
    writers = _writers(shards) if share else dict.fromkeys(shards, rank)
    folder.mkdir(parents=True, exist_ok=True)
    entries = {name: shards[name].cpu() if writer == rank else writer for name, writer in writers.items()}
    torch.save(entries, _file(folder, rank))


def load_shards(folder: Path) -> dict[str, Tensor]:
    """This rank's shards. They are mapped into memory, so it reads only its own part of another rank's file."""

    @functools.cache
    def entries(rank: int) -> dict:
        file = _file(folder, rank)
        if not file.exists():
            raise UsageError(
                f"{file} is missing. Resume on as many GPUs as saved it, or delete brorl.json from the checkpoint to "
                "go on with actor_rollout_ref.model.path as the reference."
            )
        return torch.load(file, weights_only=True, mmap=True)

    own = entries(dist.get_rank())
    return {name: entries(entry)[name] if isinstance(entry, int) else entry for name, entry in own.items()}


def _file(folder: Path, rank: int) -> Path:
    return folder / f"world_size_{dist.get_world_size()}_rank_{rank}.pt"


def _writers(shards: Mapping[str, Tensor]) -> dict[str, int]:
    """By content, not by place in the layout: ranks that share their attention may hold different MoE experts."""
    sizes = {_digest(name, shard): shard.nbytes for name, shard in shards.items()}
    all_sizes: list[dict[bytes, int]] = [{}] * dist.get_world_size()
    dist.all_gather_object(all_sizes, sizes)
    writers = _spread(all_sizes)
    return {name: writers[digest] for name, digest in zip(shards, sizes, strict=True)}


def _digest(name: str, shard: Tensor) -> bytes:
    digest = hashlib.sha256(f"{name} {shard.dtype} {tuple(shard.shape)}".encode())
    digest.update(shard.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _spread(all_sizes: Sequence[Mapping[bytes, int]]) -> dict[bytes, int]:
    """Gives each shard to the one of its holders that has least to write so far. Every rank gets the same answer."""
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
