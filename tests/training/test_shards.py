import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from support import tiny
from verl_brorl.training.ranks.shards import copy_shards, local_shards, verify_copy


class Wrapper(nn.Module):
    """Megatron's DDP and Float16Module each hold the model as `module`. A reference has only the second."""

    def __init__(self, module):
        super().__init__()
        self.module = module


def chunk(width=3):
    model = nn.Linear(2, width)
    model.register_buffer("expert_bias", torch.rand(width))
    return model


def test_pipeline_chunks_are_copied_by_name_whatever_wraps_them():
    actor, reference = [Wrapper(Wrapper(chunk())) for _ in range(2)], [Wrapper(chunk().bfloat16()) for _ in range(2)]
    with pytest.raises(RuntimeError, match="still differs"):
        verify_copy(local_shards(actor), local_shards(reference))
    copy_shards(local_shards(actor), local_shards(reference))
    verify_copy(local_shards(actor), local_shards(reference))
    for source, target in zip(actor, reference, strict=True):
        assert torch.equal(target.module.weight, source.module.module.weight.bfloat16())
        assert torch.equal(target.module.expert_bias, source.module.module.expert_bias.bfloat16())


@pytest.mark.parametrize("source", [chunk(width=1), nn.Sequential(chunk())])
def test_another_sharding_is_an_error_rather_than_a_broadcast(source):
    with pytest.raises(RuntimeError, match="reference_reset_every=null"):
        copy_shards(local_shards(source), local_shards(chunk()))


def sharded(model, version):
    model.lm_head.weight = model.model.embed_tokens.weight
    if version == 2:
        for layer in model.model.layers:
            fully_shard(layer)
        return fully_shard(model)
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


@torch.no_grad()
def reset_on_rank(rank, store, version):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    actor, reference = (sharded(tiny.make_model(seed), version) for seed in (0, 1))
    tokens = torch.tensor([[1, 2, 3]])
    local_shards(reference)  # as a resume does, before any pass
    assert not torch.allclose(actor(tokens).logits, reference(tokens).logits)
    copy_shards(local_shards(actor), local_shards(reference))
    assert torch.equal(actor(tokens).logits, reference(tokens).logits)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_reference_computes_with_the_new_weights(tmp_path, version):
    torch.multiprocessing.start_processes(reset_on_rank, (tmp_path / "store", version), nprocs=2, start_method="fork")
