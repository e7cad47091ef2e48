"""Fields with several numbers a token, from a worker's write through TransferQueue's packing to verl's engine.

TransferQueue guesses the dimension in which rows differ, and has nothing to go by if they all have one length.
"""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transfer_queue
from tensordict import TensorDict
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager as Storage
from transfer_queue.utils.serial_utils import decode, encode
from verl.trainer.ppo.utils import Role
from verl.utils import tensordict_utils as tu
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.engine.utils import prepare_micro_batches
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from support.driver import MemoryQueue, make_trainer, train_step
from verl_brorl.rollout import trajectories
from verl_brorl.rows import TRAIN, Row
from verl_brorl.training.ranks.inputs import build_update_batch
from verl_brorl.training.ranks.slicing import Slicer
from verl_brorl.training.ranks.workers import ModelWorker

# One row; rows of one length; the same at the length that equals the positions' other dimension; unequal rows.
LENGTHS = pytest.mark.parametrize("lengths", [[7], [7, 7], [4, 4, 4], [5, 7, 7, 9]], ids=str)


class PackingQueue(MemoryQueue):
    """TransferQueue's own code cuts, sends and packs the fields."""

    def kv_batch_put(self, keys, partition_id, fields, tags=None):
        for name in set(fields.keys()):
            values = decode(encode(Storage._select_by_positions(fields[name], list(range(len(keys))))))
            for key, value in zip(keys, values, strict=True):
                self.rows[key][name] = value

    async def async_kv_batch_put(self, **arguments):
        self.kv_batch_put(**arguments)

    def kv_batch_get(self, keys, partition_id, select_fields=None):
        rows = [self.rows[key] for key in keys]
        names = [name for name in select_fields or rows[0] if all(name in row for row in rows)]
        return TensorDict({name: Storage._pack_field_values([row[name] for row in rows]) for name in names}, len(rows))


@pytest.fixture
def queue():
    queue, calls = PackingQueue(), ("kv_batch_get", "kv_batch_put", "async_kv_batch_put", "kv_clear")
    with mock.patch.multiple(transfer_queue, **{name: getattr(queue, name) for name in calls}):
        yield queue


def wide_fields(ids):
    """Each follows from the row's tokens. Those of verl's padding rows are 0."""
    return {
        "position_ids": torch.arange(len(ids)) + ids * torch.arange(4)[:, None],
        "routed_experts": (ids[:, None, None] * torch.arange(6).view(3, 2)).short(),
        "teacher_ids": ids[:, None] * torch.arange(4),
        "teacher_logprobs": ids[:, None] * torch.tensor([-0.5]),
    }


def store_rows(lengths, stock=False):
    rows, fields = [], []
    for number, length in enumerate(lengths):
        rows.append(Row("g", number, 0, 2, length - 2, length - 2, 2, 1, 0, 0, score=number % 2))
        ids = torch.arange(length) + 10 * number + 1
        fields.append({"input_ids": ids, "loss_mask": torch.ones(length - 2).long(), **wide_fields(ids)})
        fields[-1] |= {"multi_modal_inputs": {}} | (
            trajectories.padded_stage_fields(rows[-1], fields[-1]) if stock else {}
        )
    asyncio.run(trajectories.store(TRAIN, rows, fields))
    return rows


def assert_the_engine_reads(data):
    """Whole and in single rows, as verl cuts a batch and as we do, and with and without padding."""
    tu.maybe_fix_3d_position_ids(data)  # as every entry of verl's engine does
    cuts = [[data], [Slicer(data).take([place], {}) for place in range(len(data))]]
    cuts += [[Slicer(data).take(list(range(len(data))), {}, may_share=True)]]
    cuts += [[tu.index_select_tensor_dict(data, list(range(len(data))))]]
    tu.assign_non_tensor(data, use_dynamic_bsz=False, micro_batch_size_per_gpu=1)
    cuts.append(prepare_micro_batches(data)[0])
    engine = SimpleNamespace(pad_to_length=False, use_ulysses_sp=False, _get_packed_pad_size=lambda *_: 0)
    for batch in (batch for cut in cuts for batch in cut):
        rows = [wide_fields(ids) for ids in batch["input_ids"].unbind()]
        for name in set(batch.keys()) & rows[0].keys() - {"position_ids"}:
            assert batch[name].values().equal(torch.cat([row[name] for row in rows]))
        positions = [row["position_ids"] for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence([row.T for row in positions]).permute(2, 1, 0)
        for packs, expected in (True, torch.cat(positions, 1)[:, None]), (False, padded):
            tu.assign_non_tensor(batch, use_remove_padding=packs, temperature=1.0)
            assert FSDPEngineWithLMHead.prepare_model_inputs(engine, batch)[0]["position_ids"].equal(expected)


class Ranks:
    def __init__(self, count):
        self.world_size, self.trained = count, []

    def _query_dispatch_info(self, role):
        return list(range(self.world_size))

    def model(self, data):
        assert_the_engine_reads(data)
        zeros = data["input_ids"] * 0.0
        return tu.get_tensordict({"log_probs": zeros, "entropy": zeros, "routed_experts": data["routed_experts"]})

    def run_actor_pass(self, work):
        return [share.run(self.model) for share in work.split(self.world_size)]

    run_reference_pass = run_actor_pass

    def update_actor(self, work):
        for share in work.split(self.world_size):
            assert_the_engine_reads(data := build_update_batch(share))
            assert wide_fields(torch.arange(1)).keys() <= set(data.keys())
        self.trained = work.rows
        return {"metrics": {"mfu": 0.0}}


@LENGTHS
@pytest.mark.parametrize("ranks", [1, 5])
@pytest.mark.costly
def test_bounded_stages(recipe_with, queue, lengths, ranks):
    """On five ranks, each has a single row or one of padding."""
    config, workers = recipe_with("grpo", "data.train_batch_size=1", "actor_rollout_ref.rollout.n=4"), Ranks(ranks)
    train_step(make_trainer(config, workers), store_rows(lengths))
    assert len(workers.trained) == max(ranks, len(lengths))


def stock_batch(queue, lengths):
    """As verl fetches it for a worker's method."""
    return queue.kv_batch_get([row.key for row in store_rows(lengths, stock=True)], TRAIN)


@LENGTHS
def test_the_actors_update_in_the_stock_stages(recipe_with, queue, monkeypatch, lengths):
    monkeypatch.setattr(ActorRolloutRefWorker, "update_actor", lambda _, data: assert_the_engine_reads(data) or "ran")
    worker = object.__new__(ModelWorker)
    worker.config, worker.distillation_enabled = recipe_with("grpo").actor_rollout_ref, False
    assert worker.update_actor(stock_batch(queue, lengths)) == "ran"


@LENGTHS
@pytest.mark.parametrize("method", ["infer_batch", "train_mini_batch"])
def test_the_critic(recipe_with, queue, monkeypatch, lengths, method):
    monkeypatch.setattr(TrainingWorker, method, lambda _, data: assert_the_engine_reads(data) or "ran")
    trainer = make_trainer(recipe_with("grpo", "algorithm.adv_estimator=gae"), None)
    trainer._init_resource_pool_mgr()
    worker = object.__new__(trainer.role_worker_mapping[Role.Critic].__ray_actor_class__)
    assert getattr(worker, method)(stock_batch(queue, lengths)) == "ran"
