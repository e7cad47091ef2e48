# RL-PLUS (arXiv 2508.00222): one expert trace in each group of 8. Where the authors' code and their paper differ,
# this follows the code. See docs/methods.md.
defaults:
  - plugin
  - /method_values/rl_plus
  - _self_

brorl:
  method: null                   # so that the controls and ablations may replace the estimator and the loss

data:
  train_batch_size: 128          # paper
  max_prompt_length: 1024        # paper
  max_response_length: 8192      # paper
  filter_overlong_prompts: true  # ours: verl would cut off their start

algorithm:
  norm_adv_by_std_in_grpo: false # code. It applies when an ablation or a control chooses the estimator grpo

actor_rollout_ref:
  actor:
    # paper: 64 prompts, which is two mini-batches a step
    ppo_mini_batch_size: ${brorl.mini_batch_prompts:${data.train_batch_size},2}
    optim:
      lr: 1.0e-6                 # paper
      clip_grad: 1.0             # code
    use_kl_loss: false           # paper
    loss_agg_mode: seq-mean-token-sum-norm  # code: the sum over tokens, divided by 8,192 on each of 8 ranks
    loss_scale_factor: 128       # derived: 8 x 8,192 / 512 rows
    entropy_coeff: 2.5e-4        # derived from the code's 0.001 a micro-batch
    use_dynamic_bsz: true        # ours: micro-batches are capped by tokens, whatever N is
    # ours: no more than the longest row needs, since the entropy bonus nearly doubles the memory of the logits
    ppo_max_token_len_per_gpu: ${brorl.per_gpu:${brorl.max:4096,${brorl.add:${data.max_prompt_length},${data.max_response_length}}}}
  ref:
    log_prob_max_token_len_per_gpu: ${brorl.reference_tokens_per_gpu:}  # ours: the actor's, if that holds a row
  rollout:
    name: vllm                   # code
    n: 8                         # paper: 7 rollouts and 1 expert
    temperature: 1.0             # paper
    val_kwargs:
      do_sample: true
      temperature: 0.6           # paper

trainer:
  total_epochs: 2                # paper: at most 2
  v1:
    separate_async:
      # That mode takes one mini-batch at a time, and must be told how many make a step
      parameter_sync_step: ${brorl.mini_batch_count:${data.train_batch_size},${actor_rollout_ref.actor.ppo_mini_batch_size}}

reward:
  custom_reward_function:        # paper: math-verify, 0 or 1. Its rule on </think> goes with its template: examples/
    path: pkg://verl_brorl.rewards
