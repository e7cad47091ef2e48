"""Stands in for the programs that a pipeline calls, and runs each command in miniature on the CPU.

    small_machine.py (verl-brorl | python | torchrun | hf) ARG...

Names on the Hub are folders under the working folder.
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

SMALLER = {"--size": "2", "--val-size": "4", "--samples": "2", "--max-tokens": "6"}
RL = """
    trainer.nnodes=1 trainer.n_gpus_per_node=1 trainer.total_training_steps=1 trainer.val_before_train=false
    data.train_batch_size=2 data.val_max_samples=4 data.max_response_length=128 reward.num_workers=1
    actor_rollout_ref.rollout.n=2 actor_rollout_ref.rollout.val_kwargs.n=1 actor_rollout_ref.rollout.agent.num_workers=1
    algorithm.filter_groups.enable=false
"""  # a random model has no group of right and wrong rollouts for the filter to keep
SUPERVISED = """
    model.external_lib=verl_brorl.cpu.engine model.use_remove_padding=false engine.strategy=fsdp2 engine.dtype=float32
    engine.use_torch_compile=false data.train_batch_size=4 data.num_workers=0 trainer.device=cpu
"""


def verl_brorl(arguments):
    from verl_brorl.cli import main

    arguments = [SMALLER.get(before, argument) for before, argument in zip(["", *arguments], arguments, strict=False)]
    for flag in {"--engine-kwargs", "--subset"} & set(arguments):
        del arguments[arguments.index(flag) : arguments.index(flag) + 2]
    sys.exit(main(arguments))


def python(arguments):
    _, module, *flags = arguments
    if module == "verl.trainer.main_ppo":
        flags = [f"+recipe=[{flag[8:].strip('[]')},cpu]" if flag.startswith("+recipe=") else flag for flag in flags]
        flags += [*RL.split(), f"ray_kwargs.ray_init.runtime_env.py_executable='{os.environ['FORKED_PYTHON']}'"]
    sys.argv = [module, *flags]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def torchrun(arguments):
    """verl's entry point asks for an accelerator's backend, so this joins the process group itself."""
    import hydra
    import torch.distributed
    from verl.trainer.sft_trainer import SFTTrainer

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    flags = arguments[arguments.index("verl.trainer.sft_trainer") + 1 :] + SUPERVISED.split()
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        SFTTrainer(hydra.compose("sft_trainer_engine", flags)).fit()


def hf(arguments):
    shutil.copytree(Path(arguments[1]), arguments[arguments.index("--local-dir") + 1], dirs_exist_ok=True)


if __name__ == "__main__":
    {"verl-brorl": verl_brorl, "python": python, "torchrun": torchrun, "hf": hf}[sys.argv[1]](sys.argv[2:])
