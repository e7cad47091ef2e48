"""The plugin's trainer without Ray: its real stages, on rows in a dictionary and with workers that the test gives."""

from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import transfer_queue
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils as tu

from verl_brorl.rows import TRAIN, Row, parse_key
from verl_brorl.training.trainer import SyncTrainer


class MemoryQueue:
    """The calls of TransferQueue that the stages make."""

    def __init__(self):
        self.rows = defaultdict(dict)

    def kv_batch_put(self, keys, partition_id, fields, tags=None):
        for name, column in fields.items():
            if isinstance(column, torch.Tensor):
                for key, value in zip(keys, column.unbind(), strict=True):
                    self.rows[key][name] = value

    def kv_batch_get(self, keys, partition_id, select_fields=None):
        rows, columns = [self.rows[key] for key in keys], {}
        for name in select_fields or rows[0]:
            if all(name in row for row in rows):
                values = [row[name] for row in rows]
                jagged = values[0].dim() > 0
                columns[name] = (
                    torch.nested.as_nested_tensor(values, layout=torch.jagged) if jagged else torch.stack(values)
                )
        return tu.get_tensordict(columns)

    def kv_clear(self, keys, partition_id):
        for key in keys:
            del self.rows[key]

    def add(self, key, prompt, response, score, is_expert=False):
        """Stores a row as a rollout worker does."""
        self.rows[key] = {"input_ids": torch.tensor(prompt + response)}
        return Row(
            *parse_key(key), len(prompt), len(response), len(response), 2, 1, 0, 0, score=score, is_expert=is_expert
        )


@contextmanager
def memory_queue():
    queue = MemoryQueue()
    calls = {name: getattr(queue, name) for name in ("kv_batch_get", "kv_batch_put", "kv_clear")}
    with mock.patch.multiple(transfer_queue, **calls):
        yield queue


def make_trainer(config, workers):
    """`workers` takes the place of verl's worker group."""
    trainer = SyncTrainer(config)
    trainer.actor_rollout_wg = trainer.ref_policy_wg = workers
    trainer.ref_in_actor, trainer.global_steps = False, 0
    trainer.tokenizer = SimpleNamespace(eos_token_id=0, decode=lambda ids, **options: "")
    if workers:
        workers._dispatch_info = {}
    trainer.connect_models()
    return trainer


def train_step(trainer, rows, stages=("old_log_prob", "ref_log_prob", "advantage"), metrics=None):
    """One step on these rows, in verl's order. Returns what the stages passed along."""
    trainer.global_steps += 1
    trainer.step_rows.clear()
    metrics = {} if metrics is None else metrics
    batch = trainer._balance_batch(KVBatchMeta([row.key for row in rows], [row.tag() for row in rows], TRAIN), metrics)
    for stage in stages:
        batch = getattr(trainer, f"_compute_{stage}")(batch, metrics)
    return trainer._update_actor(batch, metrics)
