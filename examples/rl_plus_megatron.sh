#!/bin/sh
# rl_plus_fsdp.sh, with its model, template and data, on Megatron.
OVERLAY=megatron exec "$(dirname "$0")/rl_plus_fsdp.sh" \
    actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2 \
    actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=2 \
    "$@"
