"""One measurement with stand-ins, in a process of its own. benchmarks/large_n.py runs this, and reads result.json."""

import gc
import json
import os
import resource
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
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
from verl_brorl.record.table import VISIT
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


def start_rollouts(config):
    """The rollout manager of the trainer, whether ours or verl's, with a server that answers at once."""
    length = config.data.max_response_length
    server = ray.remote(stand_ins.InstantServer).remote(length if length < stand_ins.RESPONSE_LIMIT else None)
    arguments = {"config": config, "llm_client": LLMServerClient(config, get_router_handle(servers={"only": server}))}
    if "brorl" in config:
        return LargeNRolloutManager.create(**arguments, reward_loop_worker_handles=[])
    rewards = RewardLoopManager(config).reward_loop_worker_handles
    return AgentLoopManagerTQ.create(**arguments, reward_loop_worker_handles=rewards)


@cache
def sessions():
    """Of this process, and of the fork server from which Ray's workers descend."""
    return {os.getsid(0), ray.get(ray.remote(num_cpus=0)(lambda: os.getsid(0)).remote())}


def by_process(read):
    """Sums over all processes in this measurement, by name."""
    totals = Counter()
    for process in (process for leader in sessions() for process in session_processes(leader)):
        with suppress(psutil.NoSuchProcess, IndexError):
            totals[process.cmdline()[0].split("/")[-1].partition(".")[0]] += read(process)
    return totals


def cpu_seconds():
    return by_process(lambda process: sum(process.cpu_times()[:2]))


def queue_bytes():
    resident = by_process(lambda process: process.memory_info().rss)
    return sum(size for name, size in resident.items() if "TransferQueue" in name or "Storage" in name)


def driver(overrides):
    """verl's own `fit`. Each step is measured from its sampled batch to its metrics."""
    config, trainer = start(overrides)
    manager, group, steps = start_rollouts(config), trainer.actor_rollout_wg, []
    balance, compute_metrics, empty = trainer._balance_batch, trainer._compute_metrics, queue_bytes()

    def clocks():
        used = cpu_seconds()
        return Counter(
            driver=time.monotonic() - group.seconds,
            ranks=used["ray::_Ranks"] - ray.get(group.ranks.engine_seconds.remote()),
            controller=used["ray::TransferQueueController"],
            storage=used["ray::SimpleStorageUnit"],
        )

    def first_stage(batch, *arguments, **options):
        tokens = sum(tag["seq_len"] for tag in batch.tags)
        steps.append({"generation": trainer.timing_raw["gen"], "tokens": tokens, "before": clocks()})
        return balance(batch, *arguments, **options)

    def last_stage(*arguments, **options):
        compute_metrics(*arguments, **options)
        steps[-1] |= clocks() - steps[-1].pop("before")
        steps[-1]["bytes_a_token"] = (queue_bytes() - empty) / steps[-1]["tokens"]
        steps[-1]["peak_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    trainer._balance_batch, trainer._compute_metrics = first_stage, last_stage
    trainer._save_checkpoint = lambda: None  # the stand-ins have no weights
    trainer.fit(manager)
    return steps


def record(overrides):
    """verl's own `fit`, with a record of a million problems. Each figure is CPU time of the driver's process."""
    config, trainer = start(overrides)
    manager, prompt_tracker, steps, spent = start_rollouts(config), trainer.record_files.prompt_tracker, [], Counter()
    gc.collect()
    before, rng = psutil.Process().memory_info().rss, np.random.default_rng(0)
    for step in range(1000):
        visits = np.zeros(1000, VISIT)
        visits["problem"], visits["samples"] = rng.integers(2**64, size=1000, dtype=np.uint64), 8
        prompt_tracker.record.add(step, visits)
    sizes = {
        "mb": psutil.Process().memory_info().rss,
        "peak_mb": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }
    sizes = {name: (size - before) / 1e6 for name, size in sizes.items()}

    def timed(owner, name):
        def call(*arguments, **options):
            start = time.thread_time()
            result = function(*arguments, **options)
            spent["record"] += time.thread_time() - start
            return result

        function = getattr(owner, name)
        setattr(owner, name, call)

    def end_step(*arguments):
        log_step(*arguments)
        steps.append({"record": spent.pop("record"), "driver": time.process_time() - spent["driver"]} | sizes)
        spent["driver"] = time.process_time()

    (
        timed(prompt_tracker, "attach_history"),
        timed(prompt_tracker, "record_step"),
        timed(trainer.record_files, "log_new_prompts"),
    )
    timed(trainer.step_log, "end_step")  # which writes the visits, and the rest of the step's line
    log_step, trainer.step_log.end_step, trainer._save_checkpoint = trainer.step_log.end_step, end_step, lambda: None
    trainer.fit(manager)
    began = time.monotonic()
    trainer.record_files.save(Path(config.trainer.default_local_dir))
    return [step | {"save": time.monotonic() - began} for step in steps[1:]]


def overhead(overrides):
    """From the submission of a batch of prompts to its sampled rows, three times after one to warm up."""
    config, trainer = start(overrides)
    trainer.agent_loop_manager = manager = start_rollouts(config)
    if "brorl" in config:
        trainer.replay_buffer = manager.sampler(trainer.replay_buffer, None)
    trainer.global_steps, prompts, runs = 1, config.data.train_batch_size, []
    for _ in range(4):
        before = cpu_seconds()
        if "brorl" not in config:
            trainer._add_prompts_to_generate(prompts)
        batch, _ = trainer.replay_buffer.sample(global_steps=1, partition_id="train", batch_size=prompts)
        spent = {name: 1000 * seconds / len(batch) for name, seconds in (cpu_seconds() - before).items()}
        assert len(batch) == prompts * config.actor_rollout_ref.rollout.n
        runs.append(
            {"cpu_ms": sum(spent.values()), "processes": {k: round(v, 2) for k, v in spent.items() if v > 0.02}}
        )
        tq.kv_clear(batch.keys, "train")
    return runs[1:]


if __name__ == "__main__":
    result = {"driver": driver, "record": record, "overhead": overhead}[sys.argv[1]](sys.argv[2:])
    Path("result.json").write_text(json.dumps(result))
    os._exit(0)  # the caller ends Ray's processes
