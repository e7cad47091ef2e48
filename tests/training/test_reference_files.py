"""Saves and loads a reference on four ranks: two replicas of two stages, whose MoE experts all differ."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from verl_brorl.errors import UsageError
from verl_brorl.training.ranks.shards import local_shards, verify_copy
from verl_brorl.training.ranks.workers import ModelWorker

pytestmark = pytest.mark.costly

RANKS, STAGES = 4, 2


def model_of(rank):
    torch.manual_seed(rank % STAGES)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(5))).bfloat16()
    model.register_buffer("count", torch.tensor(7))
    model[4].weight.data += rank  # the expert
    return model


def worker_of(model, strategy):
    worker = object.__new__(ModelWorker)
    worker.config = SimpleNamespace(ref=SimpleNamespace(strategy=strategy))
    worker.ref = SimpleNamespace(engine=SimpleNamespace(module=model, is_param_offload_enabled=False))
    return worker


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    for strategy in ("megatron", "fsdp"):
        worker_of(model_of(rank), strategy).save_reference(str(folder / strategy))
    # As the first release wrote it, with every shard in every rank's file.
    (folder / "old").mkdir(exist_ok=True)
    old = {f"0.{name}": value for name, value in model_of(rank).state_dict().items()}
    torch.save(old, folder / f"old/world_size_{RANKS}_rank_{rank}.pt")
    dist.barrier()
    for kind in ("megatron", "fsdp", "old"):
        model = model_of(rank + 1)
        worker_of(model, "megatron").load_reference(str(folder / kind))
        verify_copy(local_shards(model_of(rank)), local_shards(model))
        (folder / f"loaded_{kind}_{rank}").touch()
    with pytest.raises(UsageError, match="as many GPUs"):
        worker_of(model, "megatron").load_reference(str(folder / "absent"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    torch.multiprocessing.start_processes(run_rank, (folder,), nprocs=RANKS, start_method="fork")
    return folder


def matrices(folder):
    """How many each file's size has room for."""
    return [file.stat().st_size // (256 * 256 * 2) for file in sorted(folder.iterdir())]


@pytest.mark.parametrize("kind", ["megatron", "fsdp", "old"])
def test_every_rank_loads_its_own_weights(folder, kind):
    assert len(list(folder.glob(f"loaded_{kind}_*"))) == RANKS


def test_megatrons_replicas_share_the_writing_of_equal_shards(folder):
    assert matrices(folder / "megatron") == [3, 3, 3, 3]


def test_fsdp_ranks_need_no_other_ranks_file(folder):
    """As with verl's own FSDP checkpoints, each node may keep them on its own disk."""
    assert matrices(folder / "fsdp") == [5, 5, 5, 5]
