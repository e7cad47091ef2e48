# BroRL's control: the ProRL v2 recipe. The square-root rule gives it a learning rate of 1e-6.
defaults:
  - brorl
  - _self_

data:
  train_batch_size: 512          # BroRL paper

actor_rollout_ref:
  rollout:
    n: 16                        # BroRL paper
