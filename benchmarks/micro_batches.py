"""The CPU time in which one rank cuts a mini-batch out of its rows, and that into micro-batches, beside verl's."""

import time
from statistics import median
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from stand_ins import realistic_length
from verl.utils import tensordict_utils as tu
from verl.workers.engine.utils import prepare_micro_batches

from verl_brorl.training.ranks.micro_batches import LOSS_IS_ROW_ADDITIVE, FsdpPacking
from verl_brorl.training.ranks.slicing import Slicer, batch_options

PROMPT_LENGTH, TOKEN_LIMIT = 100, 32_768


def rank_batch(rows, seed):
    """With the ten fields of a BroRL update."""
    rng = np.random.default_rng(seed)
    responses = np.resize([realistic_length(rng) for _ in range(1024)], rows)
    lengths = dict.fromkeys(["input_ids", "position_ids"], responses + PROMPT_LENGTH) | {
        "prompts": [PROMPT_LENGTH] * rows
    }
    lengths |= dict.fromkeys(["responses", "response_mask", "loss_mask"], responses)
    floats = dict.fromkeys(["old_log_probs", "ref_log_prob", "advantages", "rollout_is_weights"], responses)
    columns = {
        name: tu.nested_tensor_from_tensor_list([torch.ones(size, dtype=dtype) for size in sizes])
        for fields, dtype in ((lengths, torch.int64), (floats, torch.float32))
        for name, sizes in fields.items()
    }
    return tu.get_tensordict(
        columns, {"use_dynamic_bsz": True, "max_token_len_per_gpu": TOKEN_LIMIT, LOSS_IS_ROW_ADDITIVE: True}
    )


class Engine:
    """What verl's engines do with a batch, without the model."""

    ulysses_sequence_parallel_size = 1

    def __init__(self, model_config=None):
        self.micro_batches = 0

    def get_data_parallel_group(self):
        return dist.group.WORLD

    def forward_backward_batch(self, data, loss_function=None, forward_only=False):
        for micro_batch in prepare_micro_batches(data, self.get_data_parallel_group())[0]:
            self.forward_step(micro_batch)
        return {}

    def forward_step(self, micro_batch):
        assert micro_batch["input_ids"].offsets()[-1] <= TOKEN_LIMIT
        self.micro_batches += 1


class PackingEngine(FsdpPacking, Engine):
    _model_type = "language_model"


def stock(data):
    engine = Engine()
    engine.forward_backward_batch(tu.index_select_tensor_dict(data, list(range(len(data)))))
    return engine.micro_batches


def plugin(data):
    engine = PackingEngine(model_config=SimpleNamespace())
    mini_batch = Slicer(data).take(list(range(len(data))), batch_options(data), may_share=True)
    engine.forward_backward_batch(mini_batch, None)
    return engine.micro_batches


def measure(cut, rows):
    """The medians of the seconds and of the micro-batches, over three draws of lengths."""
    runs = []
    for seed in range(3):
        data, start = rank_batch(rows, seed), time.process_time()
        count = cut(data)
        runs.append((time.process_time() - start, count))
    return [median(column) for column in zip(*runs, strict=True)]


def growth():
    """Both sizes take their turns and cut as many rows, so that a change in the machine's speed hits them alike."""

    def seconds(data, times):
        start = time.process_time()
        for _ in range(times):
            plugin(data)
        return (time.process_time() - start) / times

    return median(seconds(rank_batch(10_240, seed), 1) / seconds(rank_batch(1024, seed), 10) for seed in range(3))


def report():
    """Returns the seconds for 1,024 rows and for 128, which are a rank's mini-batch on 8 and on 64 GPUs."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    seconds = {}
    for cut, rows in (stock, 128), (plugin, 128), (stock, 1024), (plugin, 1024):
        seconds[cut.__name__, rows], count = measure(cut, rows)
        print(f"micro-batches, {cut.__name__}, {rows} rows: {seconds[cut.__name__, rows]:.2f} s for {count} of them")
    print(f"micro-batches: {seconds['stock', 1024] / seconds['plugin', 1024]:.0f} times less;", end=" ")
    print(f"ten times the rows take {growth():.1f} times as long")
    return seconds
