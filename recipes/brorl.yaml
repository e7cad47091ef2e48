# BroRL (arXiv 2510.01180): the ProRL v2 recipe with 512 rollouts a prompt. See docs/methods.md.
defaults:
  - plugin
  - /method_values/brorl
  - _self_

brorl:
  method: null                   # so that a flag may replace N
  cut_off_is_wrong: true         # as in NeMo-RL's ProRL v2
  # ProRL v2 blog: every 200 to 500 steps. It is left off where the reference cannot be reset, as under LoRA
  reference_reset_every: ${brorl.with_own_reference:200}

data:
  train_batch_size: 128          # paper: prompts a step, counted after filtering
  max_prompt_length: 1024        # guess: the paper gives only the context of 16,384 tokens
  max_response_length: 15360     # the rest of that context
  filter_overlong_prompts: true  # ours: verl would cut off their start

algorithm:
  adv_estimator: brorl           # paper: group mean, then normalisation over the batch's trajectories
  filter_groups:
    enable: true                 # paper: dynamic sampling
    metric: acc                  # paper: keep a prompt if 0 < correct < N
  rollout_correction:
    rollout_is: token            # paper: truncated importance sampling
    rollout_is_threshold: 2.0    # guess: verl's default; the paper gives no cap

actor_rollout_ref:
  actor:
    # paper: the number of mini-batches is fixed as N grows; 8 is from OpenRLHF's ProRL v2 script
    ppo_mini_batch_size: ${brorl.mini_batch_prompts:${data.train_batch_size},8}
    optim:
      # paper: lr0 sqrt(B / B0). lr0 is from OpenRLHF's script; B in samples, so B0 = 512 x 16, is our reading
      lr: ${brorl.square_root_rate:1e-6,8192,${data.train_batch_size},${actor_rollout_ref.rollout.n}}
    clip_ratio_low: 0.2          # ProRL v2 blog
    clip_ratio_high: 0.28        # ProRL v2 blog
    clip_ratio_c: 1.0e+10        # no dual clip, as in NeMo-RL's recipe: verl caps ratios at e^20, below this
    use_kl_loss: true            # ProRL v2 blog
    kl_loss_type: k2             # ProRL v2 blog
    kl_loss_coef: 1.0e-4         # OpenRLHF and NeMo-RL
    use_dynamic_bsz: true        # ours: micro-batches are capped by tokens, whatever N is
    # ours: the longest row and some room, divided among the GPUs that share a row
    ppo_max_token_len_per_gpu: ${brorl.per_gpu:${brorl.add:${data.max_prompt_length},${data.max_response_length},4096}}
  ref:
    log_prob_max_token_len_per_gpu: ${brorl.reference_tokens_per_gpu:}  # ours: the actor's, if that holds a row
  rollout:
    name: vllm                   # ours
    calculate_log_probs: true    # truncated importance sampling needs them
    val_kwargs:
      n: 16                      # paper: pass@1 over 16 samples
      do_sample: true
      temperature: 0.6           # paper
      top_p: 0.95                # paper

trainer:
  v1:
    separate_async:
      # That mode takes one mini-batch at a time, and must be told how many make a step
      parameter_sync_step: ${brorl.mini_batch_count:${data.train_batch_size},${actor_rollout_ref.actor.ppo_mini_batch_size}}

reward:
  custom_reward_function:        # ours: math-verify on the final answer
    path: pkg://verl_brorl.rewards
