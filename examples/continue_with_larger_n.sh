#!/bin/sh
# A run at N = 16 has stopped improving: go on from its weights with 512 rollouts a prompt.
# Export the checkpoint first, and set CHECKPOINT to the result:
#
#   python -m verl.model_merger merge --backend fsdp --local_dir OLD_RUN/global_step_N/actor --target_dir plateau
#
# This is a new run, not a resume: a resume would restore the old learning rate and data position with the optimiser.
# The recipe scales the rate to the new batch, and the reference starts at the exported weights.
exec python -m verl.trainer.main_ppo +recipe=brorl \
    actor_rollout_ref.model.path="${CHECKPOINT:?set it to the exported model}" \
    actor_rollout_ref.rollout.n=512 \
    data.train_files=data/train.parquet \
    data.val_files=data/val.parquet \
    trainer.experiment_name=larger_n \
    trainer.save_freq=5 \
    trainer.test_freq=5 \
    "$@"
