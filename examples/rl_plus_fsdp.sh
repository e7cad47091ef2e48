#!/bin/sh
# RL-PLUS at the paper's size: Qwen2.5-Math-7B and 45,000 OpenR1-Math prompts with DeepSeek-R1's traces, on 8 GPUs.
#
#   verl-brorl prepare Elliott/Openr1-Math-46k-8192 --out data/openr1.parquet
#   verl-brorl prepare HuggingFaceH4/MATH-500 --split test --out data/math500.parquet
#
# The paper widens the model's window. Do that in its config file, which the trainer and the servers all read:
#
#   hf download Qwen/Qwen2.5-Math-7B --local-dir models/Qwen2.5-Math-7B-16k
#   sed -i -E 's/("rope_theta": )[0-9.]+/\140000/; s/("max_position_embeddings": )[0-9]+/\116384/' \
#       models/Qwen2.5-Math-7B-16k/config.json
#
# For the controls, set RECIPE=grpo or RECIPE=luffy. Further flags are passed on.

# Like the paper's template, ours ends in "<think>\n", and so the reward requires </think>.
TEMPLATE='{% for m in messages %}{% if m.role != "system" %}{{ m.role | capitalize }}: {% endif %}{{ m.content }}
{% endfor %}{% if add_generation_prompt %}{{ "Assistant: <think>\n" }}{% endif %}'

exec python -m verl.trainer.main_ppo "+recipe=[${RECIPE:-rl_plus}${OVERLAY:+,$OVERLAY}]" \
    actor_rollout_ref.model.path=models/Qwen2.5-Math-7B-16k \
    "actor_rollout_ref.model.custom_chat_template='$TEMPLATE'" \
    +reward.custom_reward_function.reward_kwargs.require_think_end=true \
    data.train_files=data/openr1.parquet \
    data.val_files=data/math500.parquet \
    data.filter_overlong_prompts=true \
    trainer.nnodes=1 \
    trainer.n_gpus_per_node=8 \
    trainer.experiment_name="${RECIPE:-rl_plus}" \
    trainer.save_freq=50 \
    trainer.test_freq=10 \
    "$@"
