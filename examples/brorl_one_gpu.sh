#!/bin/sh
# A first run of brorl on one GPU: a small model, short responses and a small batch.
#
#   export BRORL_ROOT=/mnt/shared/brorl
#   verl-brorl prepare openai/gsm8k --subset main --out "$BRORL_ROOT/data/gsm8k.parquet"
#   verl-brorl prepare openai/gsm8k --subset main --split test --out "$BRORL_ROOT/data/gsm8k_test.parquet"
. "$(dirname "$0")/common.sh"

train +recipe=brorl \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
    "data.train_files='$ROOT/data/gsm8k.parquet'" \
    "data.val_files='$ROOT/data/gsm8k_test.parquet'" \
    data.train_batch_size=16 \
    data.max_prompt_length=512 \
    data.max_response_length=1024 \
    actor_rollout_ref.rollout.n=128 \
    actor_rollout_ref.rollout.val_kwargs.n=1 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    trainer.n_gpus_per_node=1 \
    trainer.experiment_name=brorl_one_gpu \
    trainer.total_training_steps=50 \
    trainer.save_freq=25 \
    trainer.test_freq=10 \
    "$@"
