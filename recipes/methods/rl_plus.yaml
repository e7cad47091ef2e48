# RL-PLUS (arXiv 2508.00222): one expert trace in each group. See docs/methods.md.
brorl:
  method: rl_plus
  expert:
    key: target                  # the authors' column, which `verl-brorl prepare` writes too

algorithm:
  adv_estimator: exploration     # paper

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: mis             # paper: nothing is clipped
