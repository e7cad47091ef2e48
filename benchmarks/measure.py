"""One measurement with stand-ins, in a process of its own. benchmarks/large_n.py runs this, and reads result.json."""

import json
import os
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import ray
import stand_ins
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.experimental.reward_loop import RewardLoopManager
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle

from verl_brorl.local_ray import session_processes
from verl_brorl.rollout import LargeNRolloutManager


def start(overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", overrides)
    OmegaConf.resolve(config)
    ray.init(**OmegaConf.to_container(config.ray_kwargs.ray_init))
    tq.init(config.transfer_queue)
    trainer = type("Trainer", (get_trainer_cls(config.trainer.v1.trainer_mode), stand_ins.WithoutModels), {})(config)
    trainer.init()
    return config, trainer


def client(config, server):
    return LLMServerClient(config, get_router_handle(servers={"only": server}))


def driver(overrides):
    """verl's own `fit`, for one step and one validation."""
    config, trainer = start(overrides)
    if "brorl" in config:
        manager_class = type("Manager", (LargeNRolloutManager,), {"worker_class": stand_ins.SyntheticWorker})
        manager = manager_class(config, client(config, None))
    else:
        manager = stand_ins.StockSyntheticManager(config)
    stages, compute_metrics = {}, trainer._compute_metrics

    def timed_metrics(batch, metrics, timing, **step):
        begin = time.monotonic()
        compute_metrics(batch, metrics, timing, **step)
        stages.update(timing, metrics=time.monotonic() - begin)

    trainer._compute_metrics = timed_metrics
    trainer.fit(manager)
    # From the sampled batch to the metrics: balancing, both passes' results, advantages.
    seconds = stages["step"] - stages["gen"] - trainer.actor_rollout_wg.seconds + stages["metrics"]
    if "brorl" not in config:
        seconds -= manager.training_seconds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": seconds, "peak_gib": peak, "stages": stages}


def cpu_seconds():
    """Of all processes in this measurement, by name. They and Ray's own descend from the fork server."""
    totals = {}
    for process in session_processes(os.getsid(0)):
        with suppress(psutil.NoSuchProcess):
            name = process.name().partition(".")[0]
            totals[name] = totals.get(name, 0) + sum(process.cpu_times()[:2])
    return totals


def overhead(overrides):
    """From the submission of a batch of prompts to its sampled rows, the second time."""
    config, trainer = start(overrides)
    length = config.data.max_response_length
    server = ray.remote(stand_ins.InstantServer).remote(length if length < stand_ins.RESPONSE_LIMIT else None)
    arguments = {"config": config, "llm_client": client(config, server)}
    if "brorl" in config:
        trainer.agent_loop_manager = LargeNRolloutManager.create(**arguments, reward_loop_worker_handles=[])
        trainer.replay_buffer = trainer.agent_loop_manager.sampler(trainer.replay_buffer, None)
    else:
        rewards = RewardLoopManager(config).reward_loop_worker_handles
        trainer.agent_loop_manager = AgentLoopManagerTQ.create(**arguments, reward_loop_worker_handles=rewards)
    trainer.global_steps = 1
    prompts = config.data.train_batch_size
    for _ in ("warm-up", "measurement"):
        before = cpu_seconds()
        if "brorl" not in config:
            trainer._add_prompts_to_generate(prompts)
        batch, _ = trainer.replay_buffer.sample(global_steps=1, partition_id="train", batch_size=prompts)
        spent = {name: 1000 * (total - before.get(name, 0)) / len(batch) for name, total in cpu_seconds().items()}
    assert len(batch) == prompts * config.actor_rollout_ref.rollout.n
    return {"cpu_ms": sum(spent.values()), "processes": {name: round(ms, 2) for name, ms in spent.items() if ms > 0.02}}


if __name__ == "__main__":
    result = {"driver": driver, "overhead": overhead}[sys.argv[1]](sys.argv[2:])
    Path("result.json").write_text(json.dumps(result))
    os._exit(0)  # the caller ends Ray's processes
