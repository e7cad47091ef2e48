"""Flags for the real Megatron, and training steps on two of its ranks without Ray.

    python -m support.megatron_runs FOLDER

Every rank runs the plugin's trainer and its model worker, so one start serves all the cases in FOLDER/cases.json.
The name is not megatron.py, because the fork server has this folder on its path.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from support import tiny
from support.launcher import RESPONSE_LENGTH
from support.oracle import LEARNING_RATE

A = "actor_rollout_ref"
RANKS, PROMPTS, N, STEPS = 2, 4, 7, 2
# Follows +recipe=[...,megatron,cpu], and undoes what the overlay cpu says of FSDP.
MEGATRON = (
    f"{A}.model.external_lib=[verl_brorl.cpu.engine,cpu_megatron]",
    f"{A}.model.use_remove_padding=true",
    f"{A}.actor.strategy=megatron",
    f"~{A}.actor.fsdp_config",
    f"~{A}.ref.fsdp_config",
    f"{A}.actor.megatron.vanilla_mbridge=true",  # verl's default, Megatron-Bridge, needs Python 3.12
    f"trainer.n_gpus_per_node={RANKS}",
)
# verl's Megatron engine needs Adam. With no momentum and a huge epsilon, its step is that of SGD.
ADAM_AS_SGD = (
    f"{A}.actor.optim.lr={LEARNING_RATE * 1e8}",
    f"+{A}.actor.optim.override_optimizer_config={{adam_eps:1e8,adam_beta1:0.0}}",
    f"{A}.actor.optim.weight_decay=0",
    f"{A}.actor.optim.clip_grad=1e9",
)


def parallel(**sizes):
    """Flags such as `parallel(pipeline_model=2)`."""
    return tuple(f"{A}.actor.megatron.{kind}_parallel_size={size}" for kind, size in sizes.items())


class SpmdWorkers:
    """verl's worker group, for a trainer that runs on every rank."""

    world_size = RANKS

    def __init__(self, worker, queue):
        self.worker, self.queue, self.engine = worker, queue, worker.actor.engine

    def _query_dispatch_info(self, role):
        return list(range(self.engine.get_data_parallel_size()))

    def _share(self, work):
        return work.split(self.engine.get_data_parallel_size())[self.engine.get_data_parallel_rank()]

    def _pass(self, method, work):
        """Each rank has a queue of its own, so they exchange what they wrote."""
        stats, written = method(self._share(work)), [None] * RANKS
        # By place, since each rank names its padding rows differently.
        dist.all_gather_object(written, [self.queue.rows[row.key] for row in work.rows])
        for rows in written:
            for row, fields in zip(work.rows, rows, strict=True):
                self.queue.rows[row.key] |= fields
        return [stats]

    def run_actor_pass(self, work):
        return self._pass(self.worker.run_actor_pass, work)

    def run_reference_pass(self, work):
        return self._pass(self.worker.run_reference_pass, work)

    def update_actor(self, work):
        self.worker.update_actor(self._share(work))
        return {"metrics": {"mfu": 0.0}}


def draw_rows(queue, step):
    """An expert leads each group, and every other group has lost a row. Returns the rows, and their texts by key."""
    rng, rows, texts = random.Random(step), [], {}
    for group in range(PROMPTS):
        prompt = "".join(rng.choices(tiny.CHARACTERS, k=rng.randint(64, 72)))
        for number in range(N - group % 2):
            output = "".join(rng.choices(tiny.CHARACTERS, k=rng.randint(1, RESPONSE_LENGTH)))
            ids = [[tiny.CHARACTERS.index(character) + 1 for character in text] for text in (prompt, output)]
            key, score = f"s{step}g{group}_{number}_0", float(number == 0 or rng.random() < 0.4)
            rows.append(queue.add(key, ids[0], [*ids[1], 0][:RESPONSE_LENGTH], score, is_expert=number == 0))
            texts[key] = {"input": prompt, "output": output}
    return rows, texts


def write_step(folder, trainer, update, texts, engine):
    """The rows and the weights, where a run of main_ppo has them."""
    with engine.eval_mode():
        weights = {name: value.detach().clone() for name, value in engine.get_per_tensor_param()[0]}
    if dist.get_rank() == 0:
        model = folder / f"global_step_{trainer.global_steps}/actor/model/huggingface"
        model.mkdir(parents=True)
        shutil.copy(Path(trainer.config[A].model.path, "config.json"), model)
        save_file(weights, model / "model.safetensors")
        lines = [
            {"uid": row.key, "score": row.score, "is_expert": row.is_expert, "weight": row.weight} | texts[row.key]
            for row in update.sampled
        ]
        (folder / "train").mkdir(exist_ok=True)
        (folder / f"train/{trainer.global_steps}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def reset_save_and_load_reference(folder, worker):
    from verl_brorl.training.ranks.shards import local_shards, verify_copy

    worker.reset_reference()
    worker.save_reference(str(folder / "reference"))
    dist.barrier()
    for shard in local_shards(worker.ref.engine.module).values():
        shard.zero_()
    worker.load_reference(str(folder / "reference"))
    with worker.actor.engine.eval_mode():
        verify_copy(local_shards(worker.actor.engine.module), local_shards(worker.ref.engine.module))


def run_case(folder, config):
    from megatron.core import parallel_state

    from support.driver import make_trainer, memory_queue, train_step
    from verl_brorl.training.ranks.loss import build_actor_loss
    from verl_brorl.training.ranks.workers import ModelWorker

    config[A].actor.optim.total_training_steps = STEPS
    worker = ModelWorker(config.copy()[A], "actor_rollout_ref")
    worker.role = "actor_ref"  # so that it builds no rollout
    worker.init_model()
    with memory_queue() as queue:
        trainer = make_trainer(config, SpmdWorkers(worker, queue))
        worker.set_loss_fn(build_actor_loss(config, trainer.settings))
        for step in range(STEPS):
            rows, texts = draw_rows(queue, step)
            write_step(folder, trainer, train_step(trainer, rows), texts, worker.actor.engine)
    reset_save_and_load_reference(folder, worker)
    dist.barrier()
    (folder / "done").touch()
    parallel_state.destroy_model_parallel()


def run_rank(rank, folder, configs):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), "DIST_INIT_METHOD": f"file://{folder}/rendezvous"}
    os.environ |= {"WG_PREFIX": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    import cpu_megatron  # noqa: F401

    import verl_brorl.cpu.engine  # noqa: F401  (starts gloo)

    for name, config in configs.items():
        (folder / name).mkdir(exist_ok=True)
        run_case(folder / name, config)


def main(folder):
    import hydra

    import support.driver  # noqa: F401  (once, before the ranks fork)

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        cases = json.loads((folder / "cases.json").read_text())
        configs = {name: hydra.compose("ppo_trainer", flags) for name, flags in cases.items()}
    torch.multiprocessing.start_processes(run_rank, (folder, configs), nprocs=RANKS, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
