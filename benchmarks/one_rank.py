"""The plugin's stages and model worker on verl's FSDP engines in one process, with no Ray and no rollout server."""

import gc
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import hydra
import torch
import torch.distributed as dist
from transformers import Qwen2ForCausalLM
from verl.utils.device import get_device_name

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.driver import make_trainer, memory_queue, train_step
from verl_brorl.config.derived import has_own_reference
from verl_brorl.training.ranks.loss import build_actor_loss
from verl_brorl.training.ranks.workers import ModelWorker

DEVICE = get_device_name()
ACTOR, MODEL, REF, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "ref", "rollout"))


def compose(recipe, *flags):
    common = (
        f"+recipe=[{recipe}{',cpu' * (DEVICE == 'cpu')}]",
        f"+{MODEL}.override_config.attn_implementation=sdpa",
        f"{ACTOR}.optim.total_training_steps=100",
        "algorithm.rollout_correction.rollout_is=null",  # no server wrote these rows
    )
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*common, *flags])


def join_ranks(ranks):
    """Any other ranks are imagined: this one holds its shard and gathers whole layers, but nothing is sent."""
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo"}
    backend = "gloo" if DEVICE == "cpu" else "cpu:gloo,cuda:nccl"
    if ranks > 1:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the back end)

        def first_shard(output, input, *arguments, **options):
            output.copy_(input.flatten()[: output.numel()])

        backend, dist.reduce_scatter_tensor = "fake", first_shard  # its own may leave the gradient unwritten
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks)


class OneRank:
    """verl's worker group, of this process alone. It notes the memory of each call."""

    world_size = 1

    def __init__(self, config, reference=None):
        self.worker, self.peaks = ModelWorker(config.copy().actor_rollout_ref, "actor_rollout_ref"), {}
        own = config.actor_rollout_ref.model.path
        for role, path in [("ref", reference or own)] * has_own_reference(config) + [("actor", own)]:
            self.worker.role, self.worker.config.model.path = role, str(path)
            self.worker.init_model()
        self.engine, self.options = self.worker.actor.engine, {}

    def _query_dispatch_info(self, role):
        return [0]

    def _run(self, name, method, work):
        work.extra_info |= self.options
        if DEVICE == "cpu":
            return method(work)
        torch.cuda.reset_peak_memory_stats()
        result, reserved = method(work), torch.cuda.max_memory_reserved()
        outside_torch = used_by_nvidia_smi() - torch.cuda.memory_reserved()
        self.peaks[name] = torch.cuda.max_memory_allocated(), reserved, reserved + outside_torch
        return result

    def run_actor_pass(self, work):
        return [self._run("old", self.worker.run_actor_pass, work)]

    def run_reference_pass(self, work):
        return [self._run("reference", self.worker.run_reference_pass, work)]

    def take_saved_tokens(self):
        return [self.worker.take_saved_tokens()]

    def update_actor(self, work):
        work.mini_batch_rows *= dist.get_world_size()
        self._run("update", self.worker.update_actor, work)
        return {"metrics": {"mfu": 0.0}}

    def step(self, config, groups, loss=None):
        """Trains on the oracle's groups of rows, and writes into each row the weight that it was given."""
        rows = {f"g{group}_{number}_0": row for group, each in enumerate(groups) for number, row in enumerate(each)}
        with memory_queue() as queue:
            trainer = make_trainer(config, self)
            self.worker.set_loss_fn(loss or build_actor_loss(config, trainer.settings))
            stored = []
            for key, row in rows.items():
                stored.append(new := queue.add(key, row["prompt"], row["output"], row["score"], row["is_expert"]))
                new.correct, new.is_later = row["correct"], new.number >= config.actor_rollout_ref.rollout.n
            stages = ["old_log_prob", *["ref_log_prob"] * has_own_reference(config), "advantage"]
            for row in train_step(trainer, stored, stages).sampled:
                rows[row.key]["weight"] = row.weight


@contextmanager
def started(config, reference=None):
    # verl's fused kernels replace the method for good.
    with mock.patch.object(Qwen2ForCausalLM, "forward", Qwen2ForCausalLM.forward):
        rank = OneRank(config, reference)
        try:
            yield rank
        finally:
            vars(rank).clear()
            release()


def release():
    gc.collect()
    torch.cuda.empty_cache()


def used_by_nvidia_smi():
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["nvidia-smi", card, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) * 2**20


def make_row(prompt, output, is_right, is_expert):
    return {"prompt": prompt, "output": output, "score": float(is_right), "correct": is_right, "is_expert": is_expert}


def report(line):
    print(line, file=sys.__stdout__, flush=True)
