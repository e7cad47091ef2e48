# LUFFY, RL-PLUS's predecessor and control, with RL-PLUS's other settings.
defaults:
  - rl_plus
  - _self_

algorithm:
  adv_estimator: grpo            # reward minus group mean, with no exploration weight

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: luffy           # LUFFY: p / (p + 0.1) on expert tokens
