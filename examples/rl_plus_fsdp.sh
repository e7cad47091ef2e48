#!/bin/sh
# RL-PLUS at the paper's size: Qwen2.5-Math-7B and 45,000 OpenR1-Math prompts with DeepSeek-R1's traces, on 8 GPUs.
#
#   export BRORL_ROOT=/mnt/shared/brorl
#   verl-brorl prepare Elliott/Openr1-Math-46k-8192 --instruction '' --out "$BRORL_ROOT/data/openr1.parquet"
#   verl-brorl prepare HuggingFaceH4/MATH-500 --split test --instruction '' \
#       --out "$BRORL_ROOT/data/math500_bare.parquet"
#
# The paper widens the model's window. Do that in its config file, which the trainer and the servers all read:
#
#   hf download Qwen/Qwen2.5-Math-7B --local-dir "$BRORL_ROOT/models/Qwen2.5-Math-7B-16k"
#   sed -i -E 's/("rope_theta": )[0-9.]+/\140000/; s/("max_position_embeddings": )[0-9]+/\116384/' \
#       "$BRORL_ROOT/models/Qwen2.5-Math-7B-16k/config.json"
#
# For the controls, set RECIPE=grpo or RECIPE=luffy. Further flags are passed on, such as brorl.rehearse=true.
. "$(dirname "$0")/common.sh"
RECIPE=${RECIPE:-rl_plus}

# The training rows bring the authors' system message, and MATH-500 has none. The template writes ours in place of
# any, so training and validation see the same one. Like the paper's template, it ends in "<think>\n", and so a
# response without </think> earns nothing.
TEMPLATE=$(cat "$(dirname "$0")/rl_plus.jinja")

if uses_megatron; then
    set -- $MEGATRON_MEMORY \
        actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2 \
        actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=2 \
        "$@"
fi

train "+recipe=[$RECIPE${OVERLAY:+,$OVERLAY}]" \
    "actor_rollout_ref.model.path='$ROOT/models/Qwen2.5-Math-7B-16k'" \
    "actor_rollout_ref.model.custom_chat_template='$TEMPLATE'" \
    "data.train_files='$ROOT/data/openr1.parquet'" \
    "data.val_files='$ROOT/data/math500_bare.parquet'" \
    trainer.nnodes=1 \
    trainer.n_gpus_per_node=8 \
    trainer.experiment_name="${RECIPE}_$ENGINE" \
    trainer.total_training_steps=500 \
    trainer.save_freq=50 \
    trainer.test_freq=10 \
    "$@"
