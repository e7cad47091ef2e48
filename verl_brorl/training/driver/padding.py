"""Rows without a loss, which bring mini-batches to the one size that verl needs."""

import uuid
from collections.abc import Sequence

import torch
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from verl_brorl.rows import TRAIN, TrainRow
from verl_brorl.training import store


def store_padding_rows(rows: Sequence[TrainRow], count: int, eos_token_id: int) -> list[TrainRow]:
    """Stores `count` padding rows without a loss in TransferQueue, and returns them.

    verl's own are short and have no image, and it fails on a micro-batch without one under Qwen2.5-VL and GLM-4V. So
    where the first prompt has images, they are copies of its shortest row.
    """
    if not count:
        return []
    template = min((row for row in rows if row.uid == rows[0].uid), key=lambda row: row.seq_len)
    data = store.fetch([template], "input_ids", "multi_modal_inputs")
    if "multi_modal_inputs" not in data or not len(data[0]["multi_modal_inputs"].keys()):
        one_row = KVBatchMeta([template.key], [template.tag()], TRAIN)
        return store.train_rows(upsample_batch_to_divisible_size(one_row, count + 1, eos_token_id))[1:]
    stored = tq.kv_batch_get([template.key], TRAIN)[0]
    fields = {name: stored[name] for name in stored.keys()}  # noqa: SIM118 - a TensorDict iterates over rows
    fields["loss_mask"] = torch.zeros(template.response_len, dtype=torch.int64)
    uid = f"pad{uuid.uuid4().hex}"
    keys, tags = [f"{uid}_{number}_0" for number in range(count)], [template.tag() | {"is_padding": True}] * count
    tq.kv_batch_put(keys, TRAIN, list_of_dict_to_tensordict([fields] * count), tags)
    return store.train_rows(KVBatchMeta(keys, tags, TRAIN))
