#!/bin/sh
# An existing GRPO command, with RL-PLUS added by its last four flags. `+method=rl_plus` stands for the four, but
# would also win over a flag that you add to make the control. `train` runs verl.trainer.main_ppo. Keep your own reward
# if you have one: verl's default knows only a few values of data_source, and seldom those that `prepare` writes.
#
#   export BRORL_ROOT=/mnt/shared/brorl
#   verl-brorl prepare YOUR_DATA --out "$BRORL_ROOT/data/train.parquet" \
#       --val-size 500 --val-out "$BRORL_ROOT/data/val.parquet"
. "$(dirname "$0")/common.sh"

train \
    algorithm.adv_estimator=grpo \
    "data.train_files='$ROOT/data/train.parquet'" \
    "data.val_files='$ROOT/data/val.parquet'" \
    reward.custom_reward_function.path=pkg://verl_brorl.rewards \
    data.train_batch_size=256 \
    data.max_response_length=2048 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-7B-Instruct \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.actor.use_dynamic_bsz=true \
    actor_rollout_ref.actor.use_kl_loss=true \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=8 \
    trainer.experiment_name=drop_in \
    trainer.total_training_steps=50 \
    trainer.save_freq=25 \
    trainer.test_freq=10 \
    +recipe=plugin \
    brorl.expert.key=target \
    algorithm.adv_estimator=exploration \
    actor_rollout_ref.actor.policy_loss.loss_mode=mis \
    "$@"
