#!/bin/sh
# BroRL at the paper's size: 128 prompts x 512 rollouts on 64 H100s, continuing from the ProRL v2 checkpoint.
# The data is ProRL's math, code and Reasoning Gym, at about its sizes. Every node needs a sandbox and the extra `gym`.
#
#   export BRORL_ROOT=/mnt/shared/brorl
#   examples/pipelines/brorl.sh data
#
# The model brings its own chat template. For the control, set RECIPE=prorl. Further flags are passed on,
# such as brorl.rehearse=true.
. "$(dirname "$0")/common.sh"
RECIPE=${RECIPE:-brorl}

if uses_megatron; then
    # At 1.5B parameters, data parallelism alone is enough.
    set -- $MEGATRON_MEMORY \
        actor_rollout_ref.actor.megatron.tensor_model_parallel_size=1 \
        actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=1 \
        "$@"
fi

train "+recipe=[$RECIPE${OVERLAY:+,$OVERLAY}]" \
    actor_rollout_ref.model.path=nvidia/Nemotron-Research-Reasoning-Qwen-1.5B \
    "data.train_files='$ROOT/data/mix.parquet'" \
    "data.val_files='$ROOT/data/mix_val.parquet'" \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.8 \
    actor_rollout_ref.rollout.agent.num_workers=16 \
    reward.num_workers=16 \
    trainer.nnodes=8 \
    trainer.n_gpus_per_node=8 \
    trainer.experiment_name="${RECIPE}_$ENGINE" \
    trainer.total_training_steps=100 \
    trainer.save_freq=5 \
    trainer.test_freq=5 \
    "$@"
