"""In place of GPUs: a server that answers at once, and model workers whose engine returns random numbers."""

import time
from types import SimpleNamespace

import numpy as np
import ray
import torch
from verl.single_controller.base.worker_group import WorkerGroup
from verl.single_controller.ray.base import func_generator
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.replica import TokenOutput

from verl_brorl.rollout.servers.batching import ServesBatches
from verl_brorl.training.ranks.workers import ModelWorker

RESPONSE_LIMIT, RANKS = 16_384, 8


def realistic_length(rng):
    """Log-normal, cut at the limit. The mean is 4,000."""
    return int(np.clip(rng.lognormal(8.02, 0.8), 1, RESPONSE_LIMIT))


class InstantServer(ServesBatches):
    def __init__(self, length):
        self._length, self._rng = length, np.random.default_rng(0)
        self._tokens = self._rng.integers(1, 17, RESPONSE_LIMIT).tolist()
        self._log_probs = (-self._rng.random(RESPONSE_LIMIT)).tolist()

    async def generate(self, **request):
        length = self._length or realistic_length(self._rng)
        tokens, log_probs = self._tokens[:length], self._log_probs[:length]
        return TokenOutput(token_ids=tokens, log_probs=log_probs, extra_fields={"global_steps": 0})


class _RandomEngine:
    seconds = 0.0

    def infer_batch(self, data):
        start, ids = time.process_time(), data["input_ids"]
        names = ["log_probs", "entropy"][: 1 + bool(tu.get(data, "calculate_entropy"))]
        outputs = {
            name: torch.nested.nested_tensor_from_jagged(-torch.rand(len(ids.values())), ids.offsets())
            for name in names
        }
        self.seconds += time.process_time() - start
        return tu.get_tensordict(outputs, {"metrics": {}})

    def train_mini_batch(self, data):
        return tu.get_tensordict({}, {"metrics": {"mfu": [0.0]}})


class _Ranks:
    """One process that is each rank in turn. It runs the real worker's methods, and so its reads and writes."""

    def __init__(self, worker_class, config):
        self.worker, engine = object.__new__(worker_class), _RandomEngine()
        vars(self.worker).update(config=config, actor=engine, ref=engine, query_collect_info=lambda role: True)
        self.worker.enable_routing_replay = self.worker.distillation_enabled = False

    def call(self, name, share):
        return getattr(self.worker, name)(share)

    def engine_seconds(self):
        return self.worker.actor.seconds


class RandomWorkerGroup(WorkerGroup):
    """`seconds` is the time for which the driver has waited for the ranks."""

    workers, world_size = (), RANKS

    def __init__(self, config):
        super().__init__(resource_pool=None)
        worker_class = ModelWorker if "brorl" in config else ActorRolloutRefWorker
        self.ranks, self.seconds = ray.remote(_Ranks).remote(worker_class, config.actor_rollout_ref), 0.0
        self._bind_worker_method(worker_class, func_generator)
        self._query_dispatch_info = lambda role: list(range(RANKS))
        self._query_collect_info = lambda role: [True] * RANKS
        ray.get(self.ranks.engine_seconds.remote())

    def execute_all(self, name, shares):
        start, calls = time.monotonic(), [self.ranks.call.remote(name, share) for share in shares]
        ray.wait(calls, num_returns=RANKS)
        self.seconds += time.monotonic() - start
        return calls

    execute_rank_zero = execute_all


class WithoutModels(PPOTrainer):
    """Goes last among a trainer's bases, and replaces only the start of the models and servers."""

    def _setup(self):
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        self.global_steps, self.ref_in_actor = 0, False
        self.actor_rollout_wg = self.ref_policy_wg = RandomWorkerGroup(self.config)
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])
        self.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: RANKS)
        self.checkpoint_manager = SimpleNamespace(update_weights=lambda step: None, sleep_replicas=lambda: None)
