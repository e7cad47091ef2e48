# RL-PLUS's on-policy control: the same settings without experts.
defaults:
  - rl_plus
  - _self_

brorl:
  expert:
    key: null                    # 8 rollouts a prompt

algorithm:
  adv_estimator: grpo            # verl's; as in rl_plus, it does not divide by the group's deviation

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla         # verl's clipped loss, with its default range of 0.2 (a guess)
