#!/bin/sh
# brorl_fsdp.sh, with its model and data, on Megatron. At 1.5B parameters, data parallelism alone is enough.
OVERLAY=megatron exec "$(dirname "$0")/brorl_fsdp.sh" \
    actor_rollout_ref.actor.megatron.tensor_model_parallel_size=1 \
    actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=1 \
    "$@"
