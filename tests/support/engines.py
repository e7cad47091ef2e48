"""The environment and the flags that put the real vLLM, SGLang or Megatron under `+recipe=cpu`."""

import os
from pathlib import Path

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS / "engines/stand_ins")]),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",  # it would need a C++ compiler
}
# The CPU back end refuses these engines, which cannot run on a CPU without the stand-ins.
NO_CPU_PREFLIGHT = "~hydra.callbacks.cpu_preflight"
VLLM = (
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.enforce_eager=true",
    "actor_rollout_ref.rollout.max_num_batched_tokens=512",
    "actor_rollout_ref.rollout.max_num_seqs=64",
    "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=8",
)
SGLANG = (
    "actor_rollout_ref.rollout.name=sglang",
    "actor_rollout_ref.rollout.max_num_seqs=64",
    "actor_rollout_ref.rollout.enforce_eager=true",
    *(
        f"+actor_rollout_ref.rollout.engine_kwargs.sglang.{flag}"
        for flag in (
            "device=cpu",
            "attention_backend=torch_native",
            "grammar_backend=none",
            "disable_overlap_schedule=true",
            "enable_memory_saver=false",
            "max_total_tokens=4096",
        )
    ),
)
FSDP1_ON_TWO_RANKS = (
    "trainer.n_gpus_per_node=2",
    *(
        f"actor_rollout_ref.{role}.{flag}"
        for role in ("actor", "ref")
        for flag in ("strategy=fsdp", "fsdp_config.fsdp_size=2")
    ),
)
