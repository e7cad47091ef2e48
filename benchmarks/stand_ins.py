"""In place of GPUs: a server that answers at once, and model passes that write random numbers."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import ray
import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict
from verl.trainer.ppo.v1 import PPOTrainer
from verl.workers.rollout.replica import TokenOutput

from verl_brorl.rollout.jobs import News, prompts_of
from verl_brorl.rows import Outcome, Row, ragged

PROMPT_LENGTH, RESPONSE_LIMIT, RANKS, ROWS_PER_WRITE = 100, 16_384, 8, 256


def realistic_length(rng):
    """Log-normal, cut at the limit. The mean is 4,000."""
    return int(np.clip(rng.lognormal(8.02, 0.8), 1, RESPONSE_LIMIT))


def _write(keys, partition, fields, tags=None):
    packed = {k: ragged(v) if isinstance(v[0], torch.Tensor) else NonTensorStack(*v) for k, v in fields.items()}
    tq.kv_batch_put(keys, partition, TensorDict(packed, batch_size=len(keys)), tags)


class InstantServer:
    def __init__(self, length):
        self._length, self._rng = length, np.random.default_rng(0)
        self._tokens = self._rng.integers(1, 17, RESPONSE_LIMIT).tolist()
        self._log_probs = (-self._rng.random(RESPONSE_LIMIT)).tolist()

    async def generate(self, **request):
        length = self._length or realistic_length(self._rng)
        tokens, log_probs = self._tokens[:length], self._log_probs[:length]
        return TokenOutput(token_ids=tokens, log_probs=log_probs, extra_fields={"global_steps": 0})


class SyntheticWorker:
    """Stores scored rows, with the fields that either driver reads. It has the interface of the plugin's worker."""

    def __init__(self, *arguments):
        tq.init()
        self._rng, self._outcomes = np.random.default_rng(0), []

    async def is_idle(self, wait_s):
        return True

    async def submit(self, jobs):
        outcomes = [(job.uid, Outcome(self._rows(job.uid, job.rollouts))) for job in jobs]
        for _, outcome in outcomes:
            outcome.reward_info = {row.key: {"acc": row.score} for row in outcome.rows}
        self._store([row for _, outcome in outcomes for row in outcome.rows], jobs[0].partition)
        self._outcomes += outcomes

    async def collect(self):
        await asyncio.sleep(0.2)
        outcomes, self._outcomes = self._outcomes, []
        return News(outcomes, 0)

    async def fill_for_stock(self, uids, n, partition):
        self._store([row for uid in uids for row in self._rows(uid, range(n))], partition)
        tq.kv_batch_put(uids, partition, tags=[{"status": "finished"}] * len(uids))

    def _rows(self, uid, numbers):
        lengths, scores = [realistic_length(self._rng) for _ in numbers], self._rng.integers(0, 2, len(numbers))
        return [
            Row(uid, number, 0, PROMPT_LENGTH, length, length, 2, 1, 0, 0, float(score), bool(score))
            for number, length, score in zip(numbers, lengths, scores, strict=True)
        ]

    def _store(self, all_rows, partition):
        for first in range(0, len(all_rows), ROWS_PER_WRITE):
            rows = all_rows[first : first + ROWS_PER_WRITE]
            ones = [torch.ones(row.response_len, dtype=torch.int64) for row in rows]
            fields = {
                "prompts": [torch.ones(PROMPT_LENGTH, dtype=torch.int64)] * len(rows),
                "responses": ones,
                "rm_scores": [torch.full((row.response_len,), row.score / row.response_len) for row in rows],
                "uid": [row.uid for row in rows],
                "num_turns": [2] * len(rows),
            }
            if partition == "train":
                fields |= {"response_mask": ones, "rollout_log_probs": [-torch.rand(len(mask)) for mask in ones]}
            _write([row.key for row in rows], partition, fields, [row.tag() for row in rows])


class StockSyntheticManager:
    def __init__(self, config):
        self._rollout, self._worker = config.actor_rollout_ref.rollout, ray.remote(SyntheticWorker).remote()

    def generate_sequences(self, batch):
        n, partition = (self._rollout.val_kwargs.n, "val") if "validate" in batch else (self._rollout.n, "train")
        start = time.monotonic()
        ray.get(self._worker.fill_for_stock.remote([prompt["uid"] for prompt in prompts_of(batch)], n, partition))
        if partition == "train":  # stock submits before its timer of generation starts
            self.training_seconds = time.monotonic() - start


class _RandomModel:
    def __init__(self):
        tq.init()

    def write(self, all_keys, names):
        for first in range(0, len(all_keys), ROWS_PER_WRITE):
            keys = all_keys[first : first + ROWS_PER_WRITE]
            tags = tq.get_client().kv_retrieve_meta(keys=keys, partition_id="train").custom_meta
            _write(keys, "train", {name: [-torch.rand(tag["seq_len"]) for tag in tags] for name in names})


class RandomWorkerGroup:
    """Model passes that run in another process, as real ones do. `seconds` is the time spent in them."""

    workers, world_size = (), RANKS

    def __init__(self):
        self._model, self._dispatch_info, self.seconds = ray.remote(_RandomModel).remote(), {}, 0.0

    def _query_dispatch_info(self, role):
        return list(range(RANKS))

    def compute_log_prob(self, batch, names=("log_probs", "entropy")):
        start = time.monotonic()
        ray.get(self._model.write.remote(batch.keys, names))
        self.seconds += time.monotonic() - start
        return batch

    def compute_ref_log_prob(self, batch):
        return self.compute_log_prob(batch, ("log_probs",))

    def update_actor(self, batch):
        return {"metrics": {"mfu": [0.0]}}


class WithoutModels(PPOTrainer):
    """Goes last among a trainer's bases, and replaces only the start of the models and servers."""

    def _setup(self):
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        self.global_steps, self.ref_in_actor = 0, False
        self.actor_rollout_wg = self.ref_policy_wg = RandomWorkerGroup()
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        self.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: RANKS)
        self.checkpoint_manager = SimpleNamespace(update_weights=lambda step: None, sleep_replicas=lambda: None)
