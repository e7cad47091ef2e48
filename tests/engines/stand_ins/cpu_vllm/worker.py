"""vLLM's CPU worker, with its three C++ kernels written in torch."""

import os
import time

import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


def slot_mapping(query_start_loc, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = block_table[requests, positions // block_size] * block_size + positions % block_size


def write_cache(key, value, key_cache, value_cache, slots, *args, **kwargs):
    size = key_cache.shape[2]  # [blocks, heads, block size, head size]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **kwargs):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        k, v = (
            c[blocks[: -(-length // size)]].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        q = query[start:end].transpose(0, 1)
        output[start:end] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = ops.cpu_attn_get_scheduler_metadata = lambda *args, **kwargs: None
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, paged_attention


class Worker(CPUWorker):
    def execute_model(self, *args, **kwargs):
        time.sleep(float(os.getenv("CPU_VLLM_STEP_DELAY", 0)))  # gives a test time to abort
        return super().execute_model(*args, **kwargs)

    @torch.no_grad()
    def sleep(self, level=1):
        """On a GPU, level 2 gives up the weights, so a missed transfer must show here too."""
        if level == 2:
            for parameter in self.get_model().parameters():
                parameter.zero_()
