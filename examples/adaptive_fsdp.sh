#!/bin/sh
# The adaptive recipe on one node of 8 GPUs, with the model and the data of brorl_fsdp.sh.
#
#   export BRORL_ROOT=/mnt/shared/brorl
#   verl-brorl prepare agentica-org/DeepScaleR-Preview-Dataset --out "$BRORL_ROOT/data/deepscaler.parquet"
#   verl-brorl prepare HuggingFaceH4/MATH-500 --split test --out "$BRORL_ROOT/data/math500.parquet"
#
# For the control, set RECIPE=prorl: it gives every prompt 16 rollouts, which is what adaptive spends at most.
# Further flags are passed on. If your data has traces, add brorl.expert.key=target.
. "$(dirname "$0")/common.sh"
RECIPE=${RECIPE:-adaptive}
NAME=adaptive_fsdp
[ "$RECIPE" = adaptive ] || NAME=${NAME}_$RECIPE

train "+recipe=$RECIPE" \
    actor_rollout_ref.model.path=nvidia/Nemotron-Research-Reasoning-Qwen-1.5B \
    "data.train_files='$ROOT/data/deepscaler.parquet'" \
    "data.val_files='$ROOT/data/math500.parquet'" \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.7 \
    trainer.n_gpus_per_node=8 \
    trainer.experiment_name="$NAME" \
    trainer.total_training_steps=100 \
    trainer.save_freq=5 \
    trainer.test_freq=5 \
    "$@"
